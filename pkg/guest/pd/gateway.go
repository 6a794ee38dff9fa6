package pd

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

// Gateway holds the delegations that are asked for on one life of one device.
type Gateway struct {
	client   *Client
	port     *port
	changed  func(context.Context, neutron.ID, netip.Prefix)
	sessions map[neutron.ID]*session
}

// Start takes over one DHCPClient socket, also when it fails. It logs and skips an invalid request.
//
// changed is told a subnet's new /64, or the zero prefix when it is lost. It is told again at each renewal while the
// request's Current differs. It may block until ctx ends: the lease is renewed meanwhile, and the next call has only
// the newest prefix. Calls for different subnets may overlap.
func (c *Client) Start(requests []guest.Delegation, sockets []socket.Bound, changed func(ctx context.Context, subnet neutron.ID, prefix netip.Prefix)) (*Gateway, error) {
	if len(sockets) != 1 {
		socket.Close(sockets...)
		return nil, fmt.Errorf("ask for prefixes: need one socket, not %d", len(sockets))
	}
	port, err := watchPort(&c.poller, sockets[0])
	if err != nil {
		return nil, fmt.Errorf("ask for prefixes: %w", err)
	}
	g := &Gateway{client: c, port: port, changed: changed, sessions: map[neutron.ID]*session{}}
	if err := g.Update(requests); err != nil {
		c.options.Logger.Warn("skipping an invalid request for a delegated prefix", "error", err)
	}
	return g, nil
}

// Update makes these the requests. The prefix of a subnet that is no longer listed is released first, which takes up
// to two seconds and needs its Source still in place. An invalid request changes nothing for its subnet.
func (g *Gateway) Update(requests []guest.Delegation) error {
	var releases sync.WaitGroup
	defer releases.Wait()
	for subnet, running := range g.sessions {
		if slices.ContainsFunc(requests, func(r guest.Delegation) bool { return r.Subnet == subnet }) {
			continue
		}
		delete(g.sessions, subnet)
		releases.Go(func() {
			running.Close()
			panics.Log("the release of a delegated prefix", running.release)
		})
	}
	var errs []error
	for _, request := range requests {
		if err := g.want(request); err != nil {
			errs = append(errs, fmt.Errorf("ask for the prefix of subnet %s: %w", request.Subnet, err))
		}
	}
	return errors.Join(errs...)
}

func (g *Gateway) want(request guest.Delegation) error {
	if err := check(request); err != nil {
		return err
	}
	if !request.Current.Addr().IsGlobalUnicast() || !request.Current.Addr().Is6() {
		request.Current = netip.Prefix{}
	}
	switch running := g.sessions[request.Subnet]; {
	case running == nil:
		g.sessions[request.Subnet] = g.startSession(request, lease{prefix: request.Current})
	case running.source == request.Source:
		running.current.Store(&request.Current)
	default:
		running.Close()
		g.sessions[request.Subnet] = g.startSession(request, running.held)
	}
	return nil
}

func check(r guest.Delegation) error {
	if !r.Source.Is6() || !r.Source.IsLinkLocalUnicast() {
		return fmt.Errorf("%s is not an IPv6 link-local address", r.Source)
	}
	_, err := neutron.ParseID(string(r.Subnet))
	return err
}

// Close falls silent and releases nothing: another host, or the next start, carries on under the same DUIDs.
func (g *Gateway) Close() {
	for _, running := range g.sessions {
		running.Close()
	}
	clear(g.sessions)
	g.port.socket.Close()
}

// Withdraw releases every prefix, and closes.
func (g *Gateway) Withdraw() {
	_ = g.Update(nil) // Only a request can fail.
	g.Close()
}
