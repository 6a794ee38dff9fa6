package dhcp

import (
	"cmp"
	"slices"

	"netagent/pkg/neutron"
)

// view is a network's entry at one moment, less the ports of its guests.
type view struct {
	scheduled  bool
	attributes *neutron.Network
	// providers are the DHCP and router ports, in order of ID.
	providers       []neutron.Port
	fetchedAt       moment
	outdated, fresh bool
}

// confirmed is false before the server's first answer, whatever saved state says.
func (v view) confirmed() bool { return v.attributes != nil && v.fetchedAt != 0 }

// provides reports whether a port has a part in how its network is served.
func provides(p *neutron.Port) bool {
	return p != nil && (p.IsRouterInterface() || p.DeviceOwner == neutron.OwnerDHCP || p.DeviceOwner == neutron.OwnerDistributed)
}

func (r *registry) view(n *network) view {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return n.view()
}

// viewForFetch is view, and uses up the freshness of the latest answer.
func (r *registry) viewForFetch(n *network) view {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	v := n.view()
	n.fresh = false
	return v
}

func (n *network) view() view {
	v := view{
		scheduled: n.scheduled, attributes: n.attributes, fetchedAt: n.fetchedAt,
		outdated: n.outdatedAt > n.fetchedAt, fresh: n.fresh,
	}
	for _, p := range n.ports {
		if provides(p.Port) {
			v.providers = append(v.providers, *p.Port)
		}
	}
	slices.SortFunc(v.providers, func(a, b neutron.Port) int { return cmp.Compare(a.ID, b.ID) })
	return v
}

// onlySaved reports whether nothing but saved state says that a network belongs here. A fetch of it would not tell,
// since the server describes any network to any host.
func (r *registry) onlySaved(n *network) bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return n.scheduled && n.scheduledAt == 0
}

// portsOf lists the present version of each port, in no order.
func (r *registry) portsOf(n *network) []*neutron.Port {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	ports := make([]*neutron.Port, 0, len(n.ports))
	for _, p := range n.ports {
		ports = append(ports, p.Port)
	}
	return ports
}

// portOf returns a copy of a port's entry, in which Port is nil if there is none.
func (r *registry) portOf(network, id neutron.ID) port {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if n := r.networks[network]; n != nil && n.ports[id] != nil {
		return *n.ports[id]
	}
	return port{}
}

// markServed notes that these versions are answered, with the attributes that were fetched at fetchedAt. It returns
// the newly served ports that the server is yet to be told of, and whether any version was left unmarked for want of a
// newer pass. Those served before wait in the outbox already, and would only get in the way of new ones.
func (r *registry) markServed(n *network, fetchedAt moment, versions []*neutron.Port) (owed []port, behind bool) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if n.attributes == nil || n.fetchedAt == 0 || n.fetchedAt != fetchedAt {
		return nil, true
	}
	for _, version := range versions {
		p := n.ports[version.ID]
		if p == nil || p.Port != version || p.served {
			continue
		}
		if p.heardAt > n.fetchedAt && !knowsSubnets(n.attributes, version) {
			n.outdatedAt, behind = r.tick(), true
			continue
		}
		if p.served = true; !p.declared {
			owed = append(owed, *p)
		}
	}
	return owed, behind
}

func knowsSubnets(network *neutron.Network, p *neutron.Port) bool {
	return !slices.ContainsFunc(p.FixedIPs, func(ip neutron.FixedIP) bool { return subnetOf(network, ip.SubnetID) == nil })
}

func subnetOf(network *neutron.Network, id neutron.ID) *neutron.Subnet {
	for _, subnets := range [][]neutron.Subnet{network.Subnets, network.NonLocalSubnets} {
		if at := slices.IndexFunc(subnets, func(s neutron.Subnet) bool { return s.ID == id }); at >= 0 {
			return &subnets[at]
		}
	}
	return nil
}

// markDeclared notes that the server was told of a port as it was then.
func (r *registry) markDeclared(network neutron.ID, told port) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if n := r.networks[network]; n != nil {
		if p := n.ports[told.ID]; p != nil && p.heardAt <= told.heardAt && sameAddresses(p.Port, told.Port) {
			p.declared, p.noticed = true, false
		}
	}
}

func (r *registry) load() (load Load) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for _, n := range r.networks {
		if n.attributes != nil && wantsDHCP(n.attributes) {
			load.Networks++
			load.Subnets += len(n.attributes.Subnets) + len(n.attributes.NonLocalSubnets)
			load.Ports += len(n.ports)
		}
	}
	return load
}
