//go:build e2e

package bench

import (
	"slices"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"netagent/test/bench/figures"
)

// wiring shows whether the way in which ports are plugged changes how soon the L2 agent wires them.
func (s *stack) wiring(t *testing.T) {
	const mostPorts = 20
	var spare []*ports.Port
	for _, each := range s.tenants {
		spare = append(spare, each.spare...)
	}
	spare = spare[:min(len(spare), mostPorts)]
	// The L2 agent may have heard of the ports when they were made. It forgets each that is unplugged, as in a reboot.
	s.timeWiring(t, spare, len(spare))
	for _, way := range []struct {
		column    figures.Column
		batchSize int
	}{{"All at once", len(spare)}, {"Four, then the next four", 4}} {
		took, results := s.timeWiring(t, spare, way.batchSize), sheet{figures.Wiring, way.column}
		results.record(t, figures.Figure{Title: "Ports"}, float64(len(took)))
		results.recordTime(t, figures.Figure{Title: "Until half are wired", Unit: "s"}, median(took))
		results.recordTime(t, figures.Figure{Title: "Until all are wired", Unit: "s"}, slices.Max(took))
	}
}

// timeWiring plugs a batch when the one before it is wired, and at last unplugs all. It returns a time for each port.
func (s *stack) timeWiring(t testing.TB, some []*ports.Port, batchSize int) (took []time.Duration) {
	s.all().settle(t, longQuiet)
	began := time.Now()
	for batch := range slices.Chunk(some, batchSize) {
		s.plug(t, batch, "type=internal")
		left := len(batch)
		poll(t, "the L2 agent wires a batch", 100*time.Millisecond, func() bool {
			for still := len(unwired(t, s.host)); left > still; left-- {
				took = append(took, time.Since(began))
			}
			return left == 0
		})
	}
	s.all().settle(t, longQuiet)
	for _, port := range some {
		s.host.Sh(t, "ovs-vsctl del-port %s", deviceOf(port))
	}
	return took
}
