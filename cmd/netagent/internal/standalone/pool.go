package standalone

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"netagent/internal/addr"
	"netagent/pkg/metadata"
	"netagent/pkg/neutron"
)

const (
	maxPoolAddresses = 4096
	ownerLease       = "compute:dynamic"
)

type poolEntry struct {
	located[addressRange]
	login loginEntry
}

func readPool(subnet object) (e poolEntry) {
	const key = "dynamic_pool"
	if !subnet.has(key) {
		return e
	}
	o := subnet.object(subnet.values[key], key, strings.Fields("start end "+loginKeys))
	return poolEntry{readRange(o), readLogin(o)}
}

// pool is where the machines of a network that the file does not list get their addresses.
type pool struct {
	addressRange
	subnet neutron.ID
	login  metadata.Login
	// addresses are those in the range that the file leaves free, in order.
	addresses []netip.Addr
	// macs and names are the file's, which no lease may have.
	macs  map[neutron.MAC]int
	names map[string]bool
}

func (b *builder) addPool(s *subnet, e poolEntry) {
	if !e.set() {
		return
	}
	switch first, last := e.value.first, e.value.last; {
	case b.dnsmasq:
		b.fail(e.line, "dynamic_pool needs dhcp_driver = native")
	case !s.EnableDHCP || !s.CIDR.Addr().Is4():
		b.fail(e.line, "dynamic_pool needs an IPv4 subnet with enable_dhcp")
	case s.network.pool != nil:
		b.fail(e.line, "the network %s has a dynamic_pool already", s.network.identity)
	case !s.usable.contains(first) || !s.usable.contains(last):
		b.fail(e.line, "the pool %s to %s is not within the host addresses of %s", first, last, s.CIDR)
	case last.Less(first):
		b.fail(e.line, "the pool ends at %s, before its start %s", last, first)
	case low(last)-low(first) >= maxPoolAddresses:
		b.fail(e.line, "a dynamic_pool has at most %d addresses", maxPoolAddresses)
	}
	b.addresses += int(low(e.value.last)-low(e.value.first)) + 1
	if b.addresses > maxAddresses {
		b.fail(e.line, "the topology has more than %d addresses", maxAddresses)
	}
	s.dynamic, s.DynamicPool = e.value, true
	s.network.pool = &pool{addressRange: e.value, subnet: s.id, login: b.login(e.login)}
}

// finishPool comes after the network's ports have their addresses and names.
func (n *network) finishPool() *pool {
	p, s := n.pool, containing(n.subnets, n.pool.first)
	for address := p.first; p.contains(address); address = address.Next() {
		if s.free(address) {
			p.addresses = append(p.addresses, address)
		}
	}
	p.macs, p.names = n.macs, map[string]bool{}
	for _, port := range n.ports {
		p.names[port.dnsName] = true
		p.names[impliedDNSName(port.Name)] = true
	}
	return p
}

func (p *pool) offers(address netip.Addr) bool {
	_, found := slices.BinarySearchFunc(p.addresses, address, netip.Addr.Compare)
	return found
}

// withLeases returns the topology with these leases of a network as ports, in the place of any before.
func (t *topology) withLeases(id neutron.ID, leases map[neutron.MAC]*lease, dnsDomain string) *topology {
	next, network := *t, *t.networks[id]
	network.Ports = slices.DeleteFunc(slices.Clone(network.Ports), func(port neutron.Port) bool { return t.pools[id].macs[port.MAC] == 0 })
	for _, l := range leases {
		port := neutron.Port{
			ID:       deriveID("lease", string(id), l.MAC.String(), l.Address.String()),
			DeviceID: string(deriveID("machine", string(id), l.MAC.String())), DeviceOwner: ownerLease,
			Name: l.Hostname, NetworkID: id, ProjectID: network.ProjectID, MAC: l.MAC, Status: neutron.PortActive,
			FixedIPs: []neutron.FixedIP{{SubnetID: t.pools[id].subnet, Address: l.Address}},
		}
		for _, s := range network.Subnets {
			if (&subnet{Subnet: s}).autoAddressed() {
				port.FixedIPs = append(port.FixedIPs, neutron.FixedIP{SubnetID: s.ID, Address: addr.EUI64(s.CIDR, l.MAC)})
			}
		}
		port.DNSAssignments = dnsAssignments(l.Hostname, dnsDomain, port.FixedIPs)
		network.Ports = append(network.Ports, port)
	}
	slices.SortFunc(network.Ports, func(a, b neutron.Port) int { return cmp.Compare(a.ID, b.ID) })
	next.networks = maps.Clone(t.networks)
	next.networks[id] = &network
	return &next
}

func (t *topology) loginOf(port neutron.Port) metadata.Login {
	if p := t.pools[port.NetworkID]; p != nil && p.macs[port.MAC] == 0 {
		return p.login
	}
	return t.logins[port.ID]
}
