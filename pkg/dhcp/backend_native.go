package dhcp

import (
	"context"
	"errors"
	"slices"

	"netagent/pkg/dhcp/store"
	guestdhcp "netagent/pkg/guest/dhcp"
	"netagent/pkg/guest/dns"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// nativeBackend answers with netagent's own servers.
type nativeBackend struct {
	store *store.Store
	dhcp  *guestdhcp.Service
	dns   *dns.Resolver
}

func newNativeBackend(options Options, networks *store.Store) *nativeBackend {
	upstreams, _ := options.upstreams() // Run refuses bad ones
	return &nativeBackend{
		store: networks,
		dhcp:  guestdhcp.New(guestdhcp.Options{Logger: options.Logger}),
		dns:   dns.New(dns.Options{Upstreams: upstreams, LocalResolver: options.Dnsmasq.LocalResolver, Host: monitor.Host, Logger: options.Logger}),
	}
}

func (b *nativeBackend) Serve(_ context.Context, was, next *served, _ []*neutron.Port) (_ []spec.Change, err error) {
	if was != nil {
		for _, old := range was.interfaces {
			if !slices.ContainsFunc(next.interfaces, func(iface dhcpInterface) bool { return iface.device == old.device }) {
				b.stop(old)
			}
		}
	}
	for _, iface := range next.interfaces {
		err = errors.Join(err, b.serve(iface, next.confirmed()))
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
		err = errors.Join(err, b.serve(*iface, next.confirmed()))
	}
	n.served.Store(&next)
	return &next, port, err
}

func (b *nativeBackend) serve(iface dhcpInterface, confirmed bool) error {
	ns := monitor.Namespace(iface.namespace)
	return errors.Join(
		b.dhcp.Serve(guestdhcp.Endpoint{Namespace: ns, Device: iface.device, Network: iface.model, Unconfirmed: !confirmed}),
		b.dns.Serve(dns.Endpoint{Namespace: ns, Device: iface.device, Addresses: iface.addresses(), Names: iface.model}))
}

func (b *nativeBackend) Stop(was *served) {
	for _, iface := range was.interfaces {
		b.stop(iface)
	}
}

func (b *nativeBackend) stop(iface dhcpInterface) {
	b.dhcp.Stop(monitor.Namespace(iface.namespace), iface.device)
	b.dns.Stop(monitor.Namespace(iface.namespace), iface.device)
}

func (b *nativeBackend) DnsmasqFolder([]dhcpInterface) string { return "" }

func (b *nativeBackend) Close() {
	b.dns.Close()
	b.dhcp.Close()
}

func (b *nativeBackend) Diff(context.Context, *served, []*neutron.Port) ([]spec.Change, error) {
	return nil, nil
}

func (b *nativeBackend) Heard(on dhcpInterface, mac neutron.MAC) bool {
	return b.dhcp.Heard(monitor.Namespace(on.namespace), on.device, mac)
}

func (b *nativeBackend) Explain(e *explanation, on dhcpInterface, mac neutron.MAC) {
	e.findings = append(e.findings, b.dhcp.Explain(monitor.Namespace(on.namespace), on.device, mac)...)
}

func (b *nativeBackend) Outcomes() []inspect.Outcome {
	return slices.Concat(b.dhcp.Outcomes(), b.dns.Outcomes())
}

func (b *nativeBackend) Overloads() []inspect.Overload {
	return slices.Concat(b.dhcp.Overloads(), b.dns.Overloads())
}
