package l3

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/memory"
	"netagent/internal/nettest"
	"netagent/internal/queue"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// wideRouter has subnets with room for thousands.
func wideRouter(n int) neutron.Router {
	return neutron.Router{
		ID: id(n), EnableSNAT: true,
		GatewayPort: new(port(n+10000, outerNetwork, addr.After(ip("198.18.0.1"), n).String()+"/15")),
		Interfaces:  []neutron.RouterPort{port(n+20000, innerNetwork+n-1, "10.0.0.1/16")},
	}
}

func nthFloating(n int) neutron.FloatingIP {
	return neutron.FloatingIP{
		ID: id(n + 30000), Address: addr.After(ip("198.19.0.1"), n), FixedAddress: addr.After(ip("10.0.1.1"), n), Status: neutron.FloatingIPActive, Host: thisHost,
	}
}

func nthForwarding(n int) neutron.PortForwarding {
	return neutron.PortForwarding{
		ID: neutron.ID(fmt.Sprintf("%08x-0000-4000-8000-000000000000", uint32(n+1)*2654435761)), FloatingIPID: nthFloating(0).ID,
		Protocol: unix.IPPROTO_TCP, InternalAddress: addr.After(ip("10.0.1.1"), n),
		ExternalPorts: neutron.PortRange{First: uint16(2000 + n), Last: uint16(2000 + n)}, InternalPorts: neutron.PortRange{First: 22, Last: 22},
	}
}

// allBut makes the items from 0 to count, less one if it is among them.
func allBut[T any](count, missing int, item func(int) T) (items []T) {
	for n := range count {
		if n != missing {
			items = append(items, item(n))
		}
	}
	return items
}

// cpuMeter sums the CPU of this process and of its children.
type cpuMeter struct{ own, children time.Duration }

func (m *cpuMeter) measure(work func()) {
	ownBefore, childrenBefore := nettest.SpentCPU()
	work()
	own, children := nettest.SpentCPU()
	m.own += own - ownBefore
	m.children += children - childrenBefore
}

func (m *cpuMeter) report(b *testing.B, unit string, count int) {
	b.ReportMetric(float64((m.own+m.children).Microseconds())/float64(count), "cpu-µs/"+unit)
	b.ReportMetric(float64(m.children.Microseconds())/float64(count), "children-µs/"+unit)
}

// awaitQuiet outlasts announcements, and the comparison that follows an apply.
func awaitQuiet() {
	for busy := true; busy; {
		var meter cpuMeter
		meter.measure(func() { time.Sleep(2200 * time.Millisecond) })
		busy = meter.own > 10*time.Millisecond
	}
}

// BenchmarkOneChange takes an item from the middle of a router's, and puts it back, by turns.
func BenchmarkOneChange(b *testing.B) {
	memory.Tune()
	// Each returns the change, which the server then has, and of which the agent knows.
	type change func(agent *Agent, present bool)
	fetch := func(b *testing.B, agent *Agent) {
		if _, err := fetchNow(b.Context(), agent, id(1)); err != nil {
			b.Fatal(err)
		}
	}
	floatingIPs := func(distributed bool) func(*testing.B, *cloud, int) change {
		return func(b *testing.B, server *cloud, size int) change {
			router := wideRouter(1)
			router.Distributed = distributed
			lists := map[bool][]neutron.FloatingIP{true: allBut(size, -1, nthFloating), false: allBut(size, size/2, nthFloating)}
			return func(agent *Agent, present bool) {
				router.FloatingIPs = lists[present]
				server.routers[router.ID] = router
				fetch(b, agent)
			}
		}
	}
	for _, kind := range []struct {
		name    string
		prepare func(b *testing.B, server *cloud, size int) change
	}{
		{"floating-ip", floatingIPs(false)},
		{"dvr-floating-ip", floatingIPs(true)},
		{"port-forwarding", func(b *testing.B, server *cloud, size int) change {
			router := wideRouter(1)
			router.PortForwardingIPs = []neutron.FloatingIP{nthFloating(0)}
			server.routers[router.ID] = router
			lists := map[bool][]neutron.PortForwarding{true: allBut(size, -1, nthForwarding), false: allBut(size, size/2, nthForwarding)}
			return func(agent *Agent, present bool) {
				server.forwardings = lists[present]
				fetch(b, agent)
			}
		}},
		{"dvr-neighbour", func(b *testing.B, server *cloud, size int) change {
			router := wideRouter(1)
			router.Distributed = true
			server.routers[router.ID] = router
			server.ports = allBut(size, -1, func(n int) neutron.Port {
				return port(40000+n, innerNetwork, addr.After(ip("10.0.1.1"), n).String()+"/16").Port
			})
			moving := server.ports[size/2]
			return func(agent *Agent, present bool) {
				if agent.routers.find(router.ID) == nil {
					fetch(b, agent)
				}
				fixed := moving.FixedIPs[0]
				agent.Notify(neutron.NeighbourChanged{RouterID: router.ID, SubnetID: fixed.SubnetID, Address: fixed.Address, MAC: moving.MAC, Removed: !present})
			}
		}},
	} {
		for _, size := range []int{10, 1000} {
			b.Run(fmt.Sprintf("%s/%d", kind.name, size), func(b *testing.B) {
				server := newCloud()
				agent, _ := newAgent(b, optionsFor(b, server))
				newGuest(b, outerNetwork, "198.18.0.1/15")
				change := kind.prepare(b, server, size)
				present := false
				step := func() {
					present = !present
					change(agent, present)
					if pass := agent.routers.apply(b.Context(), id(1), queue.Live); pass.Err != nil || len(pass.Changes) == 0 {
						b.Fatalf("made %v, %v", pass.Changes, pass.Err)
					}
				}
				step()
				awaitQuiet()
				var meter cpuMeter
				meter.measure(func() {
					for b.Loop() {
						step()
					}
					time.Sleep(time.Second) // for any comparison that the changes have prompted
				})
				meter.report(b, "op", b.N)
			})
		}
	}
}

