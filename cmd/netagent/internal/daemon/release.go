package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"netagent/cmd/netagent/internal/claim"
	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/container"
	"netagent/cmd/netagent/internal/process"
	"netagent/cmd/netagent/internal/stockagents"
	"netagent/pkg/control"
	"netagent/pkg/dhcp"
	"netagent/pkg/l3"
	"netagent/pkg/l3/ext/fwaas"
	"netagent/pkg/l3/ext/vpnaas"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/state"
)

// Released is what Release did.
type Released struct {
	// Processes counts the guest-services processes that it ended.
	Processes int
	Changes   []ReleasedChange
	// Unrecorded are the roles that have namespaces, which were left alone as nothing shows that netagent served them.
	Unrecorded []config.Role
}

// ReleasedChange is one change to a namespace or its daemons.
type ReleasedChange struct {
	Namespace spec.Namespace
	Change    spec.Change
}

// chainPrefixes are those of the roles that have namespaces.
var chainPrefixes = map[config.Role]string{config.L3: plan.ChainPrefix, config.DHCP: dhcp.ChainPrefix}

// ReleaseOptions hold no configuration, since a release runs in the stock agents' units.
type ReleaseOptions struct {
	Roles []config.Role
	// Iptables is the stock agents' back end, "legacy" or "nft", or empty for the one on the PATH.
	Iptables string
	// StatePath, if set, stands in for the records in /run, which go with a daemon's container.
	StatePath string
}

// Release readies what stopped daemons have left of some roles for the stock agents.
func Release(ctx context.Context, options ReleaseOptions) (released Released, err error) {
	if os.Geteuid() != 0 && process.RequireCapabilities() != nil {
		return released, errors.New("this needs root")
	}
	if options.StatePath != "" {
		// A misspelt one would be made, and its lock would then keep no daemon out.
		if _, err := os.Stat(options.StatePath); err != nil {
			return released, BadInput{fmt.Errorf("--state-path: %w", err)}
		}
		if err := container.PrepareRun(); err != nil {
			return released, err
		}
	}
	released.Processes, err = homeIn(control.RunDirectory, config.Names(options.Roles)).Release()
	if err != nil {
		return released, err
	}
	for _, role := range options.Roles {
		if chainPrefixes[role] != "" {
			err = errors.Join(err, released.handBack(ctx, role, options))
		}
	}
	return released, err
}

func (r *Released) handBack(ctx context.Context, role config.Role, options ReleaseOptions) error {
	namespaces, err := claim.Namespaces(role)
	if err != nil || len(namespaces) == 0 {
		return err
	}
	switch served, known := claim.Served(role); {
	case known && !served:
		return nil
	case !known && options.StatePath == "":
		r.Unrecorded = append(r.Unrecorded, role)
		return nil
	}
	if err := new(claim.Claim).TakeForHandBack(role, options.StatePath); err != nil {
		return err
	}
	haFiles := config.HARunPath
	if options.StatePath != "" {
		settings := &config.Settings{StatePath: options.StatePath}
		settings.L3.HA.RunPath = haFiles
		haFiles = haRunPath(settings)
	}
	store, err := state.Open(control.RunDirectory, "", slog.Default())
	if err != nil {
		return err
	}
	// A stock agent that runs may be in a container, and use another back end than the one on this PATH.
	variant, movesRules := "", len(stockagents.Find(role)) == 0
	if options.Iptables != "" {
		variant, movesRules = "-"+options.Iptables, true
	}
	for _, ns := range namespaces {
		note := func(changes []spec.Change, failure error) {
			for _, change := range changes {
				r.Changes = append(r.Changes, ReleasedChange{ns, change})
			}
			if failure != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", ns, failure))
			}
		}
		if role == config.L3 {
			note(l3.HandBack(ctx, ns, haFiles, store))
			note(vpnaas.HandBack(ctx, ns, config.VPNRunPath, store))
		}
		if movesRules {
			note(firewall.HandBack(ctx, ns, chainPrefixes[role], variant))
		}
		if role == config.L3 {
			note(fwaas.HandBack(ctx, ns))
		}
	}
	return err
}
