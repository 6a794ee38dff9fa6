//go:build e2e

package bench

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

// stack is all that one of Neutron's back ends needs to serve the tenants on a host.
type stack struct {
	sheet
	host kit.Host
	// services run on the host, beside the switch. The first answers DHCP.
	services       []service
	vswitch        *meter
	central, cloud meters
	tenants        []tenant
}

type service struct {
	*meter
	start, stop func(testing.TB)
}

// tenant has a running guest with a floating IP, and ports that are bound but not plugged.
type tenant struct {
	network  *kit.Network
	guest    *kit.Guest
	floating netip.Addr
	spare    []*ports.Port
}

func labService(t testing.TB, name string, quietBelow float64, daemon string) service {
	m := newMeter(t, name, quietBelow, daemon)
	return service{
		meter: m,
		start: func(t testing.TB) { m.lab(t, "service", daemon, "start") },
		stop:  func(t testing.TB) { kit.Run(t, "service", daemon, "stop") },
	}
}

func newStack(t testing.TB, column figures.Column, central meters, services ...service) *stack {
	return &stack{
		sheet: sheet{figures.Stacks, column}, host: kit.Hosts()[0], services: services, central: central,
		vswitch: newMeter(t, "Open vSwitch", 0, "host1-vswitchd", "host1-ovsdb"),
		cloud:   meters{newServerMeter(t), newMeter(t, "MariaDB", 0, "mariadb")},
	}
}

// TestOVS measures ML2/OVS with netagent and `native` DHCP.
func TestOVS(t *testing.T) {
	noteVersions(t, "Neutron", "Open vSwitch", "RabbitMQ")
	host, agents := kit.Hosts()[0], newMeter(t, "netagent", quietAgents)
	netagent := service{agents, func(t testing.TB) { startAgents(t, agents, host, kit.Netagent, kit.Native) }, host.Stop}
	broker := newMeter(t, "RabbitMQ", 0, "rabbitmq")
	// Erlang's port mapper has left the broker's family.
	portMapper, err := strconv.Atoi(kit.Controller.Sh(t, "pgrep -x epmd"))
	kit.Check(t, err)
	broker.adopt(t, portMapper)
	s := newStack(t, figures.OVS, meters{broker}, netagent, labService(t, "the L2 agent", quietPython, "host1-l2"))
	since := time.Now()
	netagent.start(t)
	host.AwaitAgents(t, kit.Netagent, since)
	s.measure(t)
	row(t, "wiring", s.wiring)
}

// TestOVN measures ML2/OVN with its metadata agent.
func TestOVN(t *testing.T) {
	noteVersions(t, "Neutron", "Open vSwitch")
	noteVersion(t, "OVN", strings.Fields(kit.Controller.Sh(t, "ovn-controller --version"))[1])
	central := meters{newMeter(t, "OVN's databases", quietAgents, "ovn-nb", "ovn-sb"), newMeter(t, "ovn-northd", quietAgents, "ovn-northd")}
	newStack(t, figures.OVN, central,
		labService(t, "ovn-controller", quietAgents, "host1-ovn-controller"),
		labService(t, "OVN's metadata agent", quietPython, "host1-ovn-metadata"),
	).measure(t)
}

func (s *stack) onHost() (some meters) {
	for _, each := range s.services {
		some = append(some, each.meter)
	}
	return append(some, s.vswitch)
}

func (s *stack) all() meters { return slices.Concat(s.onHost(), s.central, s.cloud) }

func (s *stack) measure(t *testing.T) {
	s.populate(t)
	row(t, "cold", s.cold)
	row(t, "rest", s.rest)
	row(t, "warm", s.warm)
	row(t, "change", s.change)
	row(t, "dhcp", s.dhcp)
}

func (s *stack) populate(t testing.TB) {
	for _, network := range newTenantNetworks(t) {
		made := tenant{network: network, guest: kit.NewGuest(lasting{t}, network, s.host)}
		made.floating = kit.NewFloatingIP(lasting{t}, made.guest.Port.ID).Address
		for range portsPerTenant - 1 {
			port, err := ports.Create(t.Context(), kit.API, kit.PortOptions(network.ID, s.host)).Extract()
			kit.Check(t, err)
			made.spare = append(made.spare, port)
		}
		s.tenants = append(s.tenants, made)
	}
	for _, each := range s.tenants {
		each.guest.Boot(t)
	}
	s.awaitTraffic(t, time.Now())
}

// awaitTraffic returns how long it took until each tenant's guest got an offer, and its floating IP answered.
func (s *stack) awaitTraffic(t testing.TB, since time.Time) (took []time.Duration) {
	// A faster pace would load the switch, as each ARP request reaches every router.
	const pace = 250 * time.Millisecond
	defer hastenARP(t, pace)()
	var probes []probe
	for _, each := range s.tenants {
		probes = append(probes, guestsOfferProbe(t, each.guest), pingProbe(t, each.floating))
	}
	within := 2*time.Minute + time.Duration(len(s.tenants))*10*time.Second
	for pair := range slices.Chunk(firstAnswers(t, pace, within, probes...), 2) {
		took = append(took, max(pair[0].Sub(since), pair[1].Sub(since)))
	}
	return took
}

