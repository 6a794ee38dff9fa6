// Package memory trades a little CPU for a small resident size.
package memory

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
)

const (
	// Each processor has caches of its own, and the work would not fill more than these.
	maxProcessors = 8
	// The heap may grow by gcPercent, or by gcHeadroomBytes if that is more, before it is collected. What a burst leaves
	// alive is spread over all that room, and keeps about half of it resident.
	gcPercent       = 50
	gcHeadroomBytes = 4 << 20
	// releaseAfterBytes is how much must have been allocated before memory is returned to the system again.
	releaseAfterBytes = 2 << 20
)

// Tune sets the runtime up, unless Go's own variables say otherwise.
func Tune() {
	if os.Getenv("GOGC") == "" {
		paceCollector()
	}
	if os.Getenv("GOMAXPROCS") == "" {
		// Setting it also ends the runtime's own look at the cgroup, every second.
		runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), maxProcessors))
	}
}

// paceCollector sets the next collection's goal, and runs again after each. At a fixed percentage, a small heap would
// be collected hundreds of times during a start.
func paceCollector() {
	const smallestHeap = 4 << 20 // the runtime's own floor, which it scales by the percentage
	live := max(readBytes("/gc/heap/live:bytes"), smallestHeap)
	debug.SetGCPercent(int(max(gcPercent, 100*gcHeadroomBytes/live)))
	// An object with a pointer shares its block with no other, and so goes in the next collection.
	runtime.AddCleanup(new(*byte), func(struct{}) { paceCollector() }, struct{}{})
}

// Releaser returns free memory to the system.
type Releaser struct {
	mu         sync.Mutex
	releasedAt uint64
}

// Release does nothing if little has been allocated since the last time.
func (r *Releaser) Release() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if allocated() > r.releasedAt+releaseAfterBytes {
		// The first collection only moves what sync.Pools hold to where the second can free it.
		runtime.GC()
		debug.FreeOSMemory()
		r.releasedAt = allocated()
	}
}

func allocated() uint64 { return readBytes("/gc/heap/allocs:bytes") }

func readBytes(metric string) uint64 {
	sample := []metrics.Sample{{Name: metric}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}
