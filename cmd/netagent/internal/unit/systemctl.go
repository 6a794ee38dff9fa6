package unit

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/netutil/child/environ"
)

func systemctl(ctx context.Context, arguments ...string) (string, error) {
	command := exec.CommandContext(ctx, "systemctl", arguments...)
	command.Env = environ.Minimal()
	var complaint bytes.Buffer
	command.Stderr = &complaint
	output, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("systemctl %s: %w: %s", strings.Join(arguments, " "), err, bytes.TrimSpace(complaint.Bytes()))
	}
	return string(output), nil
}

func stockUnit(role config.Role) string { return role.Program() + ".service" }

// order gives systemctl's verb, with its options, for the stock units of the roles.
func order(ctx context.Context, roles []config.Role, verb ...string) error {
	if len(roles) == 0 {
		return nil
	}
	for _, role := range roles {
		verb = append(verb, stockUnit(role))
	}
	_, err := systemctl(ctx, verb...)
	return err
}

// state is what systemd says of a unit.
type state struct {
	// installed is false for a masked unit too.
	installed, enabled bool
	// active includes a unit that is starting, stopping or waiting for its restart.
	active bool
	// queued is a unit whose job waits for others, as at boot.
	queued bool
	// outdated is a unit whose files have changed since systemd read them.
	outdated bool
}

func stateOf(ctx context.Context, unit string) (state, error) {
	output, err := systemctl(ctx, "show", "--property=LoadState,UnitFileState,ActiveState,Job,NeedDaemonReload", unit)
	if err != nil {
		return state{}, err
	}
	property := map[string]string{}
	for line := range strings.Lines(output) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		property[key] = value
	}
	return state{
		installed: property["LoadState"] == "loaded",
		enabled:   strings.HasPrefix(property["UnitFileState"], "enabled"),
		active:    !slices.Contains([]string{"inactive", "failed"}, property["ActiveState"]),
		queued:    property["Job"] != "",
		outdated:  property["NeedDaemonReload"] == "yes",
	}, nil
}

// stockWhere returns the roles whose stock units pass a test.
func stockWhere(ctx context.Context, roles []config.Role, test func(config.Role, state) bool) (passed []config.Role, err error) {
	for _, role := range roles {
		unit, err := stateOf(ctx, stockUnit(role))
		if err != nil {
			return nil, err
		}
		if test(role, unit) {
			passed = append(passed, role)
		}
	}
	return passed, nil
}
