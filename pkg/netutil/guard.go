package netutil

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/spec"
)

// closingPriority comes right after the rule for the namespace's own addresses.
const closingPriority = 1

// Filters reports whether the plan was the last that was applied to its namespace, and its filter rules are in force.
func (h *Host) Filters(plan *spec.Plan) bool {
	return h.firewall.Filters(plan.Namespace, plan.Firewall)
}

// closeUnfiltered stops the guarded devices from forwarding if their filters could not be written. It uses policy
// rules, which need nothing of iptables. No plan has them, so the next apply that gets past the firewall removes them.
func (p *pass) closeUnfiltered() {
	// An exit is no failure, and must leave forwarding as it is.
	if !p.write || p.ctx.Err() != nil || p.host.Filters(&p.plan) {
		return
	}
	for _, device := range p.plan.Firewall.Guarded {
		for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
			rule := blackhole(family)
			rule.IifName = device.Name
			p.addBlackhole(rule, "iif "+device.Name)
		}
		for _, network := range device.Behind {
			rule := blackhole(unix.AF_INET)
			if network.Addr().Is6() {
				rule.Family = unix.AF_INET6
			}
			rule.Dst = addr.IPNet(network)
			p.addBlackhole(rule, "to "+network.String())
		}
	}
}

func blackhole(family int) *netlink.Rule {
	rule := netlink.NewRule()
	rule.Family = family
	rule.Priority = closingPriority
	rule.Type = unix.FR_ACT_BLACKHOLE
	return rule
}

func (p *pass) addBlackhole(rule *netlink.Rule, selector string) {
	change := spec.Added(spec.KindRule, fmt.Sprintf("%d: %s blackhole, until the firewall is written", closingPriority, selector))
	switch err := p.kernel.RuleAdd(rule); {
	case err == nil:
		p.changes = append(p.changes, change)
	case !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.EAFNOSUPPORT):
		p.fail(fmt.Errorf("%s: %w", change, err))
	}
}
