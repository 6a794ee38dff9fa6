// Package pd is a DHCPv6 client that asks for one delegated prefix for each subnet (RFC 8415).
package pd

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"

	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

// Options configure a Client.
type Options struct {
	// VendorPEN is the enterprise number in the DUID.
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
	// sessions are named by their subnets.
	sessions socket.Table[*session]
}

// New returns a client that wants nothing yet.
func New(options Options) *Client {
	return &Client{options: options, ports: portPool{open: map[portKey]*port{}}}
}

// Want makes these the namespace's requests. The prefix of a subnet that is no longer listed is released first, which
// takes up to two seconds and needs its Source still in place. An invalid request changes nothing for its subnet.
func (c *Client) Want(ns socket.Namespace, requests []guest.Delegation) error {
	var subnets []string
	for _, request := range requests {
		subnets = append(subnets, string(request.Subnet))
	}
	var releases sync.WaitGroup
	defer releases.Wait()
	for _, unwanted := range c.sessions.RemoveOthers(ns, subnets...) {
		releases.Go(func() {
			unwanted.Close()
			panics.Log("the release of a delegated prefix", unwanted.release)
		})
	}
	var errs []error
	for _, request := range requests {
		if err := c.want(ns, request); err != nil {
			errs = append(errs, fmt.Errorf("ask for the prefix of subnet %s: %w", request.Subnet, err))
		}
	}
	return errors.Join(errs...)
}

func (c *Client) want(ns socket.Namespace, request guest.Delegation) error {
	if err := check(request); err != nil {
		return err
	}
	if !request.Current.Addr().IsGlobalUnicast() || !request.Current.Addr().Is6() {
		request.Current = netip.Prefix{}
	}
	name, held := string(request.Subnet), lease{prefix: request.Current}
	if running, ok := c.sessions.Get(ns, name); ok {
		if running.device == request.Device && running.source == request.Source {
			running.current.Store(&request.Current)
			return nil
		}
		c.sessions.Stop(ns, name)
		held = running.held
	}
	return c.sessions.Add(ns, name, startSession(c, ns, request, held))
}

func check(r guest.Delegation) error {
	if !r.Source.Is6() || !r.Source.IsLinkLocalUnicast() {
		return fmt.Errorf("%s is not an IPv6 link-local address", r.Source)
	}
	_, err := neutron.ParseID(string(r.Subnet))
	return err
}

// Stop falls silent and releases nothing: another host, or the next start, carries on under the same DUIDs.
func (c *Client) Stop(ns socket.Namespace) { c.sessions.StopOthers(ns) }

// Close is Stop for every namespace, and for good.
func (c *Client) Close() {
	c.sessions.Close()
	c.ports.poller.Close()
}
