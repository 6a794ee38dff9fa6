//go:build e2e

package bench

import (
	"fmt"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

// reloads is how often a change of the file is timed.
const reloads = 5

// TestGrowth measures how netagent's time and memory grow. In standalone mode every change also parses the whole file.
func TestGrowth(t *testing.T) {
	noteVersions(t)
	for _, each := range []struct {
		name    string
		table   figures.Table
		sizes   []int
		measure func(*testing.T, sheet, int)
	}{
		{"tenants", figures.Tenants, []int{50, 500}, growTenants},
		{"live", figures.Tenants, []int{500}, arriveInColdStart},
		{"ports", figures.Ports, []int{1000, 10_000}, growPorts},
		{"floating", figures.Floating, []int{100, 1000}, growFloatingIPs},
	} {
		if !tables.has(each.name) {
			continue
		}
		if sizes != nil {
			each.sizes = sizes
		}
		for _, size := range each.sizes {
			results := sheet{each.table, figures.Column(strconv.Itoa(size))}
			step(t, fmt.Sprint(each.name, "-", size), func(t *testing.T) { each.measure(t, results, size) })
		}
	}
	if tables.has("dns") {
		step(t, "dns", compareDNS)
	}
}

// kernelMemory is in MiB, and of the whole machine, so other work blurs it. It leaves out caches that the kernel can drop.
func kernelMemory(t testing.TB) float64 {
	proc, err := procfs.NewDefaultFS()
	kit.Check(t, err)
	memory, err := proc.Meminfo()
	kit.Check(t, err)
	return float64(*memory.SUnreclaim+*memory.Percpu+*memory.VmallocUsed) / 1024
}

func (s *site) coldStart(t testing.TB, results sheet) {
	// The kernel frees earlier namespaces in the background.
	time.Sleep(sample(3 * time.Second))
	kernel, before, began := kernelMemory(t), s.meter.cpu(t), time.Now()
	s.start(t, "")
	s.awaitAddresses(t)
	results.recordTime(t, figures.ColdAddresses, time.Since(began))
	results.recordTime(t, figures.ColdCPU, s.settle(t, 3)-before)
	// netagent returns memory within this time.
	time.Sleep(sample(10 * time.Second))
	results.recordFootprint(t, s.meter)
	results.record(t, figures.Figure{Title: "The kernel's own memory, besides", Unit: "MiB"}, kernelMemory(t)-kernel)
	s.verify(t)
}

// timeReloads has change edit the topology. The function that it returns waits for the effect.
func (s *site) timeReloads(t testing.TB, results sheet, title, effect string, change func(round int) func()) {
	var times []time.Duration
	before := s.settle(t, 1)
	for round := range reloads {
		await := change(round)
		told := s.reload(t)
		await()
		times = append(times, time.Since(told))
		s.settle(t, 1)
	}
	results.recordTime(t, figures.Figure{Title: title + ", until " + effect, Unit: "ms"}, median(times))
	results.recordTime(t, figures.Figure{Title: title + ", CPU", Unit: "ms"}, (s.meter.cpu(t)-before)/reloads)
}

// warmRestart watches five networks, spread over the order in which they are restored.
func (s *site) warmRestart(t testing.TB, results sheet, tenants int) {
	const watched = 5
	restart := func() {
		s.stop(t)
		s.start(t, "")
	}
	var probes []probe
	for n := range watched {
		probes = append(probes, siteProbe(t, 1+n*(tenants-1)/(watched-1), 0))
	}
	end := watch(t, gapPace, probes...)
	restart()
	kit.Await(t, "the new guest-services process is the only one", func() error {
		_, processes := s.meter.footprint(t)
		_, err := kit.Controller.Try(`"$NETAGENT" status --json | jq -e 'all(.roles[]; .sync.ready and .queue_depth == 0)'`)
		if err != nil {
			return err
		}
		return kit.Expect(processes, 2)
	})
	results.recordOutage(t, figures.DHCPGap, "DHCP requests", end())
	// The second restart has no requests to answer, whose cost would outweigh its own.
	before := s.settle(t, 3)
	restart()
	results.recordTime(t, figures.WarmCPU, s.settle(t, 3)-before)
	s.verify(t)
}

func growTenants(t *testing.T, results sheet, count int) {
	s := newSite(t, count, portsPerTenant, 1)
	s.coldStart(t, results)
	idle := func(period time.Duration) time.Duration { return meters{s.meter}.idle(t, sample(period))[s.meter] }
	// Addresses on a port that hears nothing are announced again for half a minute. The next period has a sweep for drift.
	results.recordTime(t, figures.Figure{Title: "CPU in a second of the next half minute", Unit: "ms"}, idle(30*time.Second))
	results.recordTime(t, figures.IdleCPU, idle(40*time.Second))
	s.warmRestart(t, results, count)
}

func growPorts(t *testing.T, results sheet, count int) {
	s := newSite(t, 1, count, 1)
	s.coldStart(t, results)
	s.timeReloads(t, results, "One more port in the file", "its offer", func(round int) func() {
		s.addPort(1, count+round)
		offer := siteProbe(t, 1, count+round)
		return func() { offer.firstAnswer(t) }
	})
	results.storm(t, packetSocket(t, kit.Controller, deviceOn(t, 1)), numberedClients(1, count), s.meter)
}

func growFloatingIPs(t *testing.T, results sheet, count int) {
	s := newSite(t, 1, count+reloads, count)
	s.coldStart(t, results)
	s.timeReloads(t, results, "One more in the file", "it is set", func(round int) func() {
		address := s.addFloatingIP(1, count+round)
		return func() { s.awaitAddress(t, routerNamespace(1), address, 10*time.Millisecond) }
	})
}

// arriveInColdStart adds a tenant early in a cold start, behind all the others.
func arriveInColdStart(t *testing.T, results sheet, count int) {
	begun := func() int {
		namespaces, _ := filepath.Glob("/run/netns/qrouter-*")
		return len(namespaces)
	}
	s, late := newSite(t, count, portsPerTenant, 1), count+1
	s.start(t, "")
	poll(t, "a tenth of the routers is begun", 10*time.Millisecond, func() bool {
		s.mustRun(t)
		return begun() > count/10
	})
	s.addTenant(late)
	s.addPort(late, 0)
	address := s.addFloatingIP(late, 0)
	told := s.reload(t)
	s.awaitAddress(t, routerNamespace(late), address, 10*time.Millisecond)
	took, waiting := time.Since(told), late-begun()
	results.recordTime(t, figures.Figure{Title: "A new router early in the cold start, until its floating IP is set", Unit: "ms"}, took)
	results.record(t, figures.Figure{Title: "Routers not yet begun by then"}, float64(waiting))
}
