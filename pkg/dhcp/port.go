package dhcp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/uuid"

	"netagent/pkg/dhcp/store"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
)

const surplusSuffix = "-surplus"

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
		if reserved.DeviceOwner != neutron.OwnerDHCP || reserved.DeviceID != neutron.ReservedDHCPPort ||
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

// noteDeviceIDs includes the segments that have no port yet, since a create that times out may have run.
func (a *Agent) noteDeviceIDs(n *network, l layout) {
	for _, s := range l.segments {
		n.deviceIDs.add(s.deviceID(deviceID(a.options.HostName, n.id)))
	}
	for _, extra := range l.surplus {
		if a.owns(extra) {
			n.deviceIDs.add(extra.DeviceID)
		}
	}
}

// releasePorts gives back the ports of a network that has left the host.
func (a *Agent) releasePorts(ctx context.Context, n *network, v store.View) error {
	for _, own := range a.ownPorts(v) {
		if err := a.release(ctx, own); err != nil {
			return err
		}
	}
	for _, id := range n.deviceIDs.list() {
		// The ports of a network that is no longer ours are not known.
		if v.Network == nil {
			if err := a.release(ctx, &neutron.Port{NetworkID: n.id, DeviceID: id}); err != nil {
				return err
			}
		}
		n.deviceIDs.remove(id)
	}
	if !v.Scheduled {
		// If the network came back meanwhile, what is known of it may show a port that has just gone.
		a.store.Outdate(n.id)
	}
	return nil
}
