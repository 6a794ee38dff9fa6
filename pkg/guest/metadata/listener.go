package metadata

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
)

const httpPort = 80

// listener is the sockets of one namespace.
type listener struct {
	tenant
	server        *Server
	origin        Origin
	accepts, rate *budget.Rate
	sockets       socket.Set

	// stopped cuts the open connections, which would keep a deleted namespace alive.
	stopped context.Context
	stop    context.CancelFunc

	mu       sync.Mutex
	timeouts guest.MetadataTimeouts
	limiter  limiter
}

// Serve makes the namespace's listeners those of the endpoint. It changes nothing if they are so already, and opens
// them again if the namespace or device was made anew. What could be opened stays open when it returns an error.
func (s *Server) Serve(ns socket.Namespace, endpoint guest.MetadataEndpoint) error {
	if (endpoint.RouterID == "") == (endpoint.NetworkID == "") {
		return fmt.Errorf("serve metadata in %s: need either a router or a network", ns)
	}
	wanted, err := bindings(ns, endpoint)
	if err != nil {
		return fmt.Errorf("serve metadata: %w", err)
	}
	from := Origin{Router: endpoint.RouterID, Network: endpoint.NetworkID}
	outdated := func(l *listener) bool { return l.origin != from }
	start := func(socket.Device) (*listener, error) { return s.newListener(from), nil }
	// The loopback device lives as long as its namespace.
	l, err := s.listeners.Serve(ns, "lo", outdated, start)
	if err != nil {
		return fmt.Errorf("serve metadata: %w", err)
	}
	l.configure(endpoint)
	watch := func(_ socket.Binding, fd int) (socket.Closer, error) { return s.poller.Watch(fd, l.accept) }
	if err := l.sockets.Listen(ns, wanted, watch); err != nil {
		return fmt.Errorf("serve metadata: %w", err)
	}
	return nil
}

// Stop closes the namespace's listeners and connections, if it has any.
func (s *Server) Stop(ns socket.Namespace) { s.listeners.StopOthers(ns) }

func (s *Server) newListener(from Origin) *listener {
	l := &listener{tenant: s.newTenant(from), server: s, origin: from, accepts: s.accepts.Tenant(nil), rate: s.rates.Tenant(s.blame(from))}
	l.stopped, l.stop = context.WithCancel(context.Background())
	return l
}

// bindings fails if a device is missing.
func bindings(ns socket.Namespace, e guest.MetadataEndpoint) ([]socket.Binding, error) {
	at := func(address netip.Addr, deviceIndex int) socket.Binding {
		return socket.Binding{Kind: socket.TCP, Address: netip.AddrPortFrom(address, cmp.Or(e.Port, httpPort)), DeviceIndex: deviceIndex}
	}
	var linkLocal []socket.Binding
	for _, name := range e.Devices {
		device, err := ns.Device(name)
		if err != nil {
			return nil, err
		}
		linkLocal = append(linkLocal, at(guest.MetadataIPv6, device.Index))
	}
	switch {
	case e.RouterID != "" && e.IPv6:
		return []socket.Binding{at(netip.IPv6Unspecified(), 0)}, nil
	case e.RouterID != "":
		return []socket.Binding{at(netip.IPv4Unspecified(), 0)}, nil
	case e.IPv6:
		return append(linkLocal, at(guest.MetadataIPv4, 0)), nil
	}
	return []socket.Binding{at(guest.MetadataIPv4, 0)}, nil
}

func (l *listener) configure(endpoint guest.MetadataEndpoint) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.limiter.configure(endpoint.RateLimit)
	l.timeouts = endpoint.Timeouts
}

// allow counts a request against the rate limit.
func (l *listener) allow(source netip.Addr) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.limiter.allow(source, time.Now())
}

func (l *listener) Close() {
	l.sockets.Close()
	l.stop()
}
