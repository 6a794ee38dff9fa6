package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	runtimemetrics "runtime/metrics"
	"strings"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"

	"netagent/pkg/control"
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

	busyInterval = 500 * time.Millisecond
	idleInterval = 10 * time.Second
)

// tuneProcess trades a little CPU for a small resident size, unless Go's own variables say otherwise.
func tuneProcess(log *slog.Logger) {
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

// supervise keeps systemd informed, and returns memory once a burst of work is over. The watchdog is fed only after
// every role has given its status and no worker is stuck, so a role that is deadlocked gets the process restarted.
func (d *daemon) supervise(ctx context.Context) error {
	idle := idleInterval
	watchdog, _ := systemd.SdWatchdogEnabled(false)
	if watchdog > 0 {
		idle = min(idle, watchdog/3)
	}
	var released uint64
	var syncExpected bool
	for {
		status := d.Status()
		message := systemd.SdNotifyReady + "\nSTATUS=" + summarize(status)
		if watchdog > 0 && len(status.Unhealthy()) == 0 {
			message += "\n" + systemd.SdNotifyWatchdog
		}
		_, _ = systemd.SdNotify(false, message)

		wait := idle
		if syncExpected || busy(status) {
			wait = min(wait, busyInterval)
		} else if allocated() > released+releaseAfterBytes {
			// The first collection only moves what sync.Pools hold to where the second can free it.
			runtime.GC()
			debug.FreeOSMemory()
			released = allocated()
		}
		select {
		case <-ctx.Done():
			_, _ = systemd.SdNotify(false, systemd.SdNotifyStopping)
			return nil
		case <-d.syncStarts:
			syncExpected = true
		case <-time.After(wait):
			syncExpected = false
		}
	}
}

func allocated() uint64 { return readBytes("/gc/heap/allocs:bytes") }

func readBytes(metric string) uint64 {
	sample := []runtimemetrics.Sample{{Name: metric}}
	runtimemetrics.Read(sample)
	return sample[0].Value.Uint64()
}

func busy(status control.Status) bool {
	for _, role := range status.Roles {
		if role.Sync.Running && role.Sync.Error == "" {
			return true
		}
	}
	return false
}

// summarize returns the line for `systemctl status`.
func summarize(status control.Status) string {
	parts := status.Problems()
	for _, role := range status.Roles {
		switch {
		case role.Sync.Ready && role.Sync.Running:
			parts = append(parts, fmt.Sprintf("%s: resync at %d of %d", role.Role, role.Sync.Done, role.Sync.Total))
		case len(role.Resources) > 0:
			parts = append(parts, fmt.Sprintf("%s: %d %s(s)", role.Role, len(role.Resources), role.Resources[0].Kind))
		case role.Sync.Ready:
			parts = append(parts, role.Role+": ready")
		}
	}
	// A line break would start another of systemd's assignments.
	return strings.ReplaceAll(strings.Join(parts, "; "), "\n", " ")
}
