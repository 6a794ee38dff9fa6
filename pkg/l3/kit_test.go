package l3

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/internal/queue"
	"netagent/internal/tasktest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/guesttest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/l3/ext/fwaas"
	"netagent/pkg/l3/ext/vpnaas"
	"netagent/pkg/l3/ha"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

func TestMain(m *testing.M) { guesttest.Main(m) }

const (
	box      = nettest.Place("")
	thisHost = "here"
)

var (
	ip     = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

// id differs early, since device names keep only the start.
func id(n int) neutron.ID { return neutron.ID(fmt.Sprintf("%07x0-0000-4000-8000-000000000000", n)) }

// port is on the network of the same number, with one subnet for each address. Its gateways are the first hosts.
func port(n, network int, addresses ...string) neutron.RouterPort {
	made := neutron.RouterPort{
		Port:         neutron.Port{ID: id(n), NetworkID: id(network), MAC: neutron.MAC{0xfa, 0x16, 0x3e, 0, byte(n >> 8), byte(n)}, Status: neutron.PortActive},
		AdminStateUp: true, MTU: 1500,
	}
	for _, text := range addresses {
		address := prefix(text)
		subnet := neutron.Subnet{ID: id(network<<8 + address.Addr().BitLen()), CIDR: address.Masked(), GatewayIP: address.Masked().Addr().Next()}
		if address.Addr().Is6() {
			subnet.IPv6RAMode = neutron.SLAAC
		}
		made.Subnets = append(made.Subnets, subnet)
		made.FixedIPs = append(made.FixedIPs, neutron.FixedIP{SubnetID: subnet.ID, Address: address.Addr(), PrefixLen: address.Bits()})
	}
	return made
}

const outerNetwork, innerNetwork = 900, 901

// plainRouter has a gateway, and one interface.
func plainRouter(n int) neutron.Router {
	return neutron.Router{
		ID: id(n), EnableSNAT: true,
		GatewayPort: new(port(n+100, outerNetwork, fmt.Sprintf("203.0.113.%d/24", n+100))),
		Interfaces:  []neutron.RouterPort{port(n+200, innerNetwork+n-1, "10.0.0.1/24", "2001:db8:1::1/64")},
	}
}

func floating(n int, fixed string) neutron.FloatingIP {
	return neutron.FloatingIP{
		ID: id(n + 500), Address: ip(fmt.Sprintf("203.0.113.%d", n)), FixedAddress: ip(fixed), Status: neutron.FloatingIPDown, Host: thisHost,
	}
}

// cloud stands for neutron-server.
type cloud struct {
	neutron.L3Server
	fwaas.Server

	mu          sync.Mutex
	routers     map[neutron.ID]neutron.Router
	invalid     map[neutron.ID]error
	statuses    map[neutron.ID]neutron.FloatingIPStatus
	haStates    map[neutron.ID]neutron.HAState
	ports       []neutron.Port
	forwardings []neutron.PortForwarding
	helpers     []neutron.ConntrackHelper
	proxies     []neutron.NDPProxy
	// unreadable is a QoS policy that cannot be fetched.
	unreadable neutron.ID
	// intercept runs when an answer to Routers is ready, and can hold it up or fail it.
	intercept func(ids []neutron.ID) error
	// holdPorts runs when an answer to SubnetPorts is ready.
	holdPorts func()
}

func newCloud(routers ...neutron.Router) *cloud {
	c := &cloud{
		routers: map[neutron.ID]neutron.Router{}, invalid: map[neutron.ID]error{},
		statuses: map[neutron.ID]neutron.FloatingIPStatus{}, haStates: map[neutron.ID]neutron.HAState{},
	}
	for _, router := range routers {
		c.routers[router.ID] = router
	}
	return c
}

func locked[T any](c *cloud, read func() T) T {
	c.mu.Lock()
	defer c.mu.Unlock()
	return read()
}

func (c *cloud) change(write func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	write()
}

func (c *cloud) RouterIDs(context.Context) ([]neutron.ID, error) {
	return locked(c, func() []neutron.ID { return slices.Collect(maps.Keys(c.routers)) }), nil
}

func (c *cloud) Routers(_ context.Context, ids []neutron.ID) (batch neutron.Batch[neutron.Router], err error) {
	batch.Invalid = map[neutron.ID]error{}
	c.change(func() {
		for _, id := range ids {
			if c.invalid[id] != nil {
				batch.Invalid[id] = c.invalid[id]
			} else if router, ok := c.routers[id]; ok {
				batch.Items = append(batch.Items, router)
			}
		}
	})
	if intercept := locked(c, func() func([]neutron.ID) error { return c.intercept }); intercept != nil {
		err = intercept(ids)
	}
	return batch, err
}

func (c *cloud) SetFloatingIPStatuses(_ context.Context, _ neutron.ID, statuses map[neutron.ID]neutron.FloatingIPStatus) error {
	c.change(func() { maps.Copy(c.statuses, statuses) })
	return nil
}

func (c *cloud) SetHAStates(_ context.Context, states map[neutron.ID]neutron.HAState) error {
	c.change(func() { maps.Copy(c.haStates, states) })
	return nil
}

func (*cloud) ResetHAPorts(context.Context) error { return nil }

func (c *cloud) SubnetPorts(context.Context, neutron.ID) ([]neutron.Port, error) {
	ports := locked(c, func() []neutron.Port { return c.ports })
	if hold := locked(c, func() func() { return c.holdPorts }); hold != nil {
		hold()
	}
	return ports, nil
}

func (*cloud) AgentGatewayPort(context.Context, neutron.ID) (*neutron.RouterPort, error) {
	return new(port(99, outerNetwork, "203.0.113.99/24", "2001:db8:ffff::99/64")), nil
}

func (c *cloud) PortForwardings(context.Context, []neutron.ID) ([]neutron.PortForwarding, error) {
	return locked(c, func() []neutron.PortForwarding { return c.forwardings }), nil
}

func (c *cloud) PortForwardingsByID(ctx context.Context, ids []neutron.ID) ([]neutron.PortForwarding, error) {
	return c.PortForwardings(ctx, ids)
}

func (c *cloud) ConntrackHelpers(context.Context, []neutron.ID) ([]neutron.ConntrackHelper, error) {
	return locked(c, func() []neutron.ConntrackHelper { return c.helpers }), nil
}

func (c *cloud) NDPProxies(context.Context, []neutron.ID) ([]neutron.NDPProxy, error) {
	return locked(c, func() []neutron.NDPProxy { return c.proxies }), nil
}

// QoSPolicy has a rate for any id.
func (c *cloud) QoSPolicy(_ context.Context, id neutron.ID) (neutron.QoSPolicy, error) {
	if id == locked(c, func() neutron.ID { return c.unreadable }) {
		return neutron.QoSPolicy{}, errors.New("bad answer to pull: unknown direction")
	}
	rate := neutron.BandwidthLimit{MaxKbps: 100 * uint64(id[6])}
	return neutron.QoSPolicy{ID: id, Ingress: rate, Egress: rate}, nil
}

// stockOptions are the stock agent's defaults, with no Host, and Guests that do not run.
func stockOptions(t testing.TB, server neutron.L3Server, hostName string) Options {
	t.Helper()
	log := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	store, err := state.Open(t.TempDir(), hostName, log)
	if err != nil {
		t.Fatal(err)
	}
	return Options{
		Server: server, HostName: hostName, Store: store, Logger: log, Mode: Legacy, HandleInternalOnlyRouters: true,
		MetadataPort: 9697, MetadataAccessMark: 0x1, ExternalIngressMark: 0x2, RandomFully: true,
		Guests:       monitor.New(monitor.Options{Logger: log}),
		ExternalPIDs: store.Path("external", "pids"), RAConfs: store.Path("ra"), PDConfs: store.Path("pd"),
		HA: ha.Options{
			ConfsPath: store.Path("ha_confs"), RunPath: "/run/netagent/ha", AdvertInterval: 2 * time.Second, AuthType: "PASS",
			ConntrackdMulticast: ip("225.0.0.50"), ConntrackdGroup: 3780, ConntrackdHashSize: 32768, ConntrackdHashLimit: 131072,
			ConntrackdEventBuffer: 262142, ConntrackdEventBufferLimit: 655355,
			ConntrackdSendBuffer: 24985600, ConntrackdReceiveBuffer: 24985600, ResendInterval: 50 * time.Second,
		},
	}
}

// extensionSettings give a poll its interval, without which it would spin.
var extensionSettings = all.Settings{VPNaaS: vpnaas.Settings{CheckInterval: time.Hour}}

// hostOptions are those of each agent that starts on one host.
type hostOptions struct {
	Options
	guests         monitor.Options
	servesMetadata bool
}

func startHost(t testing.TB, log *slog.Logger) (host *netutil.Host, stop func()) {
	host = netutil.NewHost(netutil.Options{Driver: netutil.OwnBridges, Logger: log})
	return host, tasktest.Background(t, host.Run)
}

// newOptions gives a host whose networks are Linux bridges, and which is cleaned up after the test.
func newOptions(t *testing.T, server *cloud) hostOptions { return optionsFor(t, server) }

// optionsFor is newOptions for a benchmark too.
func optionsFor(t testing.TB, server *cloud) hostOptions {
	t.Helper()
	nettest.NeedRoot(t)
	options := stockOptions(t, server, thisHost)
	options.Mode = DVRSNAT
	options.Extensions = enable(t, all.Extensions(extensionSettings), all.Names(), server)
	options.Host, _ = startHost(t, options.Logger)
	t.Cleanup(func() {
		if _, err := Cleanup(context.Background(), options, false); err != nil {
			t.Error(err)
		}
	})
	return hostOptions{Options: options, guests: monitor.Options{
		Home: guesttest.Home(t), Signs: []string{filepath.Join(t.TempDir(), "sign")}, Logger: options.Logger,
		Settings: guest.Settings{HostName: thisHost, MinAdvertInterval: 30 * time.Second, MaxAdvertInterval: 100 * time.Second, VendorPEN: 8888},
	}}
}

// release ends the process that a stopped agent has left, so that the next has only saved state to go by.
func (o hostOptions) release(t *testing.T) {
	t.Helper()
	if _, err := o.guests.Home.Release(); err != nil {
		t.Fatal(err)
	}
}

func enable(t testing.TB, list ext.List, names []string, server any) ext.Set {
	t.Helper()
	set, err := list.Enable(names, server)
	if err != nil {
		t.Fatal(err)
	}
	return set
}

// newAgent returns an agent that does not run, with a monitor of its own that does.
func newAgent(t testing.TB, options hostOptions) (agent *Agent, stopMonitor func()) {
	options.Guests, stopMonitor = guesttest.Run(t, options.guests)
	if options.servesMetadata {
		options.Metadata = metadata.New(metadata.Options{Guests: options.Guests, Logger: options.Logger})
	}
	return New(options.Options), stopMonitor
}

// startAlone runs an agent that the server does not know yet. As in the daemon, its monitor stops after it.
func startAlone(t testing.TB, options hostOptions) (agent *Agent, stop func()) {
	agent, stopMonitor := newAgent(t, options)
	stopAgent := tasktest.Background(t, agent.Run)
	return agent, func() {
		stopAgent()
		stopMonitor()
	}
}

// start runs an agent, and waits for its first sync.
func start(t testing.TB, options hostOptions) (agent *Agent, stop func()) {
	t.Helper()
	agent, stop = startAlone(t, options)
	agent.Notify(neutron.ResyncNeeded{})
	nettest.Eventually(t, "the first sync ends", func() bool { return agent.Status().Sync.Ready })
	agent.node.Guests.StopUnclaimed()
	return agent, stop
}

// fetchNow fetches a router for an agent that does not run.
func fetchNow(ctx context.Context, agent *Agent, id neutron.ID) (*router, error) {
	f, r := agent.fetcher, agent.routers.enter(id)
	r.dvr.BeginFetch()
	defer r.dvr.EndFetch()
	answers, invalid, err := f.ask(ctx, []neutron.ID{id}, time.Now())
	if err := errors.Join(err, invalid[id]); err != nil {
		return nil, err
	}
	err = f.complete(ctx, r, answers[id], queue.Resync)
	f.keep(r, answers[id])
	return r, errors.Join(err, answers[id].gatewayPortErr)
}

// put changes a router on the server, and tells the agent.
func (c *cloud) put(agent *Agent, router neutron.Router) {
	c.change(func() { c.routers[router.ID] = router })
	agent.Notify(neutron.RoutersChanged{IDs: []neutron.ID{router.ID}})
}

// newGuest is a machine on a network, whose gateway is the subnet's first host.
func newGuest(t testing.TB, network int, address string) nettest.Place {
	t.Helper()
	place, bridge := nettest.NewPlace(t), id(network).Device("brq")
	box.Sh(t, `ip link show %[1]s || ip link add %[1]s up type bridge
		ip link add %[2]s up master %[1]s type veth peer name eth0 netns %[2]s`, bridge, place)
	place.Sh(t, `echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip link set eth0 up
		ip address add %s dev eth0; ip route add default via %s`, address, prefix(address).Masked().Addr().Next())
	t.Cleanup(func() { _, _ = box.Try("ip link delete %s", place) })
	return place
}

func succeeds(place nettest.Place, format string, args ...any) func() bool {
	return func() bool {
		_, err := place.Try(format, args...)
		return err == nil
	}
}

func pings(place nettest.Place, address string) func() bool {
	return succeeds(place, "ping -n -c1 -W0.3 %s", address)
}

func not(condition func() bool) func() bool { return func() bool { return !condition() } }

func exists(ns spec.Namespace) func() bool {
	return func() bool {
		_, err := namespace.FindDevice(ns, "lo")
		return err == nil
	}
}
