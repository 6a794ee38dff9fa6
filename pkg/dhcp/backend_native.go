package dhcp

import (
	"context"
	"errors"
	"path/filepath"
	"slices"

	"netagent/pkg/dhcp/store"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// nativeBackend has the guest-services process answer.
type nativeBackend struct {
	store    *store.Store
	files    *state.Store
	guests   *monitor.Monitor
	settings GuestSettings
}

func (i dhcpInterface) key() guest.Key {
	return guest.Key{Service: guest.NativeDHCP, Namespace: string(i.namespace), Device: i.device}
}

func (b *nativeBackend) Serve(_ context.Context, next *served, ports []*neutron.Port) (_ []spec.Change, err error) {
	var devices []string
	for _, iface := range next.interfaces {
		devices = append(devices, iface.device)
	}
	if next.confirmed() {
		b.guests.StopOthers(guest.NativeDHCP, next.interfaces[0].namespace, devices...)
	}
	for _, iface := range next.interfaces {
		network := &guest.Network{Network: iface.view(next.network), Own: *iface.port, Settings: b.settings}
		for _, address := range iface.addresses() {
			network.Addresses = append(network.Addresses, address.Addr())
		}
		if next.confirmed() {
			_ = b.files.MkdirAll(iface.folder) // to be watched; the interface file tells of a failure
		}
		err = errors.Join(err, b.guests.Serve(monitor.Endpoint{
			Endpoint: guest.Endpoint{Key: iface.key(), Unconfirmed: !next.confirmed(), Network: network}, Ports: ports,
			// A stock agent writes the first before it starts dnsmasq, and removes the second with a network that has gone.
			StockFiles: []string{filepath.Join(iface.folder, "host"), filepath.Join(iface.folder, "interface")},
		}))
	}
	return nil, err
}

// SetPort takes the same time in a network of any size.
func (b *nativeBackend) SetPort(n *network, id neutron.ID) (_ *served, port *neutron.Port, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	was := n.served.Load()
	if was == nil {
		return nil, nil, errNeedsApply
	}
	port = b.store.Port(n.id, id).Port
	next := *was
	next.interfaces = slices.Clone(was.interfaces)
	for i := range next.interfaces {
		iface := &next.interfaces[i]
		switch {
		case iface.port.ID == id:
			continue // it changes along with its device
		case port == nil:
			iface.model = iface.model.WithoutPort(id)
		default:
			iface.model = iface.model.WithPort(*port)
		}
		err = errors.Join(err, b.guests.SetPort(iface.key(), id, port))
	}
	n.served.Store(&next)
	return &next, port, err
}

func (b *nativeBackend) DnsmasqFolder([]dhcpInterface) string { return "" }

func (b *nativeBackend) Close() {}

func (b *nativeBackend) Diff(context.Context, *served, []*neutron.Port) ([]spec.Change, error) {
	return nil, nil
}

func (b *nativeBackend) Explain(ctx context.Context, on dhcpInterface, mac neutron.MAC) (bool, []inspect.Finding) {
	return b.guests.Explain(ctx, on.key(), on.model.ID, mac)
}

func (b *nativeBackend) Counters() ([]inspect.Outcome, []inspect.Overload) {
	return b.guests.Counters(guest.NativeDHCP)
}