func deviceOf(port *ports.Port) string { return "tap" + port.ID[:11] }

// plug adds the ports' devices to the switch in one transaction, as Nova would add each.
func (s *stack) plug(t testing.TB, some []*ports.Port, settings string) {
	var commands strings.Builder
	for _, port := range some {
		fmt.Fprintf(&commands, " -- add-port br-int %[1]s tag=4095 -- set interface %[1]s %s external_ids:iface-id=%s external_ids:attached-mac=%s",
			deviceOf(port), settings, port.ID, port.MACAddress)
	}
	s.host.Sh(t, "ovs-vsctl --no-wait %s", &commands)
}

// recordParts records a figure for each meter, and for their sums.
func (s *stack) recordParts(t testing.TB, figure figures.Figure, of func(*meter) float64) {
	values := map[*meter]float64{}
	for _, m := range s.all() {
		values[m] = of(m)
		s.record(t, figure.Of(m.name), values[m])
	}
	recordSum := func(name string, some meters) {
		var sum float64
		for _, m := range some {
			sum += values[m]
		}
		s.record(t, figure.Of(name), sum)
	}
	recordSum(figures.OnHost, s.onHost())
	recordSum(figures.Central, s.central)
	recordSum(figures.ServerWithDB, s.cloud)
	recordSum(figures.InAll, s.all())
}

// cold is a reboot of the host, while the controller stays up. The guests are there from the first moment.
func (s *stack) cold(t *testing.T) {
	s.all().settle(t, longQuiet)
	for _, each := range s.services {
		each.stop(t)
		each.kill(t)
	}
	unplugAll(t, s.host)
	kit.Run(t, "service", "host1-vswitchd", "stop")
	var guests []*ports.Port
	for _, each := range s.tenants {
		guests = append(guests, each.guest.Port)
	}
	s.plug(t, guests, "")
	before := s.all().settle(t, 2)
	began := time.Now()
	s.vswitch.lab(t, "service", "host1-vswitchd", "start")
	for _, each := range s.services {
		each.start(t)
	}
	took := s.awaitTraffic(t, began)
	s.recordTime(t, figures.ColdMedian, median(took))
	s.recordTime(t, figures.ColdLast, slices.Max(took))
	spent := s.all().settle(t, longQuiet).since(before)
	s.recordParts(t, figures.ColdCPU, func(m *meter) float64 { return spent[m].Seconds() })
}

func (s *stack) rest(t *testing.T) {
	// Both sides announce new addresses for a while.
	time.Sleep(sample(30 * time.Second))
	spent := s.all().idle(t, sample(time.Minute))
	s.recordParts(t, figures.IdleCPU, func(m *meter) float64 { return 1000 * spent[m].Seconds() })
	s.recordParts(t, figures.Memory, func(m *meter) float64 {
		mebibytes, _ := m.footprint(t)
		return mebibytes
	})
}

// warm restarts the program that answers DHCP. SIGTERM leaves OVN's flows and bindings in place.
func (s *stack) warm(t *testing.T) {
	watched := s.tenants[0]
	// OVN's manual advises this for a restart, to keep the old flows until the new ones are ready. A cold start would wait.
	s.host.Sh(t, "ovs-vsctl set open . external_ids:ovn-ofctrl-wait-before-clear=5000")
	s.all().settle(t, longQuiet)
	endDHCP, endPing := watch(t, gapPace, guestsOfferProbe(t, watched.guest)), watch(t, gapPace, pingProbe(t, watched.floating))
	s.services[0].stop(t)
	s.services[0].start(t)
	// Under the requests it need never go quiet, so the others tell when the restart is over.
	s.all()[1:].settle(t, 2*longQuiet)
	dhcp, ping := endDHCP(), endPing()
	s.recordOutage(t, figures.DHCPGap, "DHCP requests", dhcp)
	s.recordOutage(t, figures.PingGap, "pings", ping)
}

// change times from the request on, as OVN's driver does much of its work before the API answers.
func (s *stack) change(t *testing.T) {
	var offers, answers []time.Duration
	for range sample(rounds) {
		passed := t.Run("round", func(t *testing.T) {
			s.all().settle(t, 2)
			began := time.Now()
			guest := kit.NewGuest(t, s.tenants[0].network, s.host)
			guest.Sh(t, "ip link set eth0 up")
			offers = append(offers, guestsOfferProbe(t, guest).firstAnswer(t).Sub(began))
			guest.Boot(t)
			s.all().settle(t, 2)
			api, rest := timeFloatingIP(t, guest)
			answers = append(answers, api+rest)
		})
		if !passed {
			t.FailNow()
		}
	}
	s.recordTime(t, figures.NewGuest, median(offers))
	s.recordTime(t, figures.NewFloatingIP, median(answers))
}

// dhcp has one guest ask through the switch, as OVN answers a port only for its own MAC.
func (s *stack) dhcp(t *testing.T) {
	const transactions = 1000
	guest := s.tenants[0].guest
	s.all().settle(t, 2)
	s.storm(t, packetSocket(t, guest.Place, "eth0"), slices.Repeat([]client{clientOf(t, guest.Port)}, transactions),
		s.services[0].meter, s.vswitch)
}
