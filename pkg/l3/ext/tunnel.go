package ext

import (
	"net/netip"

	"netagent/pkg/inspect"
)

// Tunnel carries, by IPsec, the traffic between some of a router's subnets and those of a peer.
type Tunnel struct {
	// Service has a Fault while the tunnel is not up.
	Service     inspect.Service
	Local, Peer []netip.Prefix
}

// Tunneler is an extension that lets `explain` name the tunnel which a packet takes. It reads memory only.
type Tunneler interface {
	Tunnels(Router) []Tunnel
}
