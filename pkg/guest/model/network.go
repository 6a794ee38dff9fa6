// Package model says what a network's guests are told by DHCP and DNS. Both DHCP back ends and the DNS server read
// it, so they cannot disagree.
//
// A tenant's text ends here: names are checked and options are parsed into typed values, from which the wire form
// and dnsmasq's text are made anew. What cannot be encoded is left out, and named among the Problems.
package model

import (
	"cmp"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"netagent/internal/addr"
	"netagent/pkg/neutron"
)

// Settings are the agent's settings that guests can see.
type Settings struct {
	// Domain is dns_domain. It may be empty.
	Domain string
	// LeaseDuration is negative for leases without end.
	LeaseDuration time.Duration
	// RenewalTime and RebindingTime are T1 and T2 of DHCPv4. Zero derives them from the lease.
	RenewalTime, RebindingTime time.Duration
	// BroadcastReply is dhcp_broadcast_reply.
	BroadcastReply bool
	// ForceMetadata, IsolatedMetadata and MetadataNetwork are force_metadata, enable_isolated_metadata and
	// enable_metadata_network.
	ForceMetadata, IsolatedMetadata, MetadataNetwork bool
}

// Network is an immutable snapshot, safe for any number of readers. Nothing that it returns may be changed.
type Network struct {
	ID neutron.ID
	// MTU is zero if the network has none.
	MTU int
	// Settings has Domain in lower case without a final dot.
	Settings Settings
	// Subnets holds all subnets, the local ones first. A change of a router's or a DHCP port may change them.
	Subnets []Subnet
	// Options go to every IPv4 client, asked for or not, unless its port has its own: MTU, T1 and T2.
	Options []Option

	ownPort neutron.ID
	index   *index
	ports   int
	// servicePorts are the hosts on which the subnets' options depend, in order of ID.
	servicePorts []*Host
	problems     []error
}

// New builds the snapshot of a network. The port own is this host's DHCP port, and need not be among the network's
// ports. It is zero for distributed DHCP, which sends guests to the other hosts' DHCP ports for DNS.
func New(network neutron.Network, own neutron.Port, settings Settings) *Network {
	n := &Network{ID: network.ID, MTU: network.MTU, Settings: settings, ownPort: own.ID}
	n.Settings.Domain = canonicalName(settings.Domain)
	if n.Settings.Domain != "" && !validName(n.Settings.Domain) {
		n.problems = append(n.problems, fmt.Errorf("dns_domain %.64q is not a domain name", settings.Domain))
		n.Settings.Domain = ""
	}
	n.Options = networkOptions(network.MTU, n.Settings)
	for i, subnet := range slices.Concat(network.Subnets, network.NonLocalSubnets) {
		subnet.CIDR = subnet.CIDR.Masked()
		n.Subnets = append(n.Subnets, Subnet{Subnet: subnet, Local: i < len(network.Subnets)})
	}

	ports := make(map[neutron.ID]*neutron.Port, len(network.Ports)+1)
	for i := range network.Ports {
		ports[network.Ports[i].ID] = &network.Ports[i]
	}
	if own.ID != "" {
		ports[own.ID] = &own
	}
	entries := make([]entry, 0, 3*len(ports))
	for _, port := range ports {
		host := n.newHost(port)
		entries = host.appendEntries(entries)
		if host.isServicePort() {
			n.servicePorts = append(n.servicePorts, host)
		}
	}
	n.index = newIndex(entries, 0)
	n.ports = len(ports)
	n.describeSubnets()
	return n
}

// WithPort returns the snapshot with a port added or replaced. The cost does not depend on the number of ports.
func (n *Network) WithPort(port neutron.Port) *Network {
	return n.replace(n.Host(port.ID), n.newHost(&port))
}

// Reflects reports whether WithPort would change nothing that guests are told.
func (n *Network) Reflects(port *neutron.Port) bool {
	return reflect.DeepEqual(n.Host(port.ID), n.newHost(port))
}

// WithoutPort returns the snapshot without a port. The cost does not depend on the number of ports.
func (n *Network) WithoutPort(id neutron.ID) *Network { return n.replace(n.Host(id), nil) }

func (n *Network) replace(old, host *Host) *Network {
	next := *n
	if old != nil {
		next.ports--
		for _, e := range old.appendEntries(nil) {
			next.index = next.index.without(e)
		}
	}
	if host != nil {
		next.ports++
		for _, e := range host.appendEntries(nil) {
			next.index = next.index.with(e)
		}
	}
	if old.isServicePort() || host.isServicePort() {
		next.servicePorts = slices.DeleteFunc(slices.Clone(n.servicePorts), func(h *Host) bool { return h == old })
		if host.isServicePort() {
			next.servicePorts = append(next.servicePorts, host)
		}
		next.Subnets = slices.Clone(n.Subnets)
		next.describeSubnets()
	}
	return &next
}

// Len is the number of ports.
func (n *Network) Len() int { return n.ports }

