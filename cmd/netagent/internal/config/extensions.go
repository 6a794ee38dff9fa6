package config

import (
	"fmt"
	"slices"
	"strings"

	"netagent/pkg/l3/ext/all"
)

var extensionsName = name{agent, "extensions"}

// l2Extensions are the L2 agents', which read the same key. The stock L3 agent cannot load them, and goes on.
var l2Extensions = []string{
	"bagpipe", "bagpipe_bgpvpn", "dhcp", "dns_forwarder", "fdb", "local_ip", "log", "metadata_path", "qos", "sfc", "taas",
}

func isL2Extension(name string) bool { return slices.Contains(l2Extensions, strings.ToLower(name)) }

// extensionList leaves the L2 agents' extensions out.
func extensionList(place *[]string) field {
	f := list(place, parseExtension)
	set := f.set
	f.set = func(text string) error {
		err := set(text)
		*place = slices.DeleteFunc(*place, isL2Extension)
		return err
	}
	return f
}

// parseExtension refuses what it does not know: an operator must never lose a firewall in silence.
func parseExtension(text string) (string, error) {
	name := strings.ToLower(text)
	if slices.Contains(all.Names(), name) || isL2Extension(name) {
		return name, nil
	}
	if name == "snat_log" {
		return "", errSNATLog
	}
	if meant, found := nearest(name, slices.Values(all.Names()), slips(name)); found {
		return "", fmt.Errorf("netagent has no extension %.64q; did you mean %s?", text, meant)
	}
	return "", fmt.Errorf("netagent has no extension %.64q; it has %s", text, strings.Join(all.Names(), ", "))
}

func extensionsIn(value string) (l3, l2 []string) {
	for name := range strings.FieldsSeq(strings.ToLower(strings.ReplaceAll(value, ",", " "))) {
		if isL2Extension(name) {
			l2 = append(l2, name)
		} else {
			l3 = append(l3, name)
		}
	}
	return l3, l2
}

// foreignExtensions tells of an L2 agent's list. It is harmless, unless it was meant for the L3 agent or displaces
// that agent's.
func foreignExtensions(v *view) []Diagnostic {
	e := v.entries[extensionsName]
	value, _ := v.expand(extensionsName)
	own, foreign := extensionsIn(value)
	if len(foreign) == 0 {
		return nil
	}
	text := "names extensions of the L2 agent, which are passed over"
	displaced := v.displaced[extensionsName]
	lost, _ := extensionsIn(displaced.value)
	lost = slices.DeleteFunc(lost, func(name string) bool { return slices.Contains(own, name) })
	switch {
	case len(lost) > 0:
		return []Diagnostic{e.diagnostic(Warning, text+"; it also displaces the list in "+displaced.origin+", so read that file last")}
	case v.inRoleFile[extensionsName]:
		return []Diagnostic{e.diagnostic(Warning, text+"; netagent has "+strings.Join(all.Names(), ", "))}
	}
	return []Diagnostic{e.diagnostic(Note, text)}
}
