package netutil

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// builtinRules are those of a new namespace.
var builtinRules = []spec.Rule{
	{Priority: 0, Table: unix.RT_TABLE_LOCAL},
	{Priority: 32766, Table: unix.RT_TABLE_MAIN},
	{Priority: 32767, Table: unix.RT_TABLE_DEFAULT},
	{Priority: 0, Table: unix.RT_TABLE_LOCAL, IPv6: true},
	{Priority: 32766, Table: unix.RT_TABLE_MAIN, IPv6: true},
}

// normalRule returns the rule as the kernel would report it.
func normalRule(r spec.Rule) spec.Rule {
	for _, prefix := range []*netip.Prefix{&r.Source, &r.Destination} {
		if prefix.IsValid() {
			r.IPv6 = prefix.Addr().Is6()
		}
		if prefix.Bits() <= 0 {
			*prefix = netip.Prefix{}
		}
	}
	if r.Table == 0 {
		r.Table = unix.RT_TABLE_MAIN
	}
	return r
}

func describeRule(r spec.Rule) string {
	text := fmt.Sprintf("%d: from all", r.Priority)
	if r.Source.IsValid() {
		text = fmt.Sprintf("%d: from %s", r.Priority, r.Source)
	} else if r.IPv6 {
		text += " IPv6"
	}
	if r.Destination.IsValid() {
		text += " to " + r.Destination.String()
	}
	if r.InputDevice != "" {
		text += " iif " + r.InputDevice
	}
	return fmt.Sprintf("%s lookup %d", text, r.Table)
}

// ruleOf is not exact if the rule selects by more than a Rule can say.
func ruleOf(held netlink.Rule) (rule spec.Rule, exact bool) {
	rule = spec.Rule{
		Priority: uint32(held.Priority), Source: addr.FromIPNet(held.Src), Destination: addr.FromIPNet(held.Dst),
		InputDevice: held.IifName, IPv6: held.Family == unix.AF_INET6, Table: uint32(held.Table),
	}
	return rule, held.OifName == "" && held.Mark == 0 && held.Tos == 0 && !held.Invert &&
		held.IPProto == 0 && held.Sport == nil && held.Dport == nil && held.UIDRange == nil
}

func (p *pass) reconcileRules() error {
	held, err := namespace.Rules(p.kernel)
	if err != nil {
		return err
	}
	held = slices.DeleteFunc(held, func(rule netlink.Rule) bool {
		return !isIPFamily(rule.Family) || slices.Contains(p.plan.ForeignTables, uint32(rule.Table))
	})
	present := map[spec.Rule]bool{}
	hasIPv6 := false
	for _, raw := range held {
		rule, exact := ruleOf(raw)
		present[rule] = present[rule] || exact
		hasIPv6 = hasIPv6 || rule.IPv6
	}
	wanted := map[spec.Rule]bool{}
	for i, rule := range slices.Concat(builtinRules, p.plan.Rules) {
		rule = normalRule(rule)
		unsupported := i < len(builtinRules) && (p.kernel == nil || rule.IPv6 && !hasIPv6)
		if !present[rule] && !wanted[rule] && !unsupported {
			p.do(step{spec.Added(spec.KindRule, describeRule(rule)), func() error { return p.kernel.RuleAdd(rawRule(rule)) }})
		}
		wanted[rule] = true
	}
	for _, raw := range held {
		if rule, exact := ruleOf(raw); exact && wanted[rule] {
			delete(wanted, rule) // a second copy goes
		} else {
			p.do(step{spec.Removed(spec.KindRule, describeRule(rule)), func() error { return ignore(p.kernel.RuleDel(&raw), unix.ENOENT) }})
		}
	}
	return nil
}

func rawRule(rule spec.Rule) *netlink.Rule {
	raw := netlink.NewRule()
	raw.Priority = int(rule.Priority)
	raw.Table = int(rule.Table)
	raw.IifName = rule.InputDevice
	raw.Family = unix.AF_INET
	if rule.IPv6 {
		raw.Family = unix.AF_INET6
	}
	if rule.Source.IsValid() {
		raw.Src = addr.IPNet(rule.Source)
	}
	if rule.Destination.IsValid() {
		raw.Dst = addr.IPNet(rule.Destination)
	}
	return raw
}
