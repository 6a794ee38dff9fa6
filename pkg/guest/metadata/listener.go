package metadata

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
)

// Listener is the sockets of one namespace.
type Listener struct {
	server    *Server
	namespace string
	accepts   *budget.Rate
	sockets   []*socket.Socket
	// open is the accepted connections, those that wait too.
	open sync.WaitGroup

	// stopped cuts the open connections, which would keep a deleted namespace alive.
	stopped context.Context
	stop    context.CancelFunc

	mu      sync.Mutex
	terms   terms
	limiter limiter
}

// terms are what a connection is served by. It keeps those under which it was accepted.
type terms struct {
	owner    *owner
	timeouts guest.MetadataTimeouts
}

// owner is the router or network whose guests a listener serves, with its budget.
type owner struct {
	tenant
	origin Origin
	rate   *budget.Rate
}

// Start takes over listening TCP sockets, also when it fails. The namespace's name is only passed on, in each Request.
func (s *Server) Start(namespace string, endpoint guest.MetadataEndpoint, sockets []socket.Bound) (*Listener, error) {
	if (endpoint.RouterID == "") == (endpoint.NetworkID == "") {
		socket.Close(sockets...)
		return nil, fmt.Errorf("serve metadata in %s: need either a router or a network", namespace)
	}
	l := &Listener{server: s, namespace: namespace, accepts: s.accepts.Tenant(nil)}
	l.stopped, l.stop = context.WithCancel(s.stopped)
	l.Update(endpoint)
	for i, bound := range sockets {
		watched, err := s.poller.Watch(bound.FD, l.accept)
		if err != nil {
			socket.Close(sockets[i+1:]...)
			l.Close()
			return nil, fmt.Errorf("serve metadata in %s: %w", namespace, err)
		}
		l.sockets = append(l.sockets, watched)
	}
	return l, nil
}

// Update holds for the connections that are accepted from now on. An unchanged rate limit keeps its counts.
func (l *Listener) Update(endpoint guest.MetadataEndpoint) {
	s, from := l.server, Origin{Router: endpoint.RouterID, Network: endpoint.NetworkID}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.terms.owner == nil || l.terms.owner.origin != from {
		l.terms.owner = &owner{tenant: s.newTenant(from), origin: from, rate: s.rates.Tenant(s.blame(from))}
		l.limiter = limiter{}
	}
	l.terms.timeouts = endpoint.Timeouts
	l.limiter.configure(endpoint.RateLimit)
}

func (l *Listener) currentTerms() terms {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.terms
}

// allow counts a request against the rate limit.
func (l *Listener) allow(source netip.Addr) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.limiter.allow(source, time.Now())
}

// Finish closes the listening descriptors, and goes on serving the connections that were accepted. The channel is
// closed when the last of them has ended, or on Close.
func (l *Listener) Finish() (done <-chan struct{}) {
	l.closeSockets()
	go func() {
		defer l.stop()
		panics.Log("finishing a metadata listener", l.open.Wait)
	}()
	return l.stopped.Done()
}

// Close cuts the open connections too.
func (l *Listener) Close() {
	l.closeSockets()
	l.stop()
}

func (l *Listener) closeSockets() {
	for _, listening := range l.sockets {
		listening.Close()
	}
}