// BenchmarkDistributedSync gives the CPU for each router of a cold start, and of the restart after it.
func BenchmarkDistributedSync(b *testing.B) {
	memory.Tune()
	for _, size := range []int{20, 200} {
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			server := newCloud(allBut(size, -1, func(n int) neutron.Router {
				router := wideRouter(n + 1)
				router.Distributed = true
				router.FloatingIPs = []neutron.FloatingIP{nthFloating(n)}
				return router
			})...)
			options := optionsFor(b, server)
			var cold, warm cpuMeter
			for b.Loop() {
				for _, meter := range []*cpuMeter{&cold, &warm} {
					var stop, stopHost func()
					options.Host, stopHost = startHost(b, options.Logger)
					meter.measure(func() {
						var agent *Agent
						agent, stop = startAlone(b, options)
						agent.Notify(neutron.ResyncNeeded{})
						for !agent.Status().Sync.Ready || !idle(agent)() {
							time.Sleep(time.Second)
						}
					})
					stop()
					stopHost()
				}
				if _, err := Cleanup(b.Context(), options.Options, false); err != nil {
					b.Fatal(err)
				}
			}
			cold.report(b, "cold-router", b.N*size)
			warm.report(b, "warm-router", b.N*size)
		})
	}
}

// BenchmarkNewFlow sends first packets, in and out by turns. The kernel forwards each within the sender's system call.
func BenchmarkNewFlow(b *testing.B) {
	for _, scope := range []neutron.ID{"", id(7)} {
		for _, size := range []int{1, 4000} {
			b.Run(fmt.Sprintf("scopes=%t/%d", scope != "", size), func(b *testing.B) {
				router := wideRouter(1)
				router.Interfaces[0].AddressScopes.IPv4 = scope
				router.FloatingIPs = allBut(size, -1, func(n int) neutron.FloatingIP {
					floating := nthFloating(n)
					floating.FixedScope = scope
					return floating
				})
				last := router.FloatingIPs[size-1]
				options := optionsFor(b, newCloud(router))
				outside, machine := newGuest(b, outerNetwork, "198.18.0.1/15"), newGuest(b, innerNetwork, last.FixedAddress.String()+"/16")
				start(b, options)
				nettest.Eventually(b, "the floating IP answers", pings(outside, last.Address.String()))
				awaitQuiet()
				send := [2]func(n int){newSender(b, outside, last.Address), newSender(b, machine, ip("198.18.0.1"))}
				var meter cpuMeter
				meter.measure(func() {
					for n := 0; b.Loop(); n++ {
						send[n%2](n / 2)
					}
				})
				meter.report(b, "op", b.N)
				tracked := nettest.Place(plan.RouterNamespace(router.ID)).Sh(b, "conntrack -L -p udp --any-nat 2>/dev/null")
				if translated := strings.Count(tracked, "udp"); translated < b.N*99/100 {
					b.Fatalf("%d of %d flows were translated", translated, b.N)
				}
			})
		}
	}
}

// newSender begins a flow for each number.
func newSender(b *testing.B, from nettest.Place, to netip.Addr) func(n int) {
	var socket int
	err := namespace.Do(spec.Namespace(from), func() (err error) {
		socket, err = unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = unix.Close(socket) })
	return func(n int) {
		const firstPort, ports = 10000, 20000
		if n >= ports {
			b.Skip("too few ports: use -benchtime 20000x")
		}
		if err := unix.Sendto(socket, nil, 0, &unix.SockaddrInet4{Addr: to.As4(), Port: firstPort + n}); err != nil {
			b.Fatal(err)
		}
	}
}
