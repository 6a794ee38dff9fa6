package dhcp

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
)

// segment is a layer 2 domain of a network that this host serves. Only a routed network can have more than one.
type segment struct {
	segmentID      neutron.ID
	segmentationID int
	// subnets are those with DHCP.
	subnets []neutron.Subnet
	// port is nil until there is one.
	port *neutron.Port
	// boundElsewhere says that the server has the port on another host, so that it must not be plugged in here.
	boundElsewhere bool
	// suffixed says that the port's device_id and dnsmasq's folder name the segment, as from Neutron 22 on. The server
	// can neither update such a port nor keep it in reserve, so we make one only where there are several segments.
	suffixed bool
}

func (s segment) deviceID(plain string) string {
	if s.suffixed && s.segmentationID != 0 {
		return plain + "-" + strconv.Itoa(s.segmentationID)
	}
	return plain
}

func (s segment) holds(ip neutron.FixedIP) bool {
	return slices.ContainsFunc(s.subnets, func(subnet neutron.Subnet) bool { return subnet.ID == ip.SubnetID })
}

// wantedIPs keeps the addresses that a port has in the segment, and asks for one in each of the other subnets.
func (s segment) wantedIPs(has []neutron.FixedIP) (wanted []neutron.FixedIP) {
	for _, subnet := range s.subnets {
		before := len(wanted)
		for _, ip := range has {
			if ip.SubnetID == subnet.ID {
				wanted = append(wanted, ip)
			}
		}
		if len(wanted) == before {
			wanted = append(wanted, neutron.FixedIP{SubnetID: subnet.ID})
		}
	}
	return wanted
}

// settled ignores addresses in SLAAC subnets without DHCP, which the server adds by itself.
func (s segment) settled(network *neutron.Network) bool {
	if s.port == nil || s.boundElsewhere {
		return false
	}
	missing := slices.ContainsFunc(s.wantedIPs(s.port.FixedIPs), func(ip neutron.FixedIP) bool { return !ip.Address.IsValid() })
	return !missing && !slices.ContainsFunc(s.port.FixedIPs, func(ip neutron.FixedIP) bool {
		return !s.holds(ip) && !autoAddressed(store.SubnetOf(network, ip.SubnetID))
	})
}

// autoAddressed is false for a subnet that is not known.
func autoAddressed(subnet *neutron.Subnet) bool { return subnet != nil && subnet.AutoAddressed() }

// layout is a network's segments with the ports that this host has already.
type layout struct {
	segments []segment
	// surplus ports are this host's, and serve no segment. A create that timed out can leave one.
	surplus []*neutron.Port
}

func (l layout) settled(network *neutron.Network) bool {
	return len(l.surplus) == 0 && !slices.ContainsFunc(l.segments, func(s segment) bool { return !s.settled(network) })
}

func segmentsOf(network *neutron.Network) (segments []segment) {
	for _, subnet := range network.Subnets {
		if !network.AdminStateUp || !subnet.EnableDHCP {
			continue
		}
		at := slices.IndexFunc(segments, func(s segment) bool { return s.segmentID == subnet.SegmentID })
		if at < 0 {
			at = len(segments)
			segments = append(segments, segment{segmentID: subnet.SegmentID})
			for _, described := range network.Segments {
				if described.ID == subnet.SegmentID {
					segments[at].segmentationID = described.SegmentationID
				}
			}
		}
		segments[at].subnets = append(segments[at].subnets, subnet)
	}
	return segments
}

// layOut gives each segment one of this host's ports, if one fits. The rest are surplus.
func (a *Agent) layOut(v store.View) layout {
	l := layout{segments: segmentsOf(v.Network)}
	plain := a.plainDeviceID(v)
	for i := range v.ServicePorts {
		if p := &v.ServicePorts[i]; p.DeviceOwner == neutron.OwnerDHCP && strings.HasPrefix(p.DeviceID, plain) {
			l.surplus = append(l.surplus, p)
		}
	}
	if len(l.surplus) > 1 {
		// Of two candidates, the one that guests know wins.
		unplugged := slices.DeleteFunc(slices.Clone(l.surplus), a.plugged)
		plugged := slices.DeleteFunc(l.surplus, func(p *neutron.Port) bool { return slices.Contains(unplugged, p) })
		l.surplus = append(plugged, unplugged...)
	}
	for i := range l.segments {
		s := &l.segments[i]
		s.suffixed = true // for the search, which takes a port with either kind of device_id
		at := slices.IndexFunc(l.surplus, func(p *neutron.Port) bool {
			if p.DeviceID == plain {
				return len(l.segments) == 1 || slices.ContainsFunc(p.FixedIPs, s.holds)
			}
			return p.DeviceID == s.deviceID(plain)
		})
		s.suffixed = len(l.segments) > 1
		if at >= 0 {
			a.setPort(s, l.surplus[at])
			s.suffixed = s.suffixed || s.port.DeviceID != plain
			l.surplus = slices.Delete(l.surplus, at, at+1)
		}
	}
	return l
}

func (a *Agent) setPort(s *segment, p *neutron.Port) {
	s.port = p
	s.boundElsewhere = boundElsewhere(p, a.options.HostName)
}

// addresses returns the port's own, each with its subnet's length.
func (s segment) addresses() (addresses []netip.Prefix) {
	for _, subnet := range s.subnets {
		for _, ip := range s.port.FixedIPs {
			// A delegated subnet is ::/64 until it has its prefix.
			if ip.SubnetID == subnet.ID && ip.Address.IsValid() && !subnet.CIDR.Addr().IsUnspecified() {
				addresses = append(addresses, netip.PrefixFrom(ip.Address, subnet.CIDR.Bits()))
			}
		}
	}
	return addresses
}

// reaches reports whether the port has an address in a subnet.
func (s segment) reaches(subnet neutron.ID) bool {
	return slices.ContainsFunc(s.port.FixedIPs, func(ip neutron.FixedIP) bool { return ip.SubnetID == subnet })
}
