//go:build e2e

package bench

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/floatingips"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/networks"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/subnets"

	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

const (
	// The stock L3 agent sleeps up to 5 s before it syncs, so a shorter quiet proves nothing.
	longQuiet = 6
	// rounds is how often a change is timed.
	rounds = 9
)

// cloud is a one-host lab with the tenants, and a big network that has DHCP only while a step needs it.
type cloud struct {
	host           kit.Host
	agents, server *meter
	all            meters
	small, big     *kit.Network
	bigClients     []client
}

// agentSet is one of the sets of agents that serve the cloud in turn.
type agentSet struct {
	*cloud
	sheet
	side    string
	kind    kit.Agents
	setting string
}

// TestAgents puts the stock agents and netagent through the same steps.
func TestAgents(t *testing.T) {
	noteVersions(t, "Neutron", "dnsmasq", "Open vSwitch", "RabbitMQ")
	c := &cloud{host: kit.Hosts()[0], agents: newMeter(t, figures.TheAgents, quietAgents), server: newServerMeter(t)}
	c.all = meters{
		c.agents, c.server, newMeter(t, "the L2 agent", quietPython, "host1-l2"),
		newMeter(t, "Open vSwitch", 0, "host1-vswitchd", "host1-ovsdb"), newMeter(t, "broker and database", 0, "rabbitmq", "mariadb"),
	}
	sets := slices.DeleteFunc([]agentSet{
		{c, sheet{figures.Agents, figures.Stock}, "stock", kit.Stock, ""},
		{c, sheet{figures.Agents, figures.Native}, "native", kit.Netagent, kit.Native},
		{c, sheet{figures.Agents, figures.WithDnsmasq}, "dnsmasq", kit.Netagent, kit.Dnsmasq},
	}, func(set agentSet) bool { return !sides.has(set.side) })
	for _, set := range sets {
		if rows.has("rest") {
			step(t, set.side+" without tenants", set.empty)
		}
	}
	c.wipe(t)
	c.populate(t)
	sets[0].firstStart(t)
	for _, set := range sets {
		t.Run(set.side, set.measure)
	}
}

func (c *cloud) populate(t testing.TB) {
	for _, network := range newTenantNetworks(t) {
		insertPorts(t, network, portsPerTenant)
		kit.NewFloatingIP(lasting{t}, listPorts(t, ports.ListOpts{NetworkID: network.ID, Name: "bench"})[0].ID)
		c.small = network
	}
	c.big = kit.NewNetwork(lasting{t})
	c.big.AddSubnet(t, subnets.CreateOpts{CIDR: "10.0.0.0/16", EnableDHCP: new(false)})
	c.bigClients = insertPorts(t, c.big, *portCount)
}

// firstStart has the tenants scheduled, and their ports made and bound, for which no set may be charged.
func (s agentSet) firstStart(t testing.TB) {
	for range 3 {
		s.start(t)
		s.all.settle(t, longQuiet)
		if len(listPorts(t, ports.ListOpts{DeviceOwner: "network:dhcp"})) >= *tenantCount && s.addressesAppear(t, s.wantedAddresses(t)) {
			s.awaitWiring(t)
			return
		}
		s.wipe(t)
	}
	t.Fatal("three starts left some tenant unserved")
}

func (s agentSet) measure(t *testing.T) {
	// Every other step needs running agents.
	if !step(t, "cold", s.cold) {
		return
	}
	row(t, "rest", s.rest)
	row(t, "warm", s.warm)
	if !rows.has("change", "dhcp") {
		return
	}
	defer s.shelveBig(t)
	if step(t, "big", s.serveBig) {
		row(t, "change", s.change)
		row(t, "dhcp", s.dhcp)
	}
}

func startAgents(t testing.TB, in *meter, host kit.Host, kind kit.Agents, setting string) {
	t.Helper()
	host.WriteSettings(t, "extra.ini", setting)
	in.lab(t, "agents", host.Name, string(kind))
}

func (s agentSet) start(t testing.TB) { startAgents(t, s.agents, s.host, s.kind, s.setting) }

func (c *cloud) wipe(t testing.TB) {
	c.host.Stop(t)
	c.agents.kill(t)
	unplugAll(t, c.host)
}

// awaitWiring is needed since the L2 agent mostly waits for the server, and so can look quiet with minutes of work left.
func (c *cloud) awaitWiring(t testing.TB) {
	poll(t, "the L2 agent wires all ports", time.Second, func() bool { return len(unwired(t, c.host)) == 0 })
}

