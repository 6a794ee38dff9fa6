package inspect

import (
	"time"

	"netagent/pkg/neutron"
)

// CheckKind is something that guests depend on, and that no apply can mend.
type CheckKind string

// The kinds.
const (
	CheckMetadata  CheckKind = "metadata"
	CheckDNS       CheckKind = "dns"
	CheckGateway   CheckKind = "gateway"
	CheckConntrack CheckKind = "conntrack"
)

// Check is the verdict on one such thing.
type Check struct {
	Kind CheckKind `json:"kind"`
	// Subject is a server, a gateway's address, or the namespace of a conntrack table.
	Subject string `json:"subject"`
	// NetworkID is a gateway's external network.
	NetworkID neutron.ID `json:"network_id,omitempty"`
	// RouterID or ProjectID is set where the trouble is one tenant's, and so none of the host's.
	RouterID  neutron.ID `json:"router_id,omitempty"`
	ProjectID string     `json:"project_id,omitempty"`
	OK        bool       `json:"ok"`
	Text      string     `json:"text"`
	At        time.Time  `json:"at"`
}

// OneTenants reports whether a failure is no problem of the whole host.
func (c Check) OneTenants() bool { return c.RouterID != "" || c.ProjectID != "" }
