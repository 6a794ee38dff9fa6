// Package netutil makes network namespaces match a spec.Plan: their ports, addresses, routes, firewall and limits.
// It knows Linux and Open vSwitch, and nothing of Neutron.
package netutil

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/pkg/netutil/announce"
	"netagent/pkg/netutil/bridges"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Driver is the way in which ports are plugged into networks.
type Driver string

// The interface drivers.
const (
	// OpenVSwitch puts ports on the integration bridge, on the dead VLAN, for the L2 agent to wire.
	OpenVSwitch Driver = "openvswitch"
	// LinuxBridge makes a veth and leaves its outer end to the L2 agent.
	LinuxBridge Driver = "linuxbridge"
	// OwnBridges needs no L2 agent: it joins the outer end to the network's bridge. See Host.Bridges.
	OwnBridges Driver = "ownbridges"
)

// Options configures a Host.
type Options struct {
	// Driver is the interface driver. The fields from Bridge to UseVeth are for OpenVSwitch alone.
	Driver Driver
	// Bridge is the integration bridge.
	Bridge string
	// OVSDB is unix:PATH, tcp:HOST:PORT or ssl:HOST:PORT, or several with commas between.
	OVSDB string
	// OVSDBTimeout bounds each wait for ovsdb-server or ovs-vswitchd. An apply waits 40 s
	// at most; what it has asked for goes on, and the next apply finds it.
	OVSDBTimeout time.Duration
	// OVSDBKeyFile, OVSDBCertFile and OVSDBCAFile are PEM files, for ssl.
	OVSDBKeyFile, OVSDBCertFile, OVSDBCAFile string
	// UseVeth plugs new ports by a veth instead of an internal port.
	UseVeth bool
	Logger  *slog.Logger
}

// PortState is how far a port is connected to its network.
type PortState int

// The states of a port.
const (
	// PortMissing means that the device, or its port on the switch, does not exist.
	PortMissing PortState = iota
	// PortUnwired means that the port waits for the L2 agent: on the dead VLAN, or on no bridge.
	PortUnwired
	// PortWired means that the port is on a network.
	PortWired
)

// String describes the state to an operator.
func (s PortState) String() string {
	switch s {
	case PortWired:
		return "wired"
	case PortUnwired:
		return "not wired by the L2 agent"
	default:
		return "missing"
	}
}

// driver is what differs between the ways of plugging.
type driver interface {
	run(ctx context.Context)
	ready(ctx context.Context) error
	// plug returns what it takes to connect a link. The device is nil if the namespace lacks it.
	plug(p *pass, link spec.Link, device netlink.Link) ([]step, error)
	// unplug returns what it takes to remove these devices, and any other trace of a port that the plan lacks.
	unplug(p *pass, devices []netlink.Link) ([]step, error)
	state(ctx context.Context, ns spec.Namespace, device netlink.Link) (PortState, error)
	// onDeadVLAN reports whether all that a device sends is known to be dropped.
	onDeadVLAN(device string) bool
	// namespaces lists those that the switch still has ports for.
	namespaces(ctx context.Context) []spec.Namespace
}

// Host makes this machine's namespaces match plans. It is safe for concurrent use: calls for different namespaces
// run side by side, and those for one namespace take turns.
//
// Run must be running for the OpenVSwitch driver to plug or unplug, and for Watch, WatchAddress, Announce and Reannounce.
type Host struct {
	log          *slog.Logger
	driver       driver
	bridges      *bridges.Keeper
	usesVeth     bool
	firewall     *firewall.Reconciler
	flows        *conntrack.Deleter
	announcer    *announce.Announcer
	watcher      *watcher
	plugsChanged chan struct{}
	// sweepInterval is how often the changes that send no notice are looked for.
	sweepInterval time.Duration
}

