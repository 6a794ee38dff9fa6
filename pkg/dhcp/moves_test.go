package dhcp

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

var often, never = pollInterval{least: 20 * time.Millisecond}, pollInterval{least: time.Hour}

// handOver changes the DHCP port of a network as the server would, and sends no notice.
func (f *fakeServer) handOver(network neutron.ID, deviceID, host string) {
	own := f.dhcpPorts(network)[0]
	own.DeviceID, own.BindingHost = deviceID, host
	own.RevisionNumber++
	f.edit(func() { f.ports[own.ID] = own })
}

func (f *fakeServer) schedule(network neutron.ID, here bool) {
	f.edit(func() { f.elsewhere[network] = !here })
}

func TestMovesAreFoundByTheReservedPort(t *testing.T) {
	r := newRig(t, Native)
	r.intervals = &pollIntervals{reserved: often, ownPorts: never, listing: never, prompted: never}
	network, _, g := r.served()
	own := r.server.dhcpPorts(network.ID)[0]

	r.server.schedule(network.ID, false)
	r.server.handOver(network.ID, neutron.ReservedDHCPPort, testHost)
	nettest.Eventually(t, "the network goes", func() bool { return !exists(network.ID) })
	r.settle()
	equal(t, "the syncs, each of which could schedule it here again", r.server.count("sync"), 1)
	equal(t, "the port's device id", r.server.dhcpPorts(network.ID)[0].DeviceID, neutron.ReservedDHCPPort)

	r.server.schedule(network.ID, true)
	g.boot("10.0.0.50")
	ports := r.server.dhcpPorts(network.ID)
	equal(t, "the reuse of the port", len(ports) == 1 && ports[0].ID == own.ID, true)
}

func TestNoPortIsMadeForANetworkThatLeftInSilence(t *testing.T) {
	r := newRig(t, Native)
	network, _, _ := r.served()
	r.server.schedule(network.ID, false)
	r.server.handOver(network.ID, neutron.ReservedDHCPPort, testHost)
	r.change(network)
	equal(t, "the namespace's presence", exists(network.ID), false)
	equal(t, "the creates", r.server.count("create"), 1)
}

func TestPortThatAnotherHostTookInSilenceIsUnplugged(t *testing.T) {
	r := newRig(t, Native)
	r.intervals = &pollIntervals{reserved: never, ownPorts: often, listing: never, prompted: never}
	network, _, _ := r.served()
	r.server.schedule(network.ID, false)
	r.server.handOver(network.ID, deviceID("net2", network.ID), "net2")
	nettest.Eventually(t, "the network goes", func() bool { return !exists(network.ID) })
	r.settle()
	equal(t, "the other host's ports", len(r.server.dhcpPorts(network.ID)), 1)
}

func TestPortBoundToAnotherHostIsUnpluggedUntilItIsOursAgain(t *testing.T) {
	for name, holder := range map[string]string{"our device id": testHost, "another's device id": "net2"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, Native)
			network, _, g := r.served()
			taken := r.server.dhcpPorts(network.ID)[0]
			r.server.handOver(network.ID, deviceID(holder, network.ID), "net1.other.example")
			r.server.edit(func() {
				r.server.before = func(_ context.Context, call string, _ []neutron.ID) error {
					if call == "create" || call == "update" {
						return neutron.ErrRefused
					}
					return nil
				}
			})
			r.resync()
			equal(t, "the port's presence", r.plugged(&taken), false)
			equal(t, "the state", r.state(network.ID), inspect.Failing)
			r.server.edit(func() { r.server.before = nil })
			g.boot("10.0.0.50")
			equal(t, "the port's presence", r.plugged(&taken), holder == testHost)
		})
	}
}

func TestNetworkThatCameWithoutATraceIsFound(t *testing.T) {
	r := newRig(t, Native)
	r.intervals = &pollIntervals{reserved: never, ownPorts: never, listing: often, prompted: never}
	r.start()
	finished := r.Status().Sync.Finished
	nettest.Eventually(t, "the server is asked", func() bool { return r.server.count("sync") > 3 })
	equal(t, "the last full sync while nothing differs", r.Status().Sync.Finished, finished)
	network := newNetwork("10.0.0.0/24")
	r.server.put(network)
	nettest.Eventually(t, "the network is served", func() bool { return r.state(network.ID) == inspect.OK })
}

