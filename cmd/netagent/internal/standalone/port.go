package standalone

import (
	"net/netip"
	"slices"
	"strings"

	"netagent/internal/addr"
	"netagent/pkg/neutron"
)

const (
	ownerGuest = "compute:nova"

	maxPortAddresses = 256
	maxAddresses     = 200_000
)

type port struct {
	neutron.Port
	identity
	network *network
	// subnets[i] holds FixedIPs[i].
	subnets []*subnet
	// chosen are the places in FixedIPs that the file leaves open.
	chosen  []int
	dnsName string
	// guardedOn is the line that puts a router's interface in a firewall group.
	guardedOn int
}

// attach puts a port that has its identity on a network.
func (b *builder) attach(p *port, n *network, owner, deviceID string, mac located[neutron.MAC]) {
	p.network = n
	p.Port = neutron.Port{
		ID: p.id, NetworkID: n.id, ProjectID: n.ProjectID, MAC: mac.or(deriveMAC(p.id)),
		DeviceOwner: owner, DeviceID: deviceID, Status: neutron.PortActive,
	}
	if first, taken := n.macs[p.MAC]; taken {
		b.fail(max(mac.line, p.line), "the MAC %s is used on line %d already", p.MAC, first)
	}
	n.macs[p.MAC] = p.line
	n.ports = append(n.ports, p)
}

// impliedPort adds a port that the file does not list, for a resource that needs one.
func (b *builder) impliedPort(of identity, purpose string, n *network, owner, deviceID string) *port {
	p := &port{identity: identity{id: deriveID("port of", string(of.id), purpose), name: of.name, line: of.line}}
	b.attach(p, n, owner, deviceID, located[neutron.MAC]{})
	return p
}

func (b *builder) addPort(e portEntry) {
	n := b.networks.find(b.checker, e.network)
	if n == nil {
		return
	}
	p := &port{dnsName: e.dnsName.value}
	p.identity = b.ports.add(b, e.entry, "", p)
	b.attach(p, n, e.owner.or(ownerGuest), e.deviceID.or(string(p.id)), e.mac)
	p.Name = p.name
	p.ProjectID = e.project.or(n.ProjectID)
	if login := b.login(e.login); !login.Empty() {
		b.logins[p.id] = login
	}

	names := make([]located[neutron.DHCPOption], len(e.options))
	for i, option := range e.options {
		p.ExtraDHCPOptions = append(p.ExtraDHCPOptions, option.value)
		names[i] = option
		names[i].value.Value = ""
	}
	distinct(b.checker, "opt_name", names)

	if p.DeviceOwner != neutron.OwnerDHCP {
		b.addAddresses(p, e.fixedIPs)
		return
	}
	if n.hasDHCPPort {
		b.fail(e.owner.line, "the network %s has a DHCP port already", n.identity)
	}
	b.reserveDevice(p.id.Device("tap"), e.line)
	each(b.checker, e.fixedIPs.value, func(fixed fixedIPEntry) { b.addAddress(p, fixed) })
	if at := slices.IndexFunc(p.subnets, func(s *subnet) bool { return !s.EnableDHCP }); at >= 0 {
		b.fail(e.fixedIPs.line, "a DHCP port cannot be in %s, which has enable_dhcp off", p.subnets[at].CIDR)
	}
	b.completeDHCPPort(p)
}

func (b *builder) addDHCPPort(n *network) {
	if !n.hasDHCPPort && slices.ContainsFunc(n.subnets, func(s *subnet) bool { return s.EnableDHCP }) {
		b.completeDHCPPort(b.impliedPort(n.identity, "dhcp", n, neutron.OwnerDHCP, ""))
	}
}

func (b *builder) completeDHCPPort(p *port) {
	p.DeviceID = neutron.ReservedDHCPPort
	p.network.hasDHCPPort = true
	for _, s := range p.network.subnets {
		if s.EnableDHCP && !slices.Contains(p.subnets, s) {
			b.leaveAddressOpen(p, s, p.line)
		}
	}
}

