// Package process sets up what belongs to the daemon as a whole: its log, its memory and its limits.
package process

import (
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	runtimemetrics "runtime/metrics"

	"golang.org/x/sys/unix"
)

const (
	// wantedDescriptors covers some thousand namespaces with a dozen sockets each, and their guests' connections.
	wantedDescriptors = 1 << 17
	// Each processor has caches of its own, and the work would not fill more than these.
	maxProcessors = 8
	// The heap may grow by gcPercent, or by gcHeadroomBytes if that is more, before it is collected.
	gcPercent       = 50
	gcHeadroomBytes = 12 << 20
	// releaseAfterBytes is how much must have been allocated before memory is returned to the system again.
	releaseAfterBytes = 2 << 20
)

// Tune trades a little CPU for a small resident size, unless Go's own variables say otherwise.
func Tune(log *slog.Logger) {
	if os.Getenv("GOGC") == "" {
		paceCollector()
	}
	if os.Getenv("GOMAXPROCS") == "" && runtime.GOMAXPROCS(0) > maxProcessors {
		runtime.GOMAXPROCS(maxProcessors)
	}
	// The runtime has already raised the soft limit to the hard one.
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && limit.Max < wantedDescriptors {
		if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: wantedDescriptors, Max: wantedDescriptors}); err != nil {
			log.Info("cannot raise the limit on open files", "limit", limit.Max, "error", err)
		}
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
type Releaser struct{ releasedAt uint64 }

// Release does nothing if little has been allocated since the last time.
func (r *Releaser) Release() {
	if allocated() > r.releasedAt+releaseAfterBytes {
		// The first collection only moves what sync.Pools hold to where the second can free it.
		runtime.GC()
		debug.FreeOSMemory()
		r.releasedAt = allocated()
	}
}

func allocated() uint64 { return readBytes("/gc/heap/allocs:bytes") }

func readBytes(metric string) uint64 {
	sample := []runtimemetrics.Sample{{Name: metric}}
	runtimemetrics.Read(sample)
	return sample[0].Value.Uint64()
}
