package firewall

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"netagent/pkg/netutil/spec"
)

// ScopeMarks returns the mark that the mangle chain "scope" under a prefix gives to each device's packets. Live
// connections carry these marks, so a plan that takes a namespace over must keep them. A missing namespace has none.
func ScopeMarks(ns spec.Namespace, prefix string) (ipv4, ipv6 map[string]uint32, err error) {
	families, err := rulesToAdopt(ns, prefix, spec.Mangle, "scope")
	if err != nil {
		return nil, nil, err
	}
	return scopeMarks(families[0], prefix), scopeMarks(families[1], prefix), nil
}

// SNATAddress returns the IPv4 address to which the nat chain "snat" under a prefix translates first, and which live
// connections therefore use. It is invalid if there is none, or if the namespace is missing.
func SNATAddress(ns spec.Namespace, prefix string) (netip.Addr, error) {
	families, err := rulesToAdopt(ns, prefix, spec.NAT, "snat")
	for _, rule := range families[0][spec.NAT][prefix+"-snat"] {
		if mapping, translates := parseMapping(rule); translates && mapping.SNAT {
			return mapping.To, nil
		}
	}
	return netip.Addr{}, err
}

// rulesToAdopt reads the back end of iptables that was the last to write a chain. That is the other one if the chain
// has rules there, since each apply clears it.
func rulesToAdopt(ns spec.Namespace, prefix string, table spec.Table, chain string) (families [2]ruleset, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), iptablesTimeout)
	defer cancel()
	tools, err := hostIptables(ctx)
	if err != nil {
		return families, err
	}
	// A failure here must not keep the namespace from being applied, and that apply reports it.
	other, _ := tools.other().rulesUnder(ctx, ns, prefix)
	if slices.ContainsFunc(other[:], func(rules ruleset) bool { return len(rules[table][prefix+"-"+chain]) > 0 }) {
		return other, nil
	}
	snapshot, err := tools.snapshot(ctx, ns)
	if errors.Is(err, fs.ErrNotExist) {
		return families, nil
	} else if err != nil {
		return families, fmt.Errorf("read the firewall of %s: %w", ns, err)
	}
	return snapshot.families, nil
}

func scopeMarks(rules ruleset, prefix string) map[string]uint32 {
	marks := map[string]uint32{}
	for _, rule := range rules[spec.Mangle][prefix+"-scope"] {
		value, _, _ := strings.Cut(rule.option("--set-xmark"), "/")
		// A rule that also names a destination is an exception to the device's own mark.
		if mark, err := strconv.ParseUint(value, 0, 32); err == nil && strings.HasPrefix(string(rule), "-i ") {
			marks[strings.Clone(rule.option("-i"))] = uint32(mark)
		}
	}
	return marks
}
