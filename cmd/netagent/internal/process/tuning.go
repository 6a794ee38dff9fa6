// Package process sets up what belongs to the daemon as a whole: its log, its capabilities, its memory and its limits.
package process

import (
	"log/slog"

	"golang.org/x/sys/unix"

	"netagent/internal/memory"
)

// wantedDescriptors covers some thousand namespaces with a dozen sockets each, and their guests' connections.
const wantedDescriptors = 1 << 17

// Tune sets the runtime and the limits up. The guest-services process inherits the limits.
func Tune(log *slog.Logger) {
	memory.Tune()
	// The runtime has already raised the soft limit to the hard one.
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && limit.Max < wantedDescriptors {
		if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: wantedDescriptors, Max: wantedDescriptors}); err != nil {
			log.Info("cannot raise the limit on open files", "limit", limit.Max, "error", err)
		}
	}
}
