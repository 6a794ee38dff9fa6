package dhcp

import (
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
	if n.data != nil {
		showLayout(&detail, n.described())
	}
	for _, i := range n.open {
		shown := inspect.Interface{Namespace: string(i.namespace()), Name: i.device(), PortID: i.Port, MTU: n.data.MTU}
		if host := n.model.Host(i.Port); host != nil {
			shown.MAC = host.MAC
		}
		for _, address := range i.Addresses {
			if subnet := n.model.SubnetContaining(address); subnet != nil {
				shown.Addresses = append(shown.Addresses, netip.PrefixFrom(address, subnet.CIDR.Bits()))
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
		if n.data == nil {
			continue
		}
		for i := range n.data.Ports {
			if p := &n.data.Ports[i]; isSubject(subject, p) && isGuest(p) {
				d.explainPort(ctx, e, n, p)
			}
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

func (d *Distributed) explainPort(ctx context.Context, e *explanation, n distributedNetwork, p *neutron.Port) {
	if !d.options.Host.Plugged(p.MAC) {
		e.addUnchecked("distributed DHCP leaves port %s to other hosts: its MAC %s is not plugged in here", p.ID, p.MAC)
		return
	}
	e.add(true, "port %s is known to distributed DHCP, and its MAC %s is plugged in here", p.ID, p.MAC)
	if !explainSubnets(e, n.data, p) {
		return
	}
	for _, i := range n.open {
		if fault := wiringFault(ctx, d.options.Host, i.namespace(), i.device()); fault != "" {
			e.add(false, "%s", fault)
		}
		_, findings := d.options.Guests.Explain(ctx, i.key(), e.network, p.MAC)
		e.findings = append(e.findings, findings...)
	}
}
