package dhcp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/google/uuid"

	"netagent/pkg/dhcp/store"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
)

const (
	reservedDeviceID = "reserved_dhcp_port"
	surplusSuffix    = "-surplus"
)

// deviceID is what marks this host's DHCP port on a network, as the server and the stock agent compute it.
func deviceID(hostName string, network neutron.ID) string {
	short, _, _ := strings.Cut(hostName, ".")
	return "dhcp" + uuid.NewSHA1(uuid.NameSpaceDNS, []byte(short)).String() + "-" + string(network)
}

func (a *Agent) owns(p *neutron.Port) bool {
	return p.DeviceOwner == neutron.OwnerDHCP && strings.HasPrefix(p.DeviceID, deviceID(a.options.HostName, p.NetworkID))
}

func (a *Agent) ownPorts(v store.View) (ports []*neutron.Port) {
	for i := range v.ServicePorts {
		if a.owns(&v.ServicePorts[i]) {
			ports = append(ports, &v.ServicePorts[i])
		}
	}
	return ports
}

func boundElsewhere(p *neutron.Port, hostName string) bool {
	return p.DeviceOwner == neutron.OwnerDHCP && p.BindingHost != "" && !strings.EqualFold(p.BindingHost, hostName)
}

func (a *Agent) plugged(p *neutron.Port) bool {
	_, err := namespace.FindDevice(namespaceOf(p.NetworkID), a.deviceOf(p.ID))
	return err == nil
}

// plainDeviceID is this host's device_id on a network. Saved state may have been written under another host name, and
// then the port that is plugged in tells.
func (a *Agent) plainDeviceID(v store.View) string {
	plain := deviceID(a.options.HostName, v.Network.ID)
	if v.Confirmed() || len(a.ownPorts(v)) > 0 {
		return plain
	}
	for _, p := range v.ServicePorts {
		if p.DeviceOwner == neutron.OwnerDHCP && len(p.DeviceID) >= len(plain) && a.plugged(&p) {
			return p.DeviceID[:len(plain)]
		}
	}
	return plain
}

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

// autoAddressed reports whether a subnet's addresses follow from the MAC, so that none can be asked for.
func autoAddressed(subnet *neutron.Subnet) bool {
	formed := func(mode neutron.IPv6Mode) bool { return mode == neutron.SLAAC || mode == neutron.DHCPv6Stateless }
	return subnet != nil && (formed(subnet.IPv6AddressMode) || formed(subnet.IPv6RAMode))
}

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
		plugged := func(p *neutron.Port) int {
			if !a.plugged(p) {
				return 1
			}
			return 0
		}
		slices.SortStableFunc(l.surplus, func(p, q *neutron.Port) int { return plugged(p) - plugged(q) })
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

// settlePorts gives each segment its port. It must follow a fetch, since an earlier create may have run although it
// timed out. A segment keeps the port that it had if that cannot be put right.
func (a *Agent) settlePorts(ctx context.Context, n *network, v store.View) error {
	l := a.layOut(v)
	a.noteDeviceIDs(n, l)
	var errs []error
	for _, extra := range l.surplus {
		errs = append(errs, a.releaseSurplus(ctx, extra, l.segments))
	}
	for i := range l.segments {
		if s := &l.segments[i]; !s.settled(v.Network) {
			errs = append(errs, a.settle(ctx, v, s))
		}
	}
	return errors.Join(errs...)
}

func (a *Agent) settle(ctx context.Context, v store.View, s *segment) error {
	network := v.Network
	plain := deviceID(a.options.HostName, network.ID)
	if s.port == nil && s.deviceID(plain) == plain {
		if err := a.claim(ctx, v, s, plain); err != nil || s.settled(network) {
			return err
		}
	}
	request := neutron.DHCPPortRequest{NetworkID: network.ID, FixedIPs: s.wantedIPs(nil)}
	if s.port != nil {
		request.FixedIPs = s.wantedIPs(s.port.FixedIPs)
		if s.port.DeviceID == plain {
			updated, err := a.options.Server.UpdateDHCPPort(ctx, s.port.ID, request)
			return a.takeAnswer(s, network, updated, err, "update")
		}
		if err := a.release(ctx, s.port); err != nil {
			return err
		}
		s.port = nil
		for i, ip := range request.FixedIPs {
			if autoAddressed(store.SubnetOf(network, ip.SubnetID)) {
				request.FixedIPs[i] = neutron.FixedIP{SubnetID: ip.SubnetID}
			}
		}
	}
	request.ProjectID = network.ProjectID
	request.DeviceID = s.deviceID(plain)
	created, err := a.options.Server.CreateDHCPPort(ctx, request)
	return a.takeAnswer(s, network, created, err, "create")
}

// claim takes a port that an agent left in reserve, so that guests keep their resolver's address.
func (a *Agent) claim(ctx context.Context, v store.View, s *segment, plain string) error {
	for _, reserved := range v.ServicePorts {
		if reserved.DeviceOwner != neutron.OwnerDHCP || reserved.DeviceID != reservedDeviceID ||
			s.segmentID != "" && !slices.ContainsFunc(reserved.FixedIPs, s.holds) {
			continue
		}
		claimed, err := a.options.Server.UpdateDHCPPort(ctx, reserved.ID,
			neutron.DHCPPortRequest{NetworkID: v.Network.ID, DeviceID: plain})
		if errors.Is(err, neutron.ErrNotFound) && !errors.Is(err, neutron.ErrNotScheduled) {
			continue // another agent was quicker
		} else if err != nil {
			return fmt.Errorf("claim the reserved DHCP port %s: %w", reserved.ID, err)
		}
		a.store.PutPort(&claimed)
		a.setPort(s, &claimed)
		break
	}
	return nil
}

// takeAnswer makes the server's answer to a create or update the segment's port.
func (a *Agent) takeAnswer(s *segment, network *neutron.Network, answer neutron.Port, err error, action string) error {
	if err != nil {
		return fmt.Errorf("%s the DHCP port: %w", action, err)
	}
	a.store.PutPort(&answer)
	a.setPort(s, &answer)
	if s.boundElsewhere {
		return fmt.Errorf("%s the DHCP port: the server keeps it bound to the host %q", action, answer.BindingHost)
	} else if !s.settled(network) {
		return fmt.Errorf("%s the DHCP port: the server gave it other subnets than were asked for", action)
	}
	return nil
}

// releaseSurplus first renames a port that shares its device_id, because the server releases by that.
func (a *Agent) releaseSurplus(ctx context.Context, extra *neutron.Port, segments []segment) error {
	if slices.ContainsFunc(segments, func(s segment) bool { return s.port != nil && s.port.DeviceID == extra.DeviceID }) {
		renamed, err := a.options.Server.UpdateDHCPPort(ctx, extra.ID,
			neutron.DHCPPortRequest{NetworkID: extra.NetworkID, DeviceID: extra.DeviceID + surplusSuffix})
		if err != nil {
			return fmt.Errorf("set the second DHCP port %s apart: %w", extra.ID, err)
		}
		extra = &renamed
	}
	return a.release(ctx, extra)
}

func (a *Agent) release(ctx context.Context, own *neutron.Port) error {
	err := a.options.Server.ReleaseDHCPPort(ctx, own.NetworkID, own.DeviceID)
	if err != nil && !errors.Is(err, neutron.ErrNotFound) {
		return fmt.Errorf("release the DHCP port: %w", err)
	}
	if own.ID != "" {
		a.store.RemovePort(own.NetworkID, own.ID)
	}
	return nil
}