// Hosts lists every port in order of ID. Unlike the look-ups, it takes time in proportion to the network.
func (n *Network) Hosts() []*Host { return n.hostsWhere(func(*Host) bool { return true }) }

func (n *Network) hostsWhere(wanted func(*Host) bool) (hosts []*Host) {
	n.index.walk(func(e entry) {
		if wanted(e.host) && e.hash == hashOf(e.host.PortID) {
			hosts = append(hosts, e.host)
		}
	})
	slices.SortFunc(hosts, byPortID)
	return hosts
}

func byPortID(a, b *Host) int { return cmp.Compare(a.PortID, b.PortID) }

// Host returns a port by its ID, or nil.
func (n *Network) Host(id neutron.ID) *Host {
	return n.index.first(hashOf(id), func(h *Host) bool { return h.PortID == id })
}

// Own returns this host's DHCP port, or nil.
func (n *Network) Own() *Host { return n.Host(n.ownPort) }

// ByMAC returns the port with a MAC, or nil.
func (n *Network) ByMAC(mac neutron.MAC) *Host {
	return n.index.first(hashOf(mac), func(h *Host) bool { return h.MAC == mac })
}

// ByAddress returns the port with an address, or nil.
func (n *Network) ByAddress(ip netip.Addr) *Host {
	return n.index.first(hashOf(ip), func(h *Host) bool { return h.Address(ip) != nil })
}

// GuestAt names the port that has a source address, or its link-local one, by the port's first address. It is zero for
// all other sources, so that making them up gains a guest no further share of a limit.
func (n *Network) GuestAt(source netip.Addr) netip.Addr {
	if mac, derived := addr.MACOfLinkLocal(source); derived {
		return n.GuestWith(mac)
	}
	return n.ByAddress(source).firstAddress()
}

// GuestWith is GuestAt for a MAC.
func (n *Network) GuestWith(mac neutron.MAC) netip.Addr { return n.ByMAC(mac).firstAddress() }

func (h *Host) firstAddress() netip.Addr {
	if h == nil || len(h.Addresses) == 0 {
		return netip.Addr{}
	}
	return h.Addresses[0].IP
}

// SubnetOf returns the subnet of an address of one of this snapshot's hosts, or nil if the subnet is unknown.
func (n *Network) SubnetOf(address Address) *Subnet {
	if address.subnet < 0 {
		return nil
	}
	return &n.Subnets[address.subnet]
}

// SubnetContaining returns the subnet in which an address lies, or nil.
func (n *Network) SubnetContaining(ip netip.Addr) *Subnet {
	for i := range n.Subnets {
		if n.Subnets[i].CIDR.Contains(ip) {
			return &n.Subnets[i]
		}
	}
	return nil
}

// ServesMetadata reports whether the DHCP namespace must answer on the metadata address.
func (n *Network) ServesMetadata() bool {
	if slices.ContainsFunc(n.servicePorts, func(h *Host) bool { return h.role == ovnMetadata }) {
		return false
	}
	var enabled, isolated, linkLocal bool
	for i := range n.Subnets {
		subnet := &n.Subnets[i]
		enabled = enabled || subnet.EnableDHCP
		isolated = isolated || subnet.EnableDHCP && subnet.Isolated
		linkLocal = linkLocal || IsMetadataSubnet(subnet.Subnet)
	}
	settings := n.Settings
	return enabled && (settings.ForceMetadata || settings.IsolatedMetadata && (isolated || settings.MetadataNetwork && linkLocal))
}

// Problem is something that guests are not told, because it cannot be encoded or would harm another port.
type Problem struct {
	// PortID is empty for a problem of the network or a subnet.
	PortID neutron.ID
	Err    error
}

// Problems lists those of the network and of every port. It takes time in proportion to the network.
func (n *Network) Problems() []Problem {
	var problems []Problem
	for _, err := range n.problems {
		problems = append(problems, Problem{Err: err})
	}
	for i := range n.Subnets {
		for _, err := range n.Subnets[i].problems {
			problems = append(problems, Problem{Err: fmt.Errorf("subnet %s: %w", n.Subnets[i].ID, err)})
		}
	}
	for _, host := range n.hostsWhere(func(h *Host) bool { return h.extras != nil }) {
		problems = append(problems, n.PortProblems(host.PortID)...)
	}
	return problems
}

// PortProblems lists the problems of one port.
func (n *Network) PortProblems(id neutron.ID) []Problem {
	host := n.Host(id)
	if host == nil || host.extras == nil {
		return nil
	}
	var problems []Problem
	for _, err := range host.extras.problems {
		problems = append(problems, Problem{id, err})
	}
	if host.extras.clientID != "" && n.ClientID(host) == "" {
		problems = append(problems, Problem{id, errContestedClientID})
	}
	return problems
}

func canonicalName(name string) string {
	return strings.ToLower(strings.TrimSuffix(strings.TrimSpace(name), "."))
}
