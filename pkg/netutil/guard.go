package netutil

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/namespace"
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
	p.closeDevices(p.plan.Firewall.Guarded)
}

// CloseUnlessFiltered is for a plan that cannot be applied. Unless the namespace's filter tables are as the plan has them
// already, it closes the guarded devices until an apply succeeds.
func (h *Host) CloseUnlessFiltered(ctx context.Context, plan spec.Plan) (closed bool, changes []spec.Change, err error) {
	if len(plan.Firewall.Guarded) == 0 {
		return false, nil, nil
	}
	record := h.watcher.lock(plan.Namespace)
	defer h.watcher.unlock(record)
	differences, _, compareErr := h.firewall.Reconcile(ctx, plan.Namespace, plan.Firewall, nil)
	if ctx.Err() != nil || spec.OnlyItemErrors(compareErr) && !slices.ContainsFunc(differences, firewall.ChangesFilter) {
		return false, nil, nil
	}
	record.patchable = false
	changes, err = h.closeDevices(ctx, plan.Namespace, plan.Firewall.Guarded)
	return true, changes, err
}

// KeepFilters is for a namespace whose plan is unknown. It undoes a flush of the filter rules that were last written, also
// by an earlier process, and has drifted called after each later change to the rules, like Watch. Guarded devices that
// were exposed stay closed until an apply, as only a plan can tell which flows got through.
func (h *Host) KeepFilters(ctx context.Context, ns spec.Namespace, drifted func()) (changes []spec.Change, err error) {
	if !firewall.HasKeptFilters(ns) {
		return nil, nil
	}
	record := h.watcher.lock(ns)
	defer h.watcher.unlock(record)
	if err := h.watcher.follow(ns); err != nil {
		return nil, namespace.IgnoreMissing(err)
	}
	h.Watch(ns, drifted)
	record.hasFirewall = true
	record.patchable = false
	changes, exposed, err := h.firewall.RestoreFilters(ctx, ns)
	if len(exposed) == 0 || ctx.Err() != nil {
		return changes, err
	}
	closed, closeErr := h.closeDevices(ctx, ns, exposed)
	return append(changes, closed...), errors.Join(err, closeErr)
}

func (h *Host) closeDevices(ctx context.Context, ns spec.Namespace, devices []spec.GuardedDevice) ([]spec.Change, error) {
	p := h.newPass(ctx, spec.Plan{Namespace: ns})
	defer p.close()
	if err := p.open(); err != nil {
		return nil, namespace.IgnoreMissing(err)
	}
	p.closeDevices(devices)
	return p.changes, errors.Join(p.errs...)
}

func (p *pass) closeDevices(devices []spec.GuardedDevice) {
	for _, device := range devices {
		for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
			rule := blackhole(family)
			rule.IifName = device.Name
			p.addBlackhole(rule, "iif "+device.Name)
		}
		for _, network := range withoutWildcards(device.Behind) {
			rule := blackhole(unix.AF_INET)
			if network.Addr().Is6() {
				rule.Family = unix.AF_INET6
			}
			rule.Dst = addr.IPNet(network)
			p.addBlackhole(rule, "to "+network.String())
		}
	}
}

// Reopen removes the rules that close a namespace's guarded devices, which another agent would never do.
func Reopen(ns spec.Namespace) (changes []spec.Change, err error) {
	kernel, err := namespace.Netlink(ns)
	if err != nil {
		return nil, err
	}
	defer kernel.Close()
	held, err := namespace.Rules(kernel)
	for _, rule := range held {
		if rule.Priority != closingPriority || rule.Table != unix.RT_TABLE_UNSPEC {
			continue
		}
		if err := kernel.RuleDel(&rule); err != nil {
			return changes, fmt.Errorf("remove a blackhole rule: %w", err)
		}
		changes = append(changes, spec.Removed(spec.KindRule, fmt.Sprintf("%d: blackhole", closingPriority)))
	}
	return changes, err
}

// withoutWildcards halves a default route. The kernel would take its rule for a copy of any other with a destination.
func withoutWildcards(networks []netip.Prefix) (narrow []netip.Prefix) {
	for _, network := range networks {
		if network.Bits() > 0 {
			narrow = append(narrow, network)
			continue
		}
		upper := network.Addr().AsSlice()
		upper[0] = 0x80
		address, _ := netip.AddrFromSlice(upper)
		narrow = append(narrow, netip.PrefixFrom(network.Addr(), 1), netip.PrefixFrom(address, 1))
	}
	return narrow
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
