package standalone

import (
	"cmp"
	"net/netip"
	"slices"

	"netagent/pkg/neutron"
)

const (
	defaultProject = "standalone"
	defaultMTU     = 1500
	minIPv6MTU     = 1280
	// maxSubnets bounds the work and memory of each port, which may have an address in every one.
	maxSubnets = 64
)

type network struct {
	neutron.Network
	identity
	external bool
	host     hostEntry
	// subnets are in the file's order, in which the first of a family is the default.
	subnets     []*subnet
	ports       []*port
	macs        map[neutron.MAC]int
	hasDHCPPort bool
	// pool is nil for most networks.
	pool *pool
}

type subnet struct {
	neutron.Subnet
	identity
	network *network
	// usable leaves out the network and broadcast addresses.
	usable addressRange
	pools  []addressRange
	// dynamic is the range of the dynamic_pool, in which nothing new is chosen.
	dynamic addressRange
	// taken holds the line that has each address.
	taken map[netip.Addr]int
	held  map[heldAddress]bool
	// exits holds the router to each external network: the one that has the gateway_ip, or else the first.
	exits map[*network]*router
}

// autoAddressed reports whether guests form their own addresses, from their MACs.
func (s *subnet) autoAddressed() bool {
	mode := cmp.Or(s.IPv6AddressMode, s.IPv6RAMode)
	return mode == neutron.SLAAC || mode == neutron.DHCPv6Stateless
}

func (r addressRange) contains(address netip.Addr) bool {
	return r.first.Compare(address) <= 0 && address.Compare(r.last) <= 0
}

func (b *builder) addNetwork(e networkEntry) {
	n := &network{external: e.external.value, host: e.host, macs: map[neutron.MAC]int{}}
	n.identity = b.networks.add(b, e.entry, "", n)
	n.Network = neutron.Network{ID: n.id, Name: n.name, ProjectID: e.project.or(defaultProject), AdminStateUp: e.up.or(true), MTU: e.mtu.or(defaultMTU)}
	b.reserveBridge(n)
}

var reservedPrefixes = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"), netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("224.0.0.0/4"),
	netip.MustParsePrefix("::/64"), netip.MustParsePrefix("fe80::/10"), netip.MustParsePrefix("ff00::/8"),
}

func (b *builder) addSubnet(e subnetEntry) {
	n := b.networks.find(b.checker, e.network)
	if n == nil {
		return
	}
	cidr := e.cidr.value
	s := &subnet{network: n, usable: usableRange(cidr), taken: map[netip.Addr]int{}, held: b.held, exits: map[*network]*router{}}
	s.identity = b.subnets.add(b, e.entry, string(n.id)+" "+cidr.String(), s)
	s.Subnet = neutron.Subnet{
		ID: s.id, CIDR: cidr, EnableDHCP: e.dhcp.or(true), GatewayIP: e.gateway.value,
		DNSNameservers: distinct(b.checker, "name server", e.nameservers), HostRoutes: distinct(b.checker, "route", e.routes),
		IPv6RAMode: e.raMode.value, IPv6AddressMode: e.addressMode.value,
	}
	if !e.gateway.set() && !e.noGateway {
		s.GatewayIP = s.usable.first
	}
	for _, other := range n.subnets {
		if other.CIDR.Overlaps(cidr) {
			b.fail(e.cidr.line, "%s overlaps %s, on line %d, in the network %s", cidr, other.CIDR, other.line, n.identity)
		}
	}
	n.subnets = append(n.subnets, s)
	if len(n.subnets) > maxSubnets {
		b.fail(e.line, "the network %s has more than %d subnets", n.identity, maxSubnets)
	}

	ipv4, modeLine := cidr.Addr().Is4(), max(e.raMode.line, e.addressMode.line)
	switch {
	case slices.ContainsFunc(reservedPrefixes, cidr.Overlaps):
		b.fail(e.cidr.line, "%s overlaps unspecified, loopback, link-local or multicast addresses", cidr)
	case cidr.Bits() > cidr.Addr().BitLen()-2:
		b.fail(e.cidr.line, "%s is too small: a subnet needs at least 4 addresses", cidr)
	case e.version.set() && ipv4 != (e.version.value == 4):
		b.fail(e.version.line, "%s is not of ip_version %d", cidr, e.version.value)
	case e.gateway.set() && !s.usable.contains(s.GatewayIP):
		b.fail(e.gateway.line, "the gateway_ip %s is not a host address in %s", s.GatewayIP, cidr)
	case !ipv4 && n.MTU < minIPv6MTU:
		b.fail(e.cidr.line, "IPv6 needs an mtu of %d, and the network %s has %d", minIPv6MTU, n.identity, n.MTU)
	case modeLine != 0 && (ipv4 || !s.EnableDHCP):
		b.fail(modeLine, "ipv6_ra_mode and ipv6_address_mode need an IPv6 subnet with enable_dhcp")
	case e.raMode.set() && e.addressMode.set() && s.IPv6RAMode != s.IPv6AddressMode:
		b.fail(modeLine, "ipv6_ra_mode and ipv6_address_mode differ")
	case s.autoAddressed() && cidr.Bits() != 64:
		b.fail(e.cidr.line, "slaac and dhcpv6-stateless need a /64, not %s", cidr)
	}
	for _, server := range e.nameservers {
		if server.value.Is4() != ipv4 {
			b.fail(server.line, "the name server %s is not of the IP version of %s", server.value, cidr)
		}
	}
	for _, route := range e.routes {
		if route.value.NextHop.Is4() != ipv4 {
			b.fail(route.line, "the route to %s is not of the IP version of %s", route.value.Destination, cidr)
		}
	}
	b.setPools(s, e.pools)
	b.addPool(s, e.dynamic)
}

