package model

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/neutron"
)

// maxPortOptions bounds the work of one reply.
const maxPortOptions = 128

type role uint8

const (
	guest role = iota
	routerInterface
	dhcpPort
	ovnMetadata
	// unserved ports have no machine behind them.
	unserved
)

// Host is a port.
type Host struct {
	PortID neutron.ID
	// Addresses are in Neutron's order.
	Addresses []Address
	MAC       neutron.MAC
	role      role
	// aliased is set if the names that are made from the addresses resolve beside the given ones.
	aliased bool
	// extras is nil for most ports.
	extras *extras
}

type extras struct {
	clientID ClientID
	options  []Option
	problems []error
}

// Address is an address of a port. See Network.SubnetOf and Network.NameOf.
type Address struct {
	IP netip.Addr
	// name is nil where it is the one made from the address.
	name   *Name
	subnet int
}

func roleOf(port *neutron.Port) role {
	switch {
	case port.IsRouterInterface():
		return routerInterface
	case port.DeviceOwner == neutron.OwnerDHCP:
		return dhcpPort
	case port.DeviceOwner == neutron.OwnerDistributed && strings.HasPrefix(port.DeviceID, "ovnmeta-"):
		return ovnMetadata
	case port.DeviceOwner == neutron.OwnerFloatingIP, port.DeviceOwner == neutron.OwnerRouterHAInterface,
		port.DeviceOwner == neutron.OwnerDistributed:
		return unserved
	}
	return guest
}

func (n *Network) newHost(port *neutron.Port) *Host {
	host := &Host{PortID: port.ID, MAC: port.MAC, role: roleOf(port), Addresses: make([]Address, 0, len(port.FixedIPs))}
	host.aliased = hasAlias(port)
	if port.ID == n.ownPort {
		host.role = dhcpPort
	}
	var more extras
	for _, fixed := range port.FixedIPs {
		ip := fixed.Address.WithZone("")
		if !ip.IsValid() || host.Address(ip) != nil {
			continue
		}
		name, err := n.assignedName(port, ip)
		if err != nil {
			more.problems = append(more.problems, err)
		}
		subnet := slices.IndexFunc(n.Subnets, func(s Subnet) bool { return s.ID == fixed.SubnetID && s.CIDR.Contains(ip) })
		host.Addresses = append(host.Addresses, Address{IP: ip, name: name, subnet: subnet})
	}
	for i, option := range port.ExtraDHCPOptions {
		if i == maxPortOptions {
			more.problems = append(more.problems, fmt.Errorf("options after the first %d are skipped", maxPortOptions))
			break
		}
		if err := more.add(host, option); err != nil {
			more.problems = append(more.problems, fmt.Errorf("option %.64q is skipped: %w", option.Name, err))
		}
	}
	if more.clientID != "" || more.options != nil || more.problems != nil {
		host.extras = new(more)
	}
	return host
}

func (e *extras) add(host *Host, given neutron.DHCPOption) (err error) {
	if name := strings.TrimSpace(given.Name); name == "61" || strings.EqualFold(name, "client-id") {
		if e.clientID == "" {
			e.clientID, err = parseClientID(given.Value)
		}
		return err
	}
	option, err := ParseOption(given)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(host.Addresses, func(a Address) bool { return a.IP.Is6() == option.IPv6 }) {
		return fmt.Errorf("the port has no IPv%d address", given.IPVersion)
	}
	e.options = append(e.options, option)
	return nil
}

// Guest reports whether DHCP and DNS answer for the port. They do not for DHCP ports, floating IPs and the like.
func (h *Host) Guest() bool { return h.role == guest || h.role == routerInterface }

// ServerDUID is the DUID-LL of the server on a DHCP port (RFC 8415, section 11.4).
func (h *Host) ServerDUID() []byte {
	const linkLayer, ethernet = 3, 1
	return append([]byte{0, linkLayer, 0, ethernet}, h.MAC[:]...)
}

// Options returns the port's own options of both families. Of two that apply, the later wins.
func (h *Host) Options() []Option {
	if h == nil || h.extras == nil {
		return nil
	}
	return h.extras.options
}

// Address returns one of the port's addresses, or nil.
func (h *Host) Address(ip netip.Addr) *Address {
	for i := range h.Addresses {
		if h.Addresses[i].IP == ip {
			return &h.Addresses[i]
		}
	}
	return nil
}

func (h *Host) isServicePort() bool {
	return h != nil && (h.role == routerInterface || h.role == dhcpPort || h.role == ovnMetadata)
}

// appendEntries adds one entry for each key by which the host is found.
func (h *Host) appendEntries(entries []entry) []entry {
	start := len(entries)
	add := func(hash uint64) {
		if e := (entry{hash, h}); !slices.Contains(entries[start:], e) {
			entries = append(entries, e)
		}
	}
	add(hashOf(h.PortID))
	add(hashOf(h.MAC))
	for _, address := range h.Addresses {
		add(hashOf(address.IP))
		if address.name != nil {
			add(hashOfName(address.name.Hostname))
			add(hashOfName(address.name.FQDN))
		}
	}
	if h.extras != nil && h.extras.clientID != "" {
		add(h.extras.clientID.hash())
	}
	return entries
}
