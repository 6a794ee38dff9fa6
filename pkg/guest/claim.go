package guest

import (
	"net/netip"

	"netagent/pkg/neutron"
)

// Claim is what a DHCPv4 client has asked on a network with a dynamic pool. All of it is the client's own word.
type Claim struct {
	MAC  neutron.MAC
	Kind ClaimKind
	// Address is the one that the client has named, if any.
	Address  netip.Addr `json:",omitzero"`
	Hostname string     `json:",omitzero"`
}

// ClaimKind is how far a client has come. A client's claims are made in this order.
type ClaimKind uint8

const (
	// Seeks has no lease yet.
	Seeks ClaimKind = iota
	// Holds has been given, or has renewed, a lease.
	Holds
	// Declines has found its address in use.
	Declines
)

// MaxClaims are told at once, each with a name of at most MaxClaimedName bytes.
const MaxClaims, MaxClaimedName = 256, 255