func (s agentSet) empty(t *testing.T) {
	s.wipe(t)
	since := time.Now()
	s.start(t)
	s.host.AwaitAgents(t, s.kind, since)
	s.all.settle(t, longQuiet)
	mebibytes, processes := s.agents.footprint(t)
	s.record(t, figures.Memory.Of("no tenants"), mebibytes)
	s.record(t, figures.Processes.Of("no tenants"), processes)
}

// wantedAddresses returns the IPv4 addresses of each namespace.
func (c *cloud) wantedAddresses(t testing.TB) map[string][]netip.Addr {
	wanted := map[string][]netip.Addr{}
	want := func(namespace, text string) {
		if address := netip.MustParseAddr(text); address.Is4() {
			wanted[namespace] = append(wanted[namespace], address)
		}
	}
	for _, owner := range []string{"network:dhcp", "network:router_interface", "network:router_gateway"} {
		for _, port := range listPorts(t, ports.ListOpts{DeviceOwner: owner}) {
			namespace := "qrouter-" + port.DeviceID
			if owner == "network:dhcp" {
				namespace = "qdhcp-" + port.NetworkID
			}
			for _, fixed := range port.FixedIPs {
				want(namespace, fixed.IPAddress)
			}
		}
	}
	for _, floating := range kit.All(t, floatingips.List(kit.API, nil), floatingips.ExtractFloatingIPs) {
		want("qrouter-"+floating.RouterID, floating.FloatingIP)
	}
	return wanted
}

// addressesAppear is false if the agents hang, as the stock ones sometimes do: a minute without work here or in the server.
func (c *cloud) addressesAppear(t testing.TB, wanted map[string][]netip.Addr) bool {
	const leastWork = 4 * time.Second
	working := meters{c.agents, c.server}
	checked, before, hung := time.Now(), working.read(t), false
	for namespace, addresses := range wanted {
		poll(t, namespace+" has its addresses", 50*time.Millisecond, func() bool {
			if time.Since(checked) > time.Minute {
				after := working.read(t)
				hung = after.since(before).sum(working) < leastWork
				checked, before = time.Now(), after
			}
			return hung || holds(c.host.Namespace(namespace), addresses...)
		})
		if hung {
			t.Logf("hung: %s lacks some of %s", namespace, addresses)
			return false
		}
	}
	return true
}

func (s agentSet) cold(t *testing.T) {
	for hung := range 3 {
		s.wipe(t)
		wanted, before := s.wantedAddresses(t), s.all.settle(t, longQuiet)
		began := time.Now()
		s.start(t)
		if !s.addressesAppear(t, wanted) {
			continue
		}
		s.recordTime(t, figures.ColdAddresses, time.Since(began))
		s.awaitWiring(t)
		s.recordTime(t, figures.ColdWired, time.Since(began))
		s.recordEach(t, figures.ColdCPU, s.all, s.all.settle(t, longQuiet).since(before))
		s.record(t, figures.Figure{Title: "Cold start, tries that hung"}, float64(hung))
		return
	}
	t.Fatal("three starts hung")
}

func (s agentSet) rest(t *testing.T) {
	s.recordTime(t, figures.IdleCPU, s.all.idle(t, sample(20*time.Second))[s.agents])
	s.recordFootprint(t, s.agents)
}

// warm restarts twice. A gap takes many requests to see, whose cost would outweigh the restart's own.
func (s agentSet) warm(t *testing.T) {
	guest := kit.NewGuest(t, s.small, s.host).Boot(t)
	floating := kit.NewFloatingIP(t, guest.Port.ID)
	pingProbe(t, floating.Address).firstAnswer(t)
	restart := func(pace time.Duration) (spent reading, dhcp, ping outage) {
		before := s.all.settle(t, longQuiet)
		endDHCP, endPing := watch(t, pace, guestsOfferProbe(t, guest)), watch(t, pace, pingProbe(t, floating.Address))
		s.host.Stop(t)
		since := time.Now()
		s.start(t)
		spent = s.all.settle(t, longQuiet).since(before)
		dhcp, ping = endDHCP(), endPing()
		// Quiet, but not dead.
		s.host.AwaitAgents(t, s.kind, since)
		return spent, dhcp, ping
	}
	spent, _, _ := restart(50 * time.Millisecond)
	s.recordEach(t, figures.WarmCPU, meters{s.agents, s.server}, spent)
	// Answering so many requests is work too.
	s.agents.quietBelow = quietPython
	defer func() { s.agents.quietBelow = quietAgents }()
	_, dhcp, ping := restart(gapPace)
	s.recordOutage(t, figures.DHCPGap, "DHCP requests", dhcp)
	s.recordOutage(t, figures.PingGap, "pings", ping)
}