// NewHost returns a host. It touches nothing yet.
func NewHost(options Options) *Host {
	h := &Host{
		log: options.Logger, usesVeth: true, firewall: firewall.New(""), flows: conntrack.NewDeleter(options.Logger), watcher: newWatcher(),
		plugsChanged: make(chan struct{}, 1), sweepInterval: 40 * time.Second,
	}
	if options.Driver == OwnBridges {
		h.bridges = bridges.NewKeeper(h.log, h.markPortsMoved)
	}
	h.driver = &bridgeDriver{h.bridges}
	if options.Driver == OpenVSwitch {
		h.driver = newOVSDriver(options, h)
		h.usesVeth = options.UseVeth
	}
	h.announcer = announce.New(h.log, h.driver.onDeadVLAN)
	return h
}

// Run does the host's background work until the context ends, and then returns nil. It leaves all as it is. It
// fails if the kernel's notices cannot be read.
func (h *Host) Run(ctx context.Context) error {
	group, running := errgroup.WithContext(ctx)
	start := func(what string, loop func(context.Context) error) {
		group.Go(func() (err error) {
			panics.Restart(running, what, func() { err = loop(running) })
			return err
		})
	}
	keepRunning := func(what string, loop func(context.Context)) {
		start(what, func(ctx context.Context) error {
			loop(ctx)
			return nil
		})
	}
	keepRunning("the interface driver", h.driver.run)
	keepRunning("announcing", h.announcer.Run)
	keepRunning("ending flows", h.flows.Run)
	keepRunning("the look for drift", h.watchDrift)
	keepRunning("the look for changed firewalls", h.watchFirewallDrift)
	keepRunning("polling iptables-legacy", h.pollLegacyTables)
	start("following nftables", h.followCommits)
	start("following the kernel", h.followKernel)
	start("following namespaces' names", h.followNames)
	if err := group.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

// Ready returns why ports cannot be plugged now, or nil.
func (h *Host) Ready(ctx context.Context) error { return h.driver.ready(ctx) }

// UsesVeth reports whether new ports are veths, whose outer end takes the name that starts with "tap".
func (h *Host) UsesVeth() bool { return h.usesVeth }

// Namespaces lists, in order, the named namespaces and those that are gone but have left ports on the switch.
// While OVSDB is unreachable the latter are as last known.
func (h *Host) Namespaces(ctx context.Context) ([]spec.Namespace, error) {
	named, err := namespace.List()
	if err != nil {
		return nil, err
	}
	all := append(named, h.driver.namespaces(ctx)...)
	slices.Sort(all)
	return slices.Compact(all), nil
}

// Announce tells the device's neighbours of these addresses, in the background.
func (h *Host) Announce(ns spec.Namespace, device string, addresses ...netip.Addr) {
	h.announcer.Announce(ns, device, addresses)
}

// Reannounce is Announce for addresses that have not moved: it sends one round, and no repeats.
func (h *Host) Reannounce(ns spec.Namespace, device string, addresses ...netip.Addr) {
	h.announcer.Reannounce(ns, device, addresses)
}

// announceWired makes up for the announcements that were lost on the dead VLAN, however long the L2 agent took.
func (h *Host) announceWired(port string) {
	if ns, link, known := h.watcher.linkOf(port); known && link.Announce {
		addresses := make([]netip.Addr, len(link.Addresses))
		for i, prefix := range link.Addresses {
			addresses[i] = prefix.Addr()
		}
		h.announcer.PortWired(ns, link.Name, addresses)
	}
}

// Plugged reports whether this host's Open vSwitch has a port, such as a guest's, with this MAC. It answers from
// memory: as last known while OVSDB is unreachable, and false under the other drivers.
func (h *Host) Plugged(mac [6]byte) bool {
	ovs, ok := h.driver.(*ovsDriver)
	return ok && ovs.db.HasMAC(mac)
}

// PlugsChanged is signalled when the answer of Plugged may have changed. It is for one receiver.
func (h *Host) PlugsChanged() <-chan struct{} { return h.plugsChanged }

// PortState tells how far a device is connected to its network.
func (h *Host) PortState(ctx context.Context, ns spec.Namespace, device string) (PortState, error) {
	link, err := findLink(ns, device)
	if link == nil {
		return PortMissing, err
	}
	return h.driver.state(ctx, ns, link)
}
