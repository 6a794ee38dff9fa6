package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"netagent/pkg/control"
	"netagent/pkg/inspect"
)

type drainResult struct {
	sendResult
	inspect.Drain
}

func drainCommand(f *flags) *cobra.Command {
	return f.printing(f.querying(&cobra.Command{
		Use:   string(control.Drain),
		Short: "Hand this host's active HA routers to their peers",
		Long: "Hands each active HA router to a peer, keeps the host out of elections until 'netagent undrain', and lists\n" +
			"the routers that stay here. Exits with 1 if an HA router is among those.",
	}, func(ctx context.Context, daemon control.Client, out output, _ []string) error {
		failure := daemon.Send(ctx, control.Drain)
		status, err := daemon.Status(ctx)
		drain := drainOf(status)
		if drain == nil {
			return cmp.Or(failure, err, errors.New("the host has been undrained meanwhile"))
		}
		return show(out, drainResult{sendResult{control.Drain}, *drain}, func(p *page, result drainResult) {
			p.row("This host is drained: it takes no HA router until 'netagent undrain'.")
			printStaying(p, result.Drain)
		}, failure)
	}))
}

// drainOf is nil unless the host is drained.
func drainOf(status control.Status) *inspect.Drain {
	for _, role := range status.Roles {
		if role.Drain != nil {
			return role.Drain
		}
	}
	return nil
}

func describeDrain(drain inspect.Drain) string {
	return fmt.Sprintf("takes no HA router until 'netagent undrain'; %d router(s) stay", len(drain.Staying))
}

func printStaying(p *page, drain inspect.Drain) {
	table(p, drain.Staying, []string{"ROUTER THAT STAYS", "WHY"}, func(s inspect.Staying) []string { return []string{string(s.ID), s.Reason} })
}