func usableRange(cidr netip.Prefix) addressRange {
	bytes := cidr.Addr().AsSlice()
	for bit := cidr.Bits(); bit < cidr.Addr().BitLen(); bit++ {
		bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(bytes)
	if last.Is4() {
		last = last.Prev()
	}
	return addressRange{cidr.Addr().Next(), last}
}

func (b *builder) setPools(s *subnet, pools []located[addressRange]) {
	const maxPools = 64
	if len(pools) > maxPools {
		b.fail(pools[maxPools].line, "a subnet has at most %d allocation pools", maxPools)
	}
	slices.SortStableFunc(pools, func(a, b located[addressRange]) int { return a.value.first.Compare(b.value.first) })
	for i, pool := range pools {
		switch first, last := pool.value.first, pool.value.last; {
		case !s.usable.contains(first) || !s.usable.contains(last):
			b.fail(pool.line, "the pool %s to %s is not within the host addresses of %s", first, last, s.CIDR)
		case last.Less(first):
			b.fail(pool.line, "the pool ends at %s, before its start %s", last, first)
		case i > 0 && pools[i-1].value.contains(first):
			b.fail(pool.line, "this pool overlaps the one on line %d", pools[i-1].line)
		}
		s.pools = append(s.pools, pool.value)
	}
	if len(pools) == 0 {
		s.pools = []addressRange{s.usable}
	}
}

func containing(subnets []*subnet, address netip.Addr) *subnet {
	for _, s := range subnets {
		if s.CIDR.Contains(address) {
			return s
		}
	}
	return nil
}

// finishNetwork sorts by id, as the server does, so that the file's order changes nothing.
func (b *builder) finishNetwork(n *network) *neutron.Network {
	n.nameGuests()
	finished := n.Network
	for _, s := range n.subnets {
		finished.Subnets = append(finished.Subnets, s.Subnet)
	}
	finished.Ports = make([]neutron.Port, len(n.ports))
	for i, p := range n.ports {
		finished.Ports[i] = p.finish(b.dnsDomain)
	}
	slices.SortFunc(finished.Subnets, func(a, b neutron.Subnet) int { return cmp.Compare(a.ID, b.ID) })
	slices.SortFunc(finished.Ports, func(a, b neutron.Port) int { return cmp.Compare(a.ID, b.ID) })
	return &finished
}

func (n *network) wiring() NetworkWiring {
	wiring := NetworkWiring{Name: n.name, ID: n.id, Bridge: n.bridge()}
	for _, p := range n.ports {
		wired := PortWiring{Name: p.name, Owner: p.DeviceOwner, MAC: p.MAC, chosen: p.chosen}
		for _, fixed := range p.FixedIPs {
			wired.Addresses = append(wired.Addresses, fixed.Address)
		}
		wiring.Ports = append(wiring.Ports, wired)
	}
	return wiring
}
