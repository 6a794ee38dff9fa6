package daemon

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"netagent/internal/memory"
	"netagent/pkg/control"
	"netagent/pkg/inspect"
)

const (
	busyInterval = 500 * time.Millisecond
	idleInterval = 10 * time.Second
)

// supervise keeps systemd informed, and returns memory once a burst of work is over. The watchdog is fed only after
// every role has given its status and no worker is stuck, so a role that is deadlocked gets the process restarted.
func (d *daemon) supervise(ctx context.Context) error {
	idle := idleInterval
	watchdog, _ := systemd.SdWatchdogEnabled(false)
	if watchdog > 0 {
		idle = min(idle, watchdog/3)
	}
	var releaser memory.Releaser
	var syncExpected bool
	for {
		status := d.status()
		message := systemd.SdNotifyReady + "\nSTATUS=" + summarize(status)
		if watchdog > 0 && len(status.Unhealthy()) == 0 {
			message += "\n" + systemd.SdNotifyWatchdog
		}
		_, _ = systemd.SdNotify(false, message)

		interval := idle
		if syncExpected || busy(status) {
			interval = min(interval, busyInterval)
		} else {
			releaser.Release()
			d.guests.ReleaseMemory()
		}
		if synced(status) {
			d.guests.StopUnclaimed()
			if d.Synced != nil {
				d.Synced()
			}
		}
		select {
		case <-ctx.Done():
			_, _ = systemd.SdNotify(false, systemd.SdNotifyStopping)
			return nil
		case <-d.syncStarts:
			syncExpected = true
		case <-time.After(interval):
			syncExpected = false
		}
	}
}

func synced(status control.Status) bool {
	return len(status.Roles) > 0 && !slices.ContainsFunc(status.Roles, func(role inspect.RoleStatus) bool { return !role.Sync.Ready })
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
