package l3

import (
	"log/slog"
	"net/netip"
	"time"

	"netagent/internal/metadata"
	"netagent/internal/state"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
)

// Mode is Neutron's agent_mode.
type Mode string

// The modes.
const (
	Legacy        Mode = "legacy"
	DVR           Mode = "dvr"
	DVRSNAT       Mode = "dvr_snat"
	DVRNoExternal Mode = "dvr_no_external"
)

// Options configure an Agent. Settings bear the names of the stock agent's; a zero number or path means its default.
type Options struct {
	Server   neutron.L3Server
	Host     *netutil.Host
	HostName string
	Store    *state.Store
	Logger   *slog.Logger

	// Metadata is nil to leave routers without a metadata listener.
	Metadata          *metadata.Service
	MetadataRateLimit metadata.RateLimit
	MetadataPort      uint16

	// LocalInterfaces is told of a distributed router's interfaces after each apply, and of none when it goes.
	LocalInterfaces func(router neutron.ID, ports []neutron.RouterPort)

	Mode Mode
	// Extensions are names that Extensions lists.
	Extensions []string
	// SkipInternalOnlyRouters is the opposite of handle_internal_only_routers.
	SkipInternalOnlyRouters bool
	MetadataAccessMark      uint32
	ExternalIngressMark     uint32
	RandomFully             bool
	// AnnounceInterval is the mean time between periodic gratuitous ARPs. Zero sends none.
	AnnounceInterval time.Duration

	IPv6Gateway                          netip.Addr
	MinAdvertInterval, MaxAdvertInterval time.Duration
	VendorPEN                            uint32

	// The folders in which the stock agent's children left their files.
	ExternalPIDs, RAConfs, PDConfs string

	HA HAOptions
}

// HAOptions configure keepalived and conntrackd.
type HAOptions struct {
	ConfsPath           string
	AdvertInterval      time.Duration
	AuthType            string
	AuthPassword        string
	HealthCheckInterval time.Duration

	Conntrackd                              bool
	ConntrackdMulticast                     netip.Addr
	ConntrackdGroup                         int
	ConntrackdHashSize, ConntrackdHashLimit int
}

// Load is what the agent carries, for its state report.
type Load struct {
	Routers, GatewayPorts, Interfaces, FloatingIPs int
}
