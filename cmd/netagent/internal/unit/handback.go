package unit

import (
	"context"
	"errors"
	"os"
	"slices"

	"netagent/cmd/netagent/internal/config"
)

// finalExitStatus is the unit's RestartPreventExitStatus.
const finalExitStatus = "2"

// FallBack runs after each end of the daemon. If that was a failure before its first sync, and a stock unit has just
// made way or is still enabled, it starts the stock units of all the daemon's roles, and returns those roles.
func (r Record) FallBack(ctx context.Context) ([]config.Role, error) {
	if os.Getenv("SERVICE_RESULT") == "success" || r.read(syncedEntry) == os.Getenv("INVOCATION_ID") {
		return nil, nil
	}
	replaced, wanted := r.roles(replacedEntry), false
	roles, err := stockWhere(ctx, r.roles(servedEntry), func(role config.Role, unit state) bool {
		wanted = wanted || unit.installed && (unit.enabled || slices.Contains(replaced, role))
		return unit.installed
	})
	if err != nil || !wanted {
		return nil, err
	}
	if os.Getenv("EXIT_STATUS") != finalExitStatus {
		// Another attempt is the only hope of a role that has no stock unit.
		if !r.stockSuffices(roles) {
			return nil, nil
		}
		// This prevents a restart. It also cancels `systemctl start`, which then does not say where to look for the cause.
		_, err = systemctl(ctx, "stop", "--no-block", name)
	}
	// They are ordered after this command, so waiting for them would never end.
	return roles, errors.Join(err, order(ctx, roles, "start", "--no-block"), r.clear())
}

// HandBack is a request for the stock agents.
type HandBack struct {
	Roles []config.Role
	// Configured returns the roles in the unit's files. They count for a daemon that has left no record.
	Configured func() ([]config.Role, error)
	// Wait is for a caller that is no part of a stock unit's start.
	Wait bool
}

// HandBack stops a daemon that has one of the roles. Its other roles would then have no agent, so the stock units of
// all its roles are started. It returns the roles that have one.
func (r Record) HandBack(ctx context.Context, request HandBack) ([]config.Role, error) {
	daemon, err := stateOf(ctx, name)
	if err != nil || !daemon.active {
		return nil, err
	}
	served := r.roles(servedEntry)
	if len(served) == 0 {
		if served, err = request.Configured(); err != nil {
			return nil, err
		}
	}
	if !slices.ContainsFunc(request.Roles, func(role config.Role) bool { return slices.Contains(served, role) }) {
		return nil, nil
	}
	if _, err := systemctl(ctx, "stop", name); err != nil {
		return nil, err
	}
	start := []string{"start", "--no-block"}
	if request.Wait {
		start = []string{"start"}
	}
	roles, err := stockWhere(ctx, served, func(_ config.Role, unit state) bool { return unit.installed })
	return roles, errors.Join(err, order(ctx, roles, start...), r.clear())
}
