// Package pd is a DHCPv6 client that asks for one delegated prefix for each subnet (RFC 8415).
package pd

import (
	"log/slog"

	"netagent/pkg/guest/socket"
)

// Options configure a Client.
type Options struct {
	// VendorPEN is the enterprise number in the DUID.
	VendorPEN uint32
	Logger    *slog.Logger
}

// Client serves any number of gateways. Calls for different gateways may run concurrently.
type Client struct {
	options Options
	poller  socket.Poller
}

// New returns a client that wants nothing yet.
func New(options Options) *Client { return &Client{options: options} }

// Close comes after that of every Gateway.
func (c *Client) Close() { c.poller.Close() }
