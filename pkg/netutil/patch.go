package netutil

import (
	"context"
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Patch is Apply without the comparison: it writes only what tells the plan from the last one, and lists nothing in the
// kernel. That takes a watched namespace whose last write succeeded and has not drifted, and a difference in no more than
// a few floating addresses, neighbours, routes by one next hop, policy rules, new far ends of veths, and the firewall's rules.
//
// If it is not done, for that reason or after any failure, the caller must Apply the plan.
func (h *Host) Patch(ctx context.Context, plan spec.Plan) (changes []spec.Change, done bool) {
	record := h.watcher.lock(plan.Namespace)
	defer h.watcher.unlock(record)
	if !record.patchable || record.plan == nil || !h.watcher.isWatched(record) {
		return nil, false
	}
	d, fits := deltaOf(record.plan, record.firewall, &plan)
	if !fits {
		return nil, false
	}
	record.patchable = false
	p := patch{pass: h.newPass(ctx, plan), delta: d, record: record}
	p.write = true
	if p.run() != nil {
		return p.changes, false
	}
	h.noteApplied(record, plan, nil)
	return p.changes, true
}

// patch is a pass that trusts the last plan.
type patch struct {
	*pass
	delta
	record *record
}

func (p *patch) run() error {
	defer p.close()
	// The order is that of an apply.
	for _, stage := range []func() error{
		p.open, p.findLinks, p.patchFirewall, p.patchLinks, p.patchAddresses, p.patchNeighbours, p.patchRoutes, p.patchRules,
	} {
		p.fail(p.ctx.Err())
		if len(p.errs) == 0 {
			p.fail(stage())
		}
	}
	return p.finish()
}

var errNotAsPlanned = errors.New("the namespace is not as its last plan")

func (p *patch) findLinks() error {
	p.links = map[string]netlink.Link{}
	for name := range p.devices {
		device, err := p.kernel.LinkByName(name)
		if err != nil {
			return err
		}
		p.links[name] = device
	}
	for _, link := range p.newLinks {
		// One that is up may have routes and neighbours.
		if namespace.IsUp(p.links[link.Name]) {
			return errNotAsPlanned
		}
	}
	return nil
}

func (p *patch) patchFirewall() error {
	unchanged := p.plan.Firewall.Prefix == "" || p.host.Filters(&p.plan)
	if unchanged && len(p.addresses.gone) == 0 {
		return nil
	}
	p.journal = firewall.OpenJournal(p.plan.Namespace)
	if unchanged {
		p.journal.KeepRules()
		return nil
	}
	return p.takeFirewallOutcome(p.host.firewall.Patch(p.ctx, p.plan.Namespace, p.plan.Firewall, p.journal))
}

func (p *patch) patchLinks() error {
	for _, link := range p.newLinks {
		p.configureLink(link, p.links[link.Name])
		p.addAddresses(link, p.links[link.Name], nil)
	}
	return nil
}

// expect comes before a write, whose notice then prompts no comparison.
func (p *patch) expect(kind uint16, about netip.Addr) {
	p.host.watcher.expect(p.record, kind, about)
}

func (p *patch) patchAddresses() error {
	for _, address := range p.addresses.come {
		p.expect(unix.RTM_NEWADDR, address.prefix.Addr())
		if p.addAddress(deviceAddress{p.links[address.device], address.prefix}) && p.plan.Link(address.device).Announce {
			p.announce(address.device, address.prefix.Addr())
		}
	}
	var removed []netip.Addr
	for _, address := range p.addresses.gone {
		p.expect(unix.RTM_DELADDR, address.prefix.Addr())
		if p.removeAddress(deviceAddress{p.links[address.device], address.prefix}) {
			removed = append(removed, address.prefix.Addr())
		}
	}
	p.endFlowsOf(removed...)
	return nil
}

func (p *patch) patchNeighbours() error {
	for _, neighbour := range p.neighbours.come {
		p.expect(unix.RTM_NEWNEIGH, neighbour.Address)
		p.writeNeighbour(spec.ActionAdd, neighbour, p.kernel.NeighSet)
	}
	for _, neighbour := range p.neighbours.gone {
		p.expect(unix.RTM_NEWNEIGH, neighbour.Address) // the entry fails, and then goes unasked
		p.writeNeighbour(spec.ActionRemove, neighbour, p.kernel.NeighDel)
	}
	return nil
}

func (p *patch) patchRoutes() error {
	for _, route := range p.routes.come {
		p.expect(unix.RTM_NEWROUTE, route.destination.Addr())
		// It fails where a replace would take the place of another route, such as a connected one.
		if p.do(step{spec.Added(spec.KindRoute, route.entry().String()), func() error { return p.writeRoute(route.entry(), p.kernel.RouteAdd) }}) {
			p.announceProxied(route.destination)
		}
	}
	for _, route := range p.routes.gone {
		p.expect(unix.RTM_DELROUTE, route.destination.Addr())
		p.do(step{spec.Removed(spec.KindRoute, route.entry().String()), func() error {
			return p.writeRoute(route.entry(), func(raw *netlink.Route) error {
				raw.Protocol = unix.RTPROT_UNSPEC // another agent may have added it
				return p.kernel.RouteDel(raw)
			})
		}})
	}
	return nil
}

func (p *patch) patchRules() error {
	for _, rule := range p.rules.come {
		p.expect(unix.RTM_NEWRULE, rule.Source.Addr())
		p.do(step{spec.Added(spec.KindRule, describeRule(rule)), func() error { return p.kernel.RuleAdd(rawRule(rule)) }})
	}
	for _, rule := range p.rules.gone {
		p.expect(unix.RTM_DELRULE, rule.Source.Addr())
		p.do(step{spec.Removed(spec.KindRule, describeRule(rule)), func() error { return p.kernel.RuleDel(rawRule(rule)) }})
	}
	return nil
}
