package l3

import (
	"cmp"
	"log/slog"
	"net/netip"
	"time"

	"netagent/pkg/guest"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ha"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// Mode is Neutron's agent_mode.
type Mode string

const (
	// Legacy runs no distributed router. It is the default.
	Legacy Mode = "legacy"
	// DVR runs distributed routers, with the floating IPs of this host's machines.
	DVR Mode = "dvr"
	// DVRSNAT is DVR, and also runs the central part of distributed routers, and routers that are not distributed.
	DVRSNAT Mode = "dvr_snat"
	// DVRNoExternal is DVR on a host that does not reach the external network.
	DVRNoExternal Mode = "dvr_no_external"
)

// Options configure an Agent. Unless its comment says otherwise, a zero number or path means the stock agent's default.
type Options struct {
	// Server says which routers belong here, and takes the reports. Cleanup needs none.
	Server neutron.L3Server
	// Host makes the changes to the kernel. The caller runs it.
	Host *netutil.Host
	// HostName is this host's name in Neutron.
	HostName string
	// Store holds the saved state, and the files that are shared with the stock agent.
	Store *state.Store
	// Logger is slog's default if nil.
	Logger *slog.Logger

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
	// MinAdvertInterval and MaxAdvertInterval bound the time between periodic router advertisements.
	MinAdvertInterval, MaxAdvertInterval time.Duration
	// VendorPEN is the enterprise number in prefix delegation's DUID.
	VendorPEN uint32

	// ExternalPIDs, RAConfs and PDConfs are the folders in which the stock agent's children left their files.
	ExternalPIDs, RAConfs, PDConfs string

	// HA configures keepalived and conntrackd.
	HA ha.Options
}

func withDefaults(o Options) Options {
	o.Logger = cmp.Or(o.Logger, slog.Default())
	o.Mode = cmp.Or(o.Mode, Legacy)
	o.MetadataPort = cmp.Or(o.MetadataPort, 9697)
	o.MetadataAccessMark = cmp.Or(o.MetadataAccessMark, 0x1)
	o.ExternalIngressMark = cmp.Or(o.ExternalIngressMark, 0x2)
	o.ExternalPIDs = cmp.Or(o.ExternalPIDs, o.Store.Path("external", "pids"))
	o.RAConfs = cmp.Or(o.RAConfs, o.Store.Path("ra"))
	o.PDConfs = cmp.Or(o.PDConfs, o.Store.Path("pd"))
	o.HA.ConfsPath = cmp.Or(o.HA.ConfsPath, o.Store.Path("ha_confs"))
	o.HA.RunPath = cmp.Or(o.HA.RunPath, "/run/netagent/ha")
	// Twice within the 120 s for which the kernel keeps an idle UDP stream.
	o.HA.ResendInterval = cmp.Or(o.HA.ResendInterval, 50*time.Second)
	o.HA.AdvertInterval = cmp.Or(o.HA.AdvertInterval, 2*time.Second)
	o.HA.AuthType = cmp.Or(o.HA.AuthType, "PASS")
	o.HA.ConntrackdMulticast = cmp.Or(o.HA.ConntrackdMulticast, netip.AddrFrom4([4]byte{225, 0, 0, 50}))
	o.HA.ConntrackdGroup = cmp.Or(o.HA.ConntrackdGroup, 3780)
	o.HA.ConntrackdHashSize = cmp.Or(o.HA.ConntrackdHashSize, 32768)
	o.HA.ConntrackdHashLimit = cmp.Or(o.HA.ConntrackdHashLimit, 131072)
	o.HA.ConntrackdEventBuffer = cmp.Or(o.HA.ConntrackdEventBuffer, 262142)
	o.HA.ConntrackdEventBufferLimit = cmp.Or(o.HA.ConntrackdEventBufferLimit, 655355)
	o.HA.ConntrackdSendBuffer = cmp.Or(o.HA.ConntrackdSendBuffer, 24985600)
	o.HA.ConntrackdReceiveBuffer = cmp.Or(o.HA.ConntrackdReceiveBuffer, 24985600)
	return o
}
