package dhcp

import (
	"context"
	"net/netip"
	"slices"

	"netagent/pkg/dhcp/dnsmasq"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/guest"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// dnsmasqBackend runs one dnsmasq for all interfaces of a network, since two could not share the namespace.
type dnsmasqBackend struct {
	store   *store.Store
	daemons *dnsmasq.Daemons
	guests  *monitor.Monitor
}

func (b dnsmasqBackend) Serve(ctx context.Context, next *served, ports []*neutron.Port) ([]spec.Change, error) {
	instance := dnsmasqInstance(next, ports)
	// The agent before may have had the native back end, which then serves until the server has answered.
	if !next.confirmed() && b.guests.Holds(guest.NativeDHCP, instance.Namespace) {
		return nil, nil
	}
	if !next.confirmed() {
		return nil, b.daemons.Adopt(ctx, instance)
	}
	b.guests.StopOthers(guest.NativeDHCP, instance.Namespace)
	return b.daemons.Serve(ctx, instance)
}

func dnsmasqInstance(s *served, ports []*neutron.Port) dnsmasq.Instance {
	first := s.interfaces[0]
	instance := dnsmasq.Instance{
		Namespace: first.namespace, Folder: first.folder, MTU: s.network.MTU, Network: first.model, Devices: map[netip.Prefix]string{},
	}
	merged := *first.port
	merged.FixedIPs = nil
	for _, iface := range s.interfaces {
		merged.FixedIPs = append(merged.FixedIPs, iface.port.FixedIPs...)
		for _, subnet := range iface.subnets {
			instance.Devices[subnet.CIDR] = iface.device
		}
	}
	if len(s.interfaces) > 1 {
		network := withPorts(s.network, ports)
		network.Ports = slices.DeleteFunc(network.Ports, func(p neutron.Port) bool {
			return slices.ContainsFunc(s.interfaces, func(iface dhcpInterface) bool { return iface.port.ID == p.ID })
		})
		instance.Network = model.New(network, merged, first.model.Settings)
	}
	return instance
}

// SetPort succeeds for a change that is not in dnsmasq's files, such as one of the port's binding or name.
func (b dnsmasqBackend) SetPort(n *network, id neutron.ID) (*served, *neutron.Port, error) {
	if !n.mu.TryLock() {
		return nil, nil, errNeedsApply
	}
	defer n.mu.Unlock()
	now, port := n.served.Load(), b.store.Port(n.id, id).Port
	if now == nil || !n.published || n.dirty.Load() || port == nil || !now.interfaces[0].model.Reflects(port) {
		return nil, nil, errNeedsApply
	}
	return now, port, nil
}

func (b dnsmasqBackend) DnsmasqFolder(interfaces []dhcpInterface) string { return interfaces[0].folder }

func (b dnsmasqBackend) Close() { b.daemons.Close() }

func (b dnsmasqBackend) Diff(ctx context.Context, wanted *served, ports []*neutron.Port) ([]spec.Change, error) {
	return b.daemons.Diff(ctx, dnsmasqInstance(wanted, ports))
}

func (b dnsmasqBackend) Explain(_ context.Context, on dhcpInterface, _ neutron.MAC) (bool, []inspect.Finding) {
	return false, []inspect.Finding{{Kind: inspect.KindNetwork, ID: on.model.ID, Text: "dnsmasq is not running"}}
}

func (b dnsmasqBackend) Counters() ([]inspect.Outcome, []inspect.Overload) { return nil, nil }
