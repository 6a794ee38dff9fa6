package firewall

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"netagent/pkg/netutil/spec"
)

// HandBack moves the chains under a prefix into the back end of a variant, which is as for New. A stock agent never
// looks into the other back end, so rules that stayed there would go on translating.
func HandBack(ctx context.Context, ns spec.Namespace, prefix, variant string) ([]spec.Change, error) {
	to, err := variants[variant](ctx)
	if err != nil {
		return nil, err
	}
	from := to.other()
	families, err := from.rulesUnder(ctx, ns, prefix)
	if err != nil {
		return nil, err
	}
	var changes []spec.Change
	for family, found := range families {
		if found == nil {
			continue
		}
		ipv6 := family == 1
		if err := moveChains(ctx, ns, prefix, ipv6, found, from, to); err != nil {
			return changes, fmt.Errorf("move the rules out of %s%s: %w", iptablesName(ipv6), from.variant, err)
		}
		changes = append(changes, spec.Changed(spec.KindFirewall, fmt.Sprintf("from %[1]s%[2]s to %[1]s%[3]s", iptablesName(ipv6), from.variant, from.other().variant)))
	}
	return changes, nil
}

var variants = map[string]func(context.Context) (iptablesTools, error){
	"": hostIptables, "-legacy": probeOnce("-legacy"), "-nft": probeOnce("-nft"),
}

// moveChains writes before it removes, so that no packet meets neither. A table that has the chains already keeps its
// own, which are a stock agent's, or those of a move that was cut short.
func moveChains(ctx context.Context, ns spec.Namespace, prefix string, ipv6 bool, found ruleset, from, to iptablesTools) error {
	present, err := to.save(ctx, ns, ipv6)
	if err != nil {
		return err
	}
	var adding, clearing rulesetEdit
	wanted := ownPart(prefix, found)
	for _, table := range tableOrder {
		if !slices.ContainsFunc(slices.Collect(maps.Keys(present[table])), func(chain string) bool { return ownsChain(prefix, chain) }) {
			adding.addTable(prefix, "", table, present[table], wanted[table])
		}
	}
	// Backwards, so that no filter outlives the marks that it looks for.
	for _, table := range slices.Backward(tableOrder) {
		clearing.addTable(prefix, "", table, found[table], nil)
	}
	if adding.commits > 0 {
		if err := to.restore(ctx, entering(ns), ipv6, adding.script); err != nil {
			return err
		}
	}
	return from.restore(ctx, entering(ns), ipv6, clearing.script)
}