func TestPortOfAnUnknownNetworkPromptsALookAtABoundedRate(t *testing.T) {
	r := newRig(t, Native)
	r.intervals = &pollIntervals{reserved: never, ownPorts: never, listing: never, prompted: never}
	r.start()
	network := newNetwork("10.0.0.0/24")
	p := newPort(network, "10.0.0.50")
	r.server.put(network, p)
	r.Notify(neutron.PortChanged{Port: p})
	nettest.Eventually(t, "the port is reported", func() bool { return r.server.timesReported(p.ID) == 1 })
	syncs := r.server.count("sync")
	for range 100 {
		r.Notify(neutron.PortChanged{Port: newPort(newNetwork())})
	}
	newGuest(t, p).boot("10.0.0.50")
	equal(t, "the calls within the pause", r.server.count("sync"), syncs)
}

func TestClaimsOfOtherHostsPortsAreBounded(t *testing.T) {
	server := newFakeServer()
	for range 2*maxRefusedClaims + 1 {
		network := newNetwork("10.0.0.0/24")
		p := newPort(network, "10.0.0.2")
		p.DeviceOwner, p.DeviceID = neutron.OwnerDHCP, neutron.ReservedDHCPPort
		server.put(network, p)
		server.schedule(network.ID, false)
	}
	a := idleAgent(server)
	check(t, a.moves.claimReserved(t.Context()))
	equal(t, "the claims of a round", server.count("update"), maxRefusedClaims)
	for id := range a.moves.reservations {
		a.moves.reservations[id] = reservation{since: time.Now().Add(-time.Hour)}
	}
	for range 10 {
		check(t, a.moves.claimReserved(t.Context()))
	}
	equal(t, "the further claims of old ports", server.count("update")-maxRefusedClaims, 2*maxRefusedClaims+1)
	check(t, a.moves.listUnprompted(t.Context()))
	equal(t, "the listings soon after a port was reserved", server.count("sync"), 0)
}

func reservedPort(network neutron.Network, address string) neutron.Port {
	p := newPort(network, address)
	p.DeviceOwner, p.DeviceID = neutron.OwnerDHCP, neutron.ReservedDHCPPort
	return p
}

// The server lets a host update the port although it lists no network that is down, and none to a disabled agent.
func TestReservedPortsOfANetworkThatIsNotListedStayInReserve(t *testing.T) {
	server := newFakeServer()
	network := newNetwork("10.0.0.0/24")
	network.AdminStateUp = false
	server.put(network, reservedPort(network, "10.0.0.2"), reservedPort(network, "10.0.0.3"))
	a := idleAgent(server)
	for range 10 {
		check(t, a.moves.claimReserved(t.Context()))
	}
	for _, p := range server.dhcpPorts(network.ID) {
		equal(t, "the device id", p.DeviceID, neutron.ReservedDHCPPort)
	}
	equal(t, "the calls", server.count("update"), 2)
}

func TestListingWaitsForAMoveThatHasJustBegun(t *testing.T) {
	server := newFakeServer()
	network := newNetwork("10.0.0.0/24")
	a := idleAgent(server)
	check(t, a.moves.listUnprompted(t.Context()))
	equal(t, "the listings at rest", server.count("sync"), 1)
	server.put(network, reservedPort(network, "10.0.0.2"))
	check(t, a.moves.listUnprompted(t.Context()))
	equal(t, "the listings once a port is reserved", server.count("sync"), 1)
}

func TestPollsBackOffFromASlowServerAndComeBack(t *testing.T) {
	for name, answer := range map[string]error{"late answers": nil, "timeouts": neutron.ErrTimeout} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				a := idleAgent(nil)
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				const slowPolls = 6
				var pauses []time.Duration
				ended := time.Now()
				a.moves.poll(ctx, defaultPollIntervals.reserved, func(context.Context) (err error) {
					pauses = append(pauses, time.Since(ended))
					if len(pauses) <= slowPolls {
						time.Sleep(time.Minute)
						err = answer
					} else if len(pauses) == slowPolls+2 {
						cancel()
					}
					ended = time.Now()
					return err
				})
				equal(t, "a short pause after one slow call", pauses[1] < 2*time.Minute, true)
				equal(t, "a long pause after many", pauses[slowPolls] >= 20*time.Minute, true)
				equal(t, "a short pause after a quick call", pauses[slowPolls+1] < 10*time.Second, true)
			})
		})
	}
}