// addAddresses does as Neutron: without a list, a port gets one address of each family, and with any list that is
// not empty, also one in each subnet whose guests form their own.
func (b *builder) addAddresses(p *port, listed fixedIPList) {
	each(b.checker, listed.value, func(fixed fixedIPEntry) { b.addAddress(p, fixed) })
	if listed.set() && len(listed.value) == 0 {
		return
	}
	for _, s := range p.network.subnets {
		alike := func(other *subnet) bool {
			return other.CIDR.Addr().Is4() == s.CIDR.Addr().Is4() && !other.autoAddressed()
		}
		if s.autoAddressed() && !slices.Contains(p.subnets, s) || !s.autoAddressed() && !listed.set() && !slices.ContainsFunc(p.subnets, alike) {
			b.leaveAddressOpen(p, s, p.line)
		}
	}
}

func (b *builder) addAddress(p *port, fixed fixedIPEntry) {
	var s *subnet
	if fixed.subnet.set() {
		s = b.subnets.find(b.checker, fixed.subnet)
	} else {
		s = containing(p.network.subnets, fixed.address.value)
	}
	switch {
	case s == nil && fixed.subnet.set(): // find has refused it
	case s == nil:
		b.fail(fixed.address.line, "%s is in no subnet of the network %s", fixed.address.value, p.network.identity)
	case s.network != p.network:
		b.fail(fixed.subnet.line, "the subnet %s is not in the network %s", s.identity, p.network.identity)
	case !fixed.address.set():
		b.leaveAddressOpen(p, s, fixed.line)
	case s.autoAddressed() && fixed.address.value != addr.EUI64(s.CIDR, p.MAC):
		b.fail(fixed.address.line, "in %s a port forms its address from its MAC; leave ip_address out", s.CIDR)
	case fixed.address.value == s.GatewayIP && strings.HasPrefix(p.DeviceOwner, "network:"):
		b.fail(fixed.address.line, "%s is the gateway_ip of %s", s.GatewayIP, s.CIDR)
	default:
		b.takeAddress(p, s, fixed.address)
	}
}

func (b *builder) takeAddress(p *port, s *subnet, address located[netip.Addr]) {
	if first, taken := s.taken[address.value]; taken {
		b.fail(address.line, "%s is used on line %d already", address.value, first)
	} else if !s.usable.contains(address.value) {
		b.fail(address.line, "%s is not a host address in %s", address.value, s.CIDR)
	}
	s.taken[address.value] = address.line
	b.appendAddress(p, s, address)
}

// leaveAddressOpen gives the port an address in s that chooseAddresses fills in.
func (b *builder) leaveAddressOpen(p *port, s *subnet, line int) {
	if s.autoAddressed() {
		b.takeAddress(p, s, located[netip.Addr]{addr.EUI64(s.CIDR, p.MAC), line})
		return
	}
	b.requests = append(b.requests, newRequest(p, s, line))
	p.chosen = append(p.chosen, len(p.FixedIPs))
	b.appendAddress(p, s, located[netip.Addr]{line: line})
}

func (b *builder) appendAddress(p *port, s *subnet, address located[netip.Addr]) {
	p.FixedIPs = append(p.FixedIPs, neutron.FixedIP{SubnetID: s.id, Address: address.value})
	p.subnets = append(p.subnets, s)
	b.addresses++
	if b.addresses > maxAddresses {
		b.fail(address.line, "the topology has more than %d addresses", maxAddresses)
	} else if len(p.FixedIPs) > maxPortAddresses {
		b.fail(address.line, "a port has at most %d addresses", maxPortAddresses)
	}
}

func (p *port) finish(dnsDomain string) neutron.Port {
	finished := p.Port
	finished.DNSAssignments = dnsAssignments(p.dnsName, dnsDomain, p.FixedIPs)
	return finished
}
