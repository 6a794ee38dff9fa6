package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"netagent/cmd/netagent/internal/claim"
	"netagent/cmd/netagent/internal/config"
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
}

// ReleasedChange is one change to a namespace or its daemons.
type ReleasedChange struct {
	Namespace spec.Namespace
	Change    spec.Change
}

// chainPrefixes are those of the roles that have namespaces.
var chainPrefixes = map[config.Role]string{config.L3: plan.ChainPrefix, config.DHCP: dhcp.ChainPrefix}

// Release readies what stopped daemons have left of some roles for the stock agents. It reads no configuration, since
// it runs in their units. iptables is the back end that they use, "legacy" or "nft", or empty for the one on the PATH.
func Release(ctx context.Context, roles []config.Role, iptables string) (released Released, err error) {
	if os.Geteuid() != 0 && process.RequireCapabilities() != nil {
		return released, errors.New("this needs root")
	}
	released.Processes, err = homeIn(control.RunDirectory, namesOf(roles)).Release()
	if err != nil {
		return released, err
	}
	for _, role := range roles {
		if chainPrefixes[role] != "" {
			err = errors.Join(err, released.handBack(ctx, role, iptables))
		}
	}
	return released, err
}

func (r *Released) handBack(ctx context.Context, role config.Role, iptables string) error {
	if served, err := new(claim.Claim).TakeForHandBack(role); !served {
		return err
	}
	namespaces, err := claim.Namespaces(role)
	if err != nil {
		return err
	}
	store, err := state.Open(control.RunDirectory, "", slog.Default())
	if err != nil {
		return err
	}
	// A stock agent that runs may be in a container, and use another back end than the one on this PATH.
	variant, movesRules := "", len(stockagents.Find(role)) == 0
	if iptables != "" {
		variant, movesRules = "-"+iptables, true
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
			note(l3.HandBack(ctx, ns, config.HARunPath, store))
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
