package dhcp

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"

	"netagent/pkg/guest"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

var _ inspect.Role = (*Distributed)(nil)

// Status returns the state of the service and of each network.
func (d *Distributed) Status() inspect.RoleStatus {
	status := d.loop.Status()
	status.Outcomes, status.Overloads = d.options.Guests.Counters(guest.DistributedDHCP)
	return status
}

func (d *Distributed) snapshot() map[neutron.ID]distributedNetwork {
	d.mu.Lock()
	defer d.mu.Unlock()
	networks := make(map[neutron.ID]distributedNetwork, len(d.networks))
	for id, n := range d.networks {
		networks[id] = *n
	}
	return networks
}

// Show returns the router interfaces on which a network is answered.
func (d *Distributed) Show(_ context.Context, id neutron.ID) (inspect.Detail, bool) {
	detail, found := d.loop.Detail(id)
	_, n := d.find(id)
	network := d.store.View(id).Network
	if network == nil {
		return detail, found
	}
	showLayout(&detail, described(d.store, network))
	for _, i := range n.open {
		shown := inspect.Interface{Namespace: string(i.namespace()), Name: i.device(), PortID: i.Port, MTU: network.MTU}
		if p := d.store.Port(id, i.Port).Port; p != nil {
			shown.MAC = p.MAC
		}
		for _, address := range i.Addresses {
			for _, subnet := range slices.Concat(network.Subnets, network.NonLocalSubnets) {
				if subnet.CIDR.Contains(address) {
					shown.Addresses = append(shown.Addresses, netip.PrefixFrom(address, subnet.CIDR.Bits()))
				}
			}
		}
		detail.Interfaces = append(detail.Interfaces, shown)
	}
	return detail, found
}

// Diff returns nothing: all that distributed DHCP uses on the host belongs to the routers.
func (d *Distributed) Diff(context.Context, ...neutron.ID) []inspect.Difference { return nil }

// Explain tells why a guest does or does not get its lease from this host.
func (d *Distributed) Explain(ctx context.Context, subject inspect.Subject) (findings []inspect.Finding) {
	networks := d.snapshot()
	for _, id := range slices.Sorted(maps.Keys(networks)) {
		n := networks[id]
		e := &explanation{network: id}
		network := d.store.View(id).Network
		if network == nil {
			continue
		}
		ports := slices.DeleteFunc(d.store.Ports(id), func(p *neutron.Port) bool { return !isSubject(subject, p) || !isGuest(p) })
		slices.SortFunc(ports, func(a, b *neutron.Port) int { return cmp.Compare(a.ID, b.ID) })
		for _, p := range ports {
			d.explainPort(ctx, e, n, network, p)
		}
		for _, i := range n.open {
			if len(e.findings) > 0 || subject.MAC == (neutron.MAC{}) {
				break
			}
			if heard, _ := d.options.Guests.Explain(ctx, i.key(), id, subject.MAC); heard {
				e.addUnknownMAC(subject.MAC)
			}
		}
		findings = append(findings, e.findings...)
	}
	return findings
}

func (d *Distributed) explainPort(ctx context.Context, e *explanation, n distributedNetwork, network *neutron.Network, p *neutron.Port) {
	if !d.options.Host.Plugged(p.MAC) {
		e.addUnchecked("distributed DHCP leaves port %s to other hosts: its MAC %s is not plugged in here", p.ID, p.MAC)
		return
	}
	e.add(true, "port %s is known to distributed DHCP, and its MAC %s is plugged in here", p.ID, p.MAC)
	if !explainSubnets(e, network, p) {
		return
	}
	for _, i := range n.open {
		e.checkWiring(ctx, d.options.Host, i.namespace(), i.device())
		_, findings := d.options.Guests.Explain(ctx, i.key(), e.network, p.MAC)
		e.findings = append(e.findings, findings...)
	}
}
