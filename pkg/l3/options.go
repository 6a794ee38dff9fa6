package l3

import (
	"log/slog"
	"net/netip"
	"time"

	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ha"
	"netagent/pkg/l3/plan"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
	"netagent/pkg/state"
)

// Mode is Neutron's agent_mode.
type Mode string

const (
	// Legacy runs no distributed router.
	Legacy Mode = "legacy"
	// DVR runs distributed routers, with the floating IPs of this host's machines.
	DVR Mode = "dvr"
	// DVRSNAT is DVR, and also runs the central part of distributed routers, and routers that are not distributed.
	DVRSNAT Mode = "dvr_snat"
	// DVRNoExternal is DVR on a host that does not reach the external network.
	DVRNoExternal Mode = "dvr_no_external"
)

// runsCentralRouters is true where routers that are not distributed may be scheduled.
func (m Mode) runsCentralRouters() bool { return m == Legacy || m == DVRSNAT }

// Options configure an Agent.
type Options struct {
	// Server says which routers belong here, and takes the reports. Cleanup needs none.
	Server neutron.L3Server
	// Host makes the changes to the kernel. The caller runs it.
	Host *netutil.Host
	// HostName is this host's name in Neutron.
	HostName string
	// Store holds the saved state, and the files that are shared with the stock agent.
	Store  *state.Store
	Logger *slog.Logger
	// Names, if set, is told of each router.
	Names *reconcile.Names

	// Guests advertises, asks for prefixes and follows shared addresses. The caller runs it. Cleanup needs one too.
	Guests *monitor.Monitor
	// Metadata is nil to leave routers without a metadata listener.
	Metadata *metadata.Service
	// MetadataRateLimit limits the requests to each router's listener.
	MetadataRateLimit guest.MetadataRateLimit
	// MetadataTimeouts are those of each router's listener.
	MetadataTimeouts guest.MetadataTimeouts
	// MetadataPort is the listener's, to which guests' requests are redirected.
	MetadataPort uint16

	// LocalInterfaces, if set, is told of a distributed router's interfaces after each apply, and of none when a
	// router goes.
	LocalInterfaces func(router neutron.ID, ports []neutron.RouterPort)

	// Mode decides which kinds of router this host runs.
	Mode Mode
	// Extensions add to every router's plan.
	Extensions ext.Set
	// HandleInternalOnlyRouters also takes routers that have no gateway.
	HandleInternalOnlyRouters bool
	// MetadataAccessMark marks metadata requests, and ExternalIngressMark packets from outside. Each has 16 bits.
	MetadataAccessMark, ExternalIngressMark uint32
	// RandomFully has SNAT pick its ports at random.
	RandomFully bool
	// AnnounceInterval is the mean time between periodic gratuitous ARPs. Zero sends none.
	AnnounceInterval time.Duration

	// IPv6Gateway, if set, is the default route of a gateway port whose subnets give none for IPv6.
	IPv6Gateway netip.Addr

	// ExternalPIDs, RAConfs and PDConfs are the folders in which the stock agent's children left their files.
	ExternalPIDs, RAConfs, PDConfs string

	// HA configures keepalived and conntrackd.
	HA ha.Options
}

func (o Options) planSettings() plan.Settings {
	settings := plan.Settings{
		HostName: o.HostName, CentralSNAT: o.Mode == DVRSNAT, RandomFully: o.RandomFully, IPv6Gateway: o.IPv6Gateway,
		MetadataAccessMark: o.MetadataAccessMark, ExternalIngressMark: o.ExternalIngressMark,
	}
	if o.Metadata != nil {
		settings.MetadataPort = o.MetadataPort
	}
	return settings
}
