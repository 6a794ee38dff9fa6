package config

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"netagent/pkg/dhcp"
)

var update = flag.Bool("update", false, "rewrite the tables in docs/configuration.md")

const (
	manualPath = "../../../../docs/configuration.md"
	tablesMark = "<!-- The rest is written by: go test ./cmd/netagent/internal/config -run Manual -update -->\n"
)

func readers(roles []Role) string {
	if len(roles) == len(Roles) {
		return "all"
	}
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(roles), "[]"), " ", ", ")
}

func (n name) inManual() string {
	if n.section == defaultSection {
		return "`" + n.key + "`"
	}
	return "`" + n.String() + "`"
}

// sentence leaves a program's or a key's name in lower case.
func sentence(clause string) string {
	if !regexp.MustCompile(`^(netagent|conntrackd|\w+_)`).MatchString(clause) {
		clause = strings.ToUpper(clause[:1]) + clause[1:]
	}
	return clause + "."
}

func manualTables() string {
	var page strings.Builder
	s := new(Settings)
	listed := 0
	for _, topic := range []struct {
		title   string
		options []option
	}{
		{"Host, log and reports", s.commonOptions()}, {"Broker", s.brokerOptions()}, {"Plugging ports", s.interfaceOptions()},
		{"Routers", s.l3Options()}, {"Firewall groups", s.firewallOptions()}, {"Firewall logs", s.firewallLogOptions()}, {"VPNs", s.vpnOptions()},
		{"DHCP and DNS", s.dhcpOptions()}, {"Metadata", s.metadataOptions()},
	} {
		fmt.Fprintf(&page, "\n### %s\n\n| Key | Default | Read by | Meaning |\n|---|---|---|---|\n", topic.title)
		for _, o := range topic.options {
			defaultValue := ""
			if o.defaultValue != "" {
				defaultValue = "`" + o.defaultValue + "`"
			}
			mark := map[scope]string{everyRole: " =", anyRole: " +"}[o.scope]
			fmt.Fprintf(&page, "| %s | %s | %s%s | %s |\n", o.inManual(), defaultValue, readers(o.roles), mark, o.help)
			listed++
		}
	}
	if missing := len(s.options()) - listed; missing != 0 {
		panic(fmt.Sprint(missing, " options are under no topic"))
	}

	page.WriteString("\n### Deprecated names\n\n| Key | Is read as |\n|---|---|\n")
	for _, former := range slices.SortedFunc(maps.Keys(deprecatedNames), func(a, b name) int { return strings.Compare(a.String(), b.String()) }) {
		fmt.Fprintf(&page, "| %s | %s |\n", former.inManual(), deprecatedNames[former].inManual())
	}

	page.WriteString("\n## Settings that are not honoured\n\n" +
		"If you set one of these keys, `netagent check` and the log at the start say so, unless the value asks for what\n" +
		"netagent does anyway. A warning means that you lose the key's effect. With a note nothing is lost, so all notes share\n" +
		"one line, and only `netagent config` lists them singly.\n\n| Keys | Result | Why |\n|---|---|---|\n")
	for _, severity := range []Severity{Fatal, Warning, Note} {
		for _, group := range unhonoured {
			if group.severity != severity {
				continue
			}
			var keys []string
			for _, n := range group.names() {
				keys = append(keys, n.key)
			}
			result := map[Severity]string{Fatal: "refused", Warning: "warning", Note: "note"}[severity]
			fmt.Fprintf(&page, "| %s | %s | %s |\n", name{group.section, strings.Join(keys, "`, `")}.inManual(), result, sentence(group.reason))
		}
	}
	return page.String()
}

func TestManualListsEveryKey(t *testing.T) {
	page, err := os.ReadFile(manualPath)
	if err != nil {
		t.Fatal(err)
	}
	prose, tables, _ := strings.Cut(string(page), tablesMark)
	if *update {
		write(t, "", manualPath, prose+tablesMark+manualTables())
	} else if diff := cmp.Diff(tables, manualTables()); diff != "" {
		t.Errorf("%s is out of date; run this test with -update:\n%s", manualPath, diff)
	}
}

func TestNoKeyIsListedTwice(t *testing.T) {
	names := slices.Collect(maps.Keys(deprecatedNames))
	for _, o := range new(Settings).options() {
		names = append(names, o.name)
	}
	for _, group := range unhonoured {
		names = append(names, group.names()...)
	}
	equal(t, "the number of distinct keys", len(catalog()), len(names))
}

// The samples say that a key that is commented out shows its default.
func TestSamplesLoadAndShowTrueDefaults(t *testing.T) {
	samples := Load(Request{Roles: Roles, DefaultDirectory: "../../../../etc"})
	equal(t, "the diagnostics", samples.Diagnostics, nil)
	equal(t, "dhcp_driver", samples.Of(DHCP).DHCP.Driver, dhcp.Dnsmasq)
	equal(t, "ovsdb_connection", samples.Of(DHCP).Interface.OVSDB, "unix:/run/openvswitch/db.sock")
	equal(t, "nova_metadata_host", samples.Of(Metadata).Nova.Host, "controller")

	uncommented := t.TempDir()
	examples, defaults := regexp.MustCompile(`(?m)^#(host|metrics_address) =.*`), regexp.MustCompile(`(?m)^#(\w+ =)`)
	for _, file := range []string{"neutron.conf", "l3_agent.ini", "dhcp_agent.ini", "metadata_agent.ini"} {
		text, err := os.ReadFile(filepath.Join("../../../../etc", file))
		if err != nil {
			t.Fatal(err)
		}
		write(t, uncommented, file, defaults.ReplaceAllString(examples.ReplaceAllString(string(text), ""), "$1"))
	}
	explicit := Load(Request{Roles: Roles, DefaultDirectory: uncommented})
	equal(t, "the diagnostics", explicit.Diagnostics, nil)
	for _, role := range Roles {
		equal(t, string(role), explicit.Of(role), samples.Of(role))
	}
}