func (c *cloud) setBigDHCP(t testing.TB, on bool) {
	kit.Check(t, subnets.Update(t.Context(), kit.API, c.big.Subnets[0].ID, subnets.UpdateOpts{EnableDHCP: &on}).Err)
}

func (c *cloud) bigDHCPPorts(t testing.TB) []ports.Port {
	return listPorts(t, ports.ListOpts{NetworkID: c.big.ID, DeviceOwner: "network:dhcp"})
}

func (s agentSet) serveBig(t *testing.T) {
	// Turning DHCP on schedules nothing.
	agent := s.host.AgentID(t, "DHCP agent")
	hosted, err := agents.ListDHCPNetworks(t.Context(), kit.API, agent).Extract()
	kit.Check(t, err)
	if !slices.ContainsFunc(hosted, func(network networks.Network) bool { return network.ID == s.big.ID }) {
		kit.Check(t, agents.ScheduleDHCPNetwork(t.Context(), kit.API, agent, agents.ScheduleDHCPNetworkOpts{NetworkID: s.big.ID}).Err)
	}
	before := s.all.settle(t, 2)
	s.setBigDHCP(t, true)
	spent := s.all.settle(t, longQuiet).since(before)
	s.recordEach(t, figures.Figure{Title: "DHCP on for the big network, CPU", Unit: "s"}, meters{s.agents, s.server}, spent)
}

func (c *cloud) shelveBig(t testing.TB) {
	c.setBigDHCP(t, false)
	c.all.settle(t, longQuiet)
	for _, port := range c.bigDHCPPorts(t) {
		kit.Check(t, ports.Delete(t.Context(), kit.API, port.ID).Err)
	}
}

// timeChanges records the median of a change that undoes itself, and the agents' CPU for one.
func (s agentSet) timeChanges(t testing.TB, figure figures.Figure, change func() time.Duration) {
	var times []time.Duration
	before := s.all.settle(t, 3)
	for range sample(rounds) {
		times = append(times, change())
		s.all.settle(t, 1)
	}
	s.recordTime(t, figure, median(times))
	name, _, _ := strings.Cut(figure.Title, ",")
	spent := s.all.settle(t, 3).since(before)[s.agents]
	s.recordTime(t, figures.Figure{Title: name + ", CPU to add and remove", Unit: "ms"}, spent/time.Duration(len(times)))
}

func (s agentSet) change(t *testing.T) {
	// The new port is not plugged: a running guest asks in its name.
	newPort := func(guest *kit.Guest) func() time.Duration {
		return func() time.Duration {
			port, err := ports.Create(t.Context(), kit.API, ports.CreateOpts{NetworkID: guest.Port.NetworkID, ProjectID: kit.Project}).Extract()
			kit.Check(t, err)
			took := clientOf(t, port).offerProbe(t, guest.Place, "eth0").latency(t)
			kit.Check(t, ports.Delete(t.Context(), kit.API, port.ID).Err)
			return took
		}
	}
	small, crowded := kit.NewGuest(t, s.small, s.host).Boot(t), kit.NewGuest(t, s.big, s.host).Boot(t)
	s.timeChanges(t, figures.NewFloatingIP, func() time.Duration {
		_, took := timeFloatingIP(t, small)
		return took
	})
	s.timeChanges(t, figures.Figure{Title: "New port on a small network, until its offer", Unit: "ms"}, newPort(small))
	s.timeChanges(t, figures.NewBigPort, newPort(crowded))
}

// dhcp splices a veth onto the server's own device, so that no packet crosses the switch.
func (s agentSet) dhcp(t *testing.T) {
	server := s.host.Namespace("qdhcp-" + s.big.ID)
	var device string
	kit.Await(t, "the big network's DHCP port is plugged", func() (err error) {
		device, err = server.Try("ls /sys/class/net | grep ^tap")
		return err
	})
	s.host.Sh(t, "ip netns add bench")
	defer s.host.Sh(t, "ip netns delete bench")
	server.Sh(t, `ip link add bench up type veth peer name eth0 netns bench; ip -n bench link set eth0 up
		tc qdisc add dev bench clsact; tc qdisc add dev %[1]s clsact
		tc filter add dev bench ingress u32 match u32 0 0 action mirred ingress redirect dev %[1]s
		tc filter add dev %[1]s egress u32 match u32 0 0 action mirred egress redirect dev bench`, device)
	defer server.Sh(t, "tc qdisc delete dev %s clsact; ip link delete bench", device)
	place := s.host.Namespace("bench")
	s.bigClients[0].offerProbe(t, place, "eth0").firstAnswer(t)
	s.storm(t, packetSocket(t, place, "eth0"), s.bigClients, s.agents)
}
