package metadata

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	sockets "netagent/pkg/guest/socket"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// listener is the sockets of one namespace.
type listener struct {
	service     *Service
	origin      origin
	cookie      uint64
	rate        *budget.Rate
	connections *budget.Slots
	waiting     *budget.Slots
	lookups     *budget.Slots
	sockets     map[sockets.Binding]*sockets.Socket // guarded by service.mu

	// stopped cuts the open connections, which would keep a deleted namespace alive.
	stopped context.Context
	stop    context.CancelFunc

	mu       sync.Mutex
	bySource map[netip.Addr]*source
	timeouts guest.MetadataTimeouts
	limiter  limiter
}

// Serve makes the namespace's listeners those of the endpoint. It changes nothing if they are so already, and opens
// them again if the namespace or device was made anew. What could be opened stays open when it returns an error.
func (s *Service) Serve(ns spec.Namespace, endpoint guest.MetadataEndpoint) error {
	if (endpoint.RouterID == "") == (endpoint.NetworkID == "") {
		return fmt.Errorf("serve metadata in %s: need either a router or a network", ns)
	}
	devices, err := devicesOf(ns, endpoint)
	if err != nil {
		return fmt.Errorf("serve metadata: %w", err)
	}
	cookie := devices[0].NamespaceCookie
	from := origin{router: endpoint.RouterID, network: endpoint.NetworkID}

	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.listeners[ns]
	if l != nil && (l.origin != from || l.cookie != cookie) {
		l.close()
		l = nil
	}
	if l == nil {
		l = &listener{
			service: s, origin: from, cookie: cookie,
			rate: s.rates.Tenant(), connections: s.connections.Tenant(), waiting: s.waiting.Tenant(), lookups: s.lookups.Tenant(),
			sockets: map[sockets.Binding]*sockets.Socket{}, bySource: map[netip.Addr]*source{},
		}
		l.stopped, l.stop = context.WithCancel(context.Background())
		s.listeners[ns] = l
	}
	l.configure(endpoint)
	if err := l.bind(ns, bindings(endpoint, devices)); err != nil {
		return fmt.Errorf("serve metadata: %w", err)
	}
	return nil
}

// Stop closes the namespace's listeners and connections, if it has any.
func (s *Service) Stop(namespace spec.Namespace) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.listeners[namespace]; l != nil {
		l.close()
		delete(s.listeners, namespace)
	}
}

// devices returns one at least, since a device tells which life of the namespace this is.
func devicesOf(ns spec.Namespace, e guest.MetadataEndpoint) (devices []namespace.Device, err error) {
	names := e.Devices
	if len(names) == 0 {
		names = []string{"lo"}
	}
	for _, name := range names {
		device, err := namespace.FindDevice(ns, name)
		if err != nil {
			return nil, err
		}
		devices = append(devices, device)
	}
	return devices, nil
}

func bindings(e guest.MetadataEndpoint, devices []namespace.Device) map[sockets.Binding]bool {
	at := func(address netip.Addr, deviceIndex int) sockets.Binding {
		return sockets.Binding{Transport: sockets.TCP, Address: netip.AddrPortFrom(address, cmp.Or(e.Port, 80)), DeviceIndex: deviceIndex}
	}
	switch {
	case e.RouterID != "" && e.IPv6:
		return map[sockets.Binding]bool{at(netip.IPv6Unspecified(), 0): true}
	case e.RouterID != "":
		return map[sockets.Binding]bool{at(netip.IPv4Unspecified(), 0): true}
	}
	wanted := map[sockets.Binding]bool{at(guest.MetadataIPv4, 0): true}
	if e.IPv6 {
		for _, device := range devices {
			wanted[at(guest.MetadataIPv6, device.Index)] = true
		}
	}
	return wanted
}

func (l *listener) configure(endpoint guest.MetadataEndpoint) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.limiter.configure(endpoint.RateLimit)
	l.timeouts = withDefaults(endpoint.Timeouts)
}

// allow counts a request against the rate limit.
func (l *listener) allow(source netip.Addr) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.limiter.allow(source, time.Now())
}

func (l *listener) bind(namespace spec.Namespace, wanted map[sockets.Binding]bool) error {
	for binding, socket := range l.sockets {
		if !wanted[binding] {
			socket.Close()
			delete(l.sockets, binding)
		}
	}
	var failures error
	for binding := range wanted {
		if l.sockets[binding] != nil {
			continue
		}
		fd, err := sockets.Listen(namespace, binding)
		if err == nil {
			l.sockets[binding], err = l.service.poller.Watch(fd, l.accept)
		}
		failures = errors.Join(failures, err)
	}
	return failures
}

func (l *listener) close() {
	for _, socket := range l.sockets {
		socket.Close()
	}
	l.stop()
}
