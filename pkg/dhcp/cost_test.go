package dhcp

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// cost is what this process and the guest-services process have used.
type cost struct {
	cpu     time.Duration
	written int
}

func (r *rig) cost() (c cost) {
	pids := []int{os.Getpid()}
	if pid := r.guests.Status().PID; pid != 0 {
		pids = append(pids, pid)
	}
	for _, pid := range pids {
		var used unix.Timespec
		const runTime = 2 // as clock_getcpuclockid(3) has it
		check(r.t, unix.ClockGettime(int32(^pid<<3|runTime), &used))
		c.cpu += time.Duration(used.Nano())
	}
	text, err := os.ReadFile("/proc/self/io")
	check(r.t, err)
	_, err = fmt.Sscanf(string(text), "rchar: %d\nwchar: %d", new(int), &c.written)
	check(r.t, err)
	return c
}

func (r *rig) reportCost(b *testing.B, before cost, changes int) {
	after := r.cost()
	b.ReportMetric(float64((after.cpu-before.cpu).Microseconds())/float64(changes), "cpu-µs/change")
	b.ReportMetric(float64(after.written-before.written)/float64(changes), "written-B/change")
}

// crowd adds ports that are up already.
func (r *rig) crowd(network neutron.Network, count int) {
	for i := range count {
		p := newPort(network, fmt.Sprintf("10.0.%d.%d", 1+i/250, i%250))
		p.Status = neutron.PortActive
		r.server.put(network, p)
	}
}

func bySize(b *testing.B, run func(b *testing.B, size int)) {
	for _, size := range []int{10, 10_000} {
		b.Run(fmt.Sprint(size), func(b *testing.B) { run(b, size) })
	}
}

// BenchmarkPortChange creates, updates and deletes a port. Each change is served, reported and saved before the next.
// At 10,000 ports, saved state is compacted after some 8,000 rounds. dnsmasq's own time is not counted.
func BenchmarkPortChange(b *testing.B) {
	for _, backend := range []Driver{Native, Dnsmasq} {
		b.Run(string(backend), func(b *testing.B) {
			bySize(b, func(b *testing.B, size int) { benchmarkPortChange(b, newRig(b, backend), size) })
		})
	}
}

func benchmarkPortChange(b *testing.B, r *rig, size int) {
	network := newNetwork("10.0.0.0/16")
	r.crowd(network, size)
	r.restartMonitor()
	options := r.options()
	options.Names = reconcile.NewNames()
	r.Agent = New(options)
	// The saver does not run, since it would merge the changes.
	r.run(options.Host.Run, options.Metadata.Run, func(ctx context.Context) error {
		reconcile.Tasks{"loop": r.loop.Run, "reports": r.ready.run}.Run(ctx)
		r.backend.Close()
		return nil
	})
	r.resync()
	r.settle()
	reported := make(chan struct{}, 1)
	r.server.edit(func() {
		r.server.after = func(context.Context, string, []neutron.ID) error { reported <- struct{}{}; return nil }
	})
	put := func(p neutron.Port) {
		r.Notify(neutron.PortChanged{Port: p})
		<-reported
		r.saver.Flush()
	}
	r.saver.Flush()
	runtime.GC()
	before := r.cost()
	for b.Loop() {
		p := newPort(network, "10.0.0.50")
		put(p)
		p.RevisionNumber++
		p.FixedIPs = newPort(network, "10.0.0.51").FixedIPs
		put(p)
		r.removePort(p)
		if r.settings.Driver == Dnsmasq {
			nettest.Eventually(b, "dnsmasq has reloaded", func() bool { return r.loop.Status().QueueDepth == 0 })
		}
		r.saver.Flush()
	}
	r.reportCost(b, before, 3*b.N)
}

// BenchmarkDistributedPortChange is BenchmarkPortChange for a machine on another compute host.
func BenchmarkDistributedPortChange(b *testing.B) {
	bySize(b, func(b *testing.B, size int) {
		r := newDistributedRig(b)
		r.network.Subnets[0].CIDR = netip.MustParsePrefix("10.0.0.0/16")
		r.crowd(r.network, size)
		r.restartMonitor()
		d := NewDistributed(r.options())
		r.service = d
		r.run(func(ctx context.Context) error { d.loop.Run(ctx); return nil })
		d.SetInterfaces(r.router, r.interfaces)
		r.settle()
		take := func(notice neutron.PortTouched) {
			d.Notify(notice)
			for d.loop.Status().QueueDepth > 0 {
				time.Sleep(50 * time.Microsecond)
			}
			d.saver.Flush()
		}
		d.saver.Flush()
		runtime.GC()
		before := r.cost()
		for b.Loop() {
			created := newPort(r.network, "10.0.0.50")
			updated := created
			updated.FixedIPs = newPort(r.network, "10.0.0.51").FixedIPs
			take(neutron.PortTouched{ID: created.ID, NetworkID: r.network.ID, Port: &created})
			take(neutron.PortTouched{ID: created.ID, NetworkID: r.network.ID, Port: &updated})
			take(neutron.PortTouched{ID: created.ID})
		}
		r.reportCost(b, before, 3*b.N)
	})
}
