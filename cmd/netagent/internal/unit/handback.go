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

// FallBack runs after each end of the daemon. If that was a failure before its first sync, it starts the stock units
// that have just made way and those that are still enabled, and returns their roles.
func (r Record) FallBack(ctx context.Context) ([]config.Role, error) {
	if os.Getenv("SERVICE_RESULT") == "success" || r.read(syncedEntry) == os.Getenv("INVOCATION_ID") {
		return nil, nil
	}
	served, replaced := r.roles(servedEntry), r.roles(replacedEntry)
	roles, err := stockWhere(ctx, config.Roles, func(role config.Role, unit state) bool {
		return unit.installed && (slices.Contains(replaced, role) || unit.enabled && slices.Contains(served, role))
	})
	if err != nil || len(roles) == 0 {
		return nil, err
	}
	// This prevents a restart. It also cancels `systemctl start`, which then does not say where to look for the cause.
	if os.Getenv("EXIT_STATUS") != finalExitStatus {
		_, err = systemctl(ctx, "stop", "--no-block", name)
	}
	// They are ordered after this command, so waiting for them would never end.
	return roles, errors.Join(err, order(ctx, roles, "start", "--no-block"), r.clear())
}

// HandBack stops a daemon that has one of the roles. Its other roles would then have no agent, so the stock units of
// all its roles are started. It returns the roles that have one.
func (r Record) HandBack(ctx context.Context, wanted []config.Role) ([]config.Role, error) {
	served := r.roles(servedEntry)
	if !slices.ContainsFunc(wanted, func(role config.Role) bool { return slices.Contains(served, role) }) {
		return nil, nil
	}
	daemon, err := stateOf(ctx, name)
	if err != nil || !daemon.active {
		return nil, err
	}
	if _, err := systemctl(ctx, "stop", name); err != nil {
		return nil, err
	}
	roles, err := stockWhere(ctx, served, func(_ config.Role, unit state) bool { return unit.installed })
	return roles, errors.Join(err, order(ctx, roles, "start", "--no-block"), r.clear())
}
