// Package pd is a DHCPv6 client that asks for one delegated prefix for each subnet (RFC 8415).
package pd

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"

	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const defaultVendorPEN = 8888

// Options configure a Client.
type Options struct {
	// VendorPEN is the enterprise number in the DUID: 8888 by default.
	VendorPEN uint32
	Logger    *slog.Logger
	// Changed is told a subnet's new /64, or the zero prefix when it is lost. It is told again at each renewal while
	// the request's Current differs. It must return at once, and not call the Client.
	Changed func(subnet neutron.ID, prefix netip.Prefix)
}

// Client holds the delegations of any number of namespaces. Calls for different namespaces may run concurrently.
type Client struct {
	options Options
	ports   portPool

	mu       sync.Mutex
	sessions map[spec.Namespace][]*session
	closed   bool
}

// New returns a client that wants nothing yet.
func New(options Options) *Client {
	options.VendorPEN = cmp.Or(options.VendorPEN, defaultVendorPEN)
	options.Logger = cmp.Or(options.Logger, slog.New(slog.DiscardHandler))
	if options.Changed == nil {
		options.Changed = func(neutron.ID, netip.Prefix) {}
	}
	return &Client{
		options:  options,
		ports:    portPool{log: options.Logger, open: map[portKey]*port{}},
		sessions: map[spec.Namespace][]*session{},
	}
}

// Want makes these the namespace's requests. The prefix of a subnet that is no longer listed is released first, which
// takes up to two seconds and needs its Source still in place. An invalid request changes nothing for its subnet.
func (c *Client) Want(ns spec.Namespace, requests []guest.Delegation) error {
	var releases sync.WaitGroup
	defer releases.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return errors.New("the prefix delegation client is closed")
	}
	sessions := slices.DeleteFunc(c.sessions[ns], func(s *session) bool {
		unwanted := !slices.ContainsFunc(requests, func(r guest.Delegation) bool { return r.Subnet == s.subnet })
		if unwanted {
			releases.Go(func() {
				s.stop()
				panics.Log("the release of a delegated prefix", s.release)
			})
		}
		return unwanted
	})
	var errs []error
	for _, request := range requests {
		if err := check(request); err != nil {
			errs = append(errs, fmt.Errorf("ask for the prefix of subnet %s: %w", request.Subnet, err))
			continue
		}
		if !request.Current.Addr().IsGlobalUnicast() || !request.Current.Addr().Is6() {
			request.Current = netip.Prefix{}
		}
		switch i := slices.IndexFunc(sessions, func(s *session) bool { return s.subnet == request.Subnet }); {
		case i < 0:
			sessions = append(sessions, startSession(c, ns, request, lease{prefix: request.Current}))
		case sessions[i].device != request.Device || sessions[i].source != request.Source:
			sessions[i].stop()
			sessions[i] = startSession(c, ns, request, sessions[i].held)
		default:
			sessions[i].current.Store(&request.Current)
		}
	}
	if c.sessions[ns] = sessions; len(sessions) == 0 {
		delete(c.sessions, ns)
	}
	return errors.Join(errs...)
}

func check(r guest.Delegation) error {
	if !r.Source.Is6() || !r.Source.IsLinkLocalUnicast() {
		return fmt.Errorf("%s is not an IPv6 link-local address", r.Source)
	}
	_, err := neutron.ParseID(string(r.Subnet))
	return err
}

// Stop falls silent and releases nothing: another host, or the next start, carries on under the same DUIDs.
func (c *Client) Stop(ns spec.Namespace) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, session := range c.sessions[ns] {
		session.stop()
	}
	delete(c.sessions, ns)
}

// Close is Stop for every namespace, and for good.
func (c *Client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, sessions := range c.sessions {
		for _, session := range sessions {
			session.stop()
		}
	}
	c.sessions, c.closed = nil, true
}
