package guest

import (
	"net/netip"
	"time"

	"netagent/pkg/neutron"
)

// The addresses at which guests expect metadata.
var (
	MetadataIPv4 = netip.MustParseAddr("169.254.169.254")
	MetadataIPv6 = netip.MustParseAddr("fe80::a9fe:a9fe")
)

// MetadataEndpoint is where the guests of one router or network reach metadata. Either RouterID or NetworkID is set.
type MetadataEndpoint struct {
	// RouterID listens on every IPv4 address and, with IPv6, every IPv6 one, at Port,
	// to which the router's firewall redirects.
	RouterID neutron.ID
	// NetworkID listens on MetadataIPv4 and, with IPv6, on MetadataIPv6 on each of Devices. The addresses may come later.
	NetworkID neutron.ID
	Devices   []string
	IPv6      bool
	// Port is 80 when zero.
	Port      uint16
	RateLimit MetadataRateLimit
	Timeouts  MetadataTimeouts
}

// MetadataRateLimit is [metadata_rate_limiting]. The zero value limits nothing.
type MetadataRateLimit struct {
	// IPv4 and IPv6 say whose requests are limited. Both are false unless rate_limit_enabled is set.
	IPv4, IPv6  bool
	Base, Burst RateWindow
}

// RateWindow allows each source address so many requests in any stretch of this length.
type RateWindow struct {
	Duration time.Duration
	Requests int
}

// MetadataTimeouts are those of [metadata_haproxy].
type MetadataTimeouts struct {
	// Connect is timeout_connect: for a connection to Nova or the stock agent.
	Connect time.Duration
	// Client is timeout_client: for a guest to send a request's body, and to take each part of the answer.
	Client time.Duration
	// Server is timeout_server: for the look-up and the start of the answer, and then for each further part.
	Server time.Duration
	// HTTPRequest is timeout_http_request: for a guest to send a request's header.
	HTTPRequest time.Duration
}

// Turn is how long a request may wait behind others: as long as one of those may take to be answered.
func (t MetadataTimeouts) Turn() time.Duration { return t.Connect + t.Server }
