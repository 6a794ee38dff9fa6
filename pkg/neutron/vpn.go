package neutron

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"
)

// VPNService is a router's end of its site connections.
type VPNService struct {
	ID, RouterID ID
	AdminStateUp bool
	Status       VPNStatus
	// Connections are sorted by their ids.
	Connections []SiteConnection
}

// VPNStatus is the status of a VPN service or of a site connection.
type VPNStatus string

// The statuses that an agent reports.
const (
	VPNActive VPNStatus = "ACTIVE"
	VPNDown   VPNStatus = "DOWN"
	VPNError  VPNStatus = "ERROR"
)

// Pending reports whether the server waits for an agent, and refuses changes meanwhile.
func (s VPNStatus) Pending() bool { return strings.HasPrefix(string(s), "PENDING_") }

// SiteConnection is an IPsec site connection.
type SiteConnection struct {
	ID           ID
	Name         string
	AdminStateUp bool
	Status       VPNStatus
	// Fault says why the connection cannot be used. It then has only the fields above, and the CIDRs that could be read.
	Fault string
	// LocalCIDRs and PeerCIDRs are sorted, and of one family.
	LocalCIDRs, PeerCIDRs []netip.Prefix

	LocalAddress netip.Addr
	// PeerAddress is invalid for a peer that is given by PeerName.
	PeerAddress     netip.Addr
	PeerName        string
	LocalID, PeerID IKEIdentity
	Key             PreSharedKey
	MTU             int
	ResponseOnly    bool
	DPD             DeadPeerDetection
	IKE             IKEPolicy
	IPsec           IPsecPolicy
}

// IKEIdentity is an address or, if that is invalid, a tenant's text, which may hold any character.
type IKEIdentity struct {
	Address netip.Addr
	Text    string
}

// DeadPeerDetection says when a silent peer counts as dead, and what follows.
type DeadPeerDetection struct {
	Action            DPDAction
	Interval, Timeout time.Duration
}

// DPDAction is what follows the death of a peer.
type DPDAction string

// The actions.
const (
	DPDHold          DPDAction = "hold"
	DPDClear         DPDAction = "clear"
	DPDRestart       DPDAction = "restart"
	DPDRestartByPeer DPDAction = "restart-by-peer"
	DPDDisabled      DPDAction = "disabled"
)

// Algorithms are in the API's words, such as "aes-128", "sha256" and "group14". Servers differ in those that they allow.
type Algorithms struct{ Encryption, Auth, PFS string }

// IKEPolicy governs a connection's IKE SA.
type IKEPolicy struct {
	Algorithms
	Lifetime time.Duration
	// Version is 1 or 2.
	Version    int
	Aggressive bool
}

// IPsecPolicy governs a connection's child SAs. They are ESP in tunnel mode, unless it says otherwise.
type IPsecPolicy struct {
	Algorithms
	Lifetime      time.Duration
	AH, Transport bool
}

// PreSharedKey shows its text only through Reveal. The text is behind a pointer, because package fmt prints an
// unexported field without asking its methods. Compare keys with reflect.DeepEqual.
type PreSharedKey struct{ text *string }

// NewPreSharedKey wraps a key.
func NewPreSharedKey(text string) PreSharedKey { return PreSharedKey{&text} }

// Reveal is for the IKE daemon alone.
func (k PreSharedKey) Reveal() string {
	if k.text == nil {
		return ""
	}
	return *k.text
}

// Format implements fmt.Formatter.
func (PreSharedKey) Format(to fmt.State, _ rune) { _, _ = io.WriteString(to, "(secret)") }

// MarshalText always fails.
func (PreSharedKey) MarshalText() ([]byte, error) {
	return nil, errors.New("a pre-shared key is never written out")
}

// VPNReport is what an agent says of one VPN service.
type VPNReport struct {
	Service     VPNOutcome
	Connections []VPNOutcome
}

// VPNOutcome is the status of a service or of a connection.
type VPNOutcome struct {
	ID     ID
	Status VPNStatus
	// EndsPending lets it replace a pending status.
	EndsPending bool
}

// VPNChanged tells a router's hosts that one of its VPN services or site connections changed.
type VPNChanged struct {
	isNotice
	RouterID ID
}
