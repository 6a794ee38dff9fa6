package cli

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"netagent/cmd/netagent/internal/daemon"
	"netagent/pkg/inspect"
)

type planResult struct {
	Host      string             `json:"host"`
	Resources []inspect.Forecast `json:"resources"`
}

func planCommand(f *flags) *cobra.Command {
	var timeout time.Duration
	command := f.printing(&cobra.Command{
		Use:   "plan",
		Short: "List what a takeover would change, and change nothing",
		Long: "Asks neutron-server for this host's routers and networks, and lists what netagent's start would change.\n" +
			"It needs no daemon and is safe beside the stock agents: it writes nothing on the host or the server, and\n" +
			"takes no message of theirs. It uses the systemd unit's environment, and its flags where you give none.\n" +
			"Exits with 1 if a router or network would be removed, or cannot be compared.",
		RunE: action(func(command *cobra.Command, _ []string) error {
			if _, err := f.adoptUnit(command.Flags()); err != nil {
				return exit{exitUsage, err}
			}
			options, err := f.daemonOptions(command)
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeoutCause(command.Context(), timeout, fmt.Errorf("no plan within --timeout, %s", timeout))
			defer cancel()
			forecasts, err := daemon.Plan(ctx, options)
			if err != nil {
				return err
			}
			result := planResult{options.Config.Shared().Host, append([]inspect.Forecast{}, forecasts...)}
			needsALook := slices.ContainsFunc(forecasts, func(f inspect.Forecast) bool { return f.Fate == inspect.Remove || f.Fate == inspect.Unknown })
			return show(f.output(command), result, printPlan, failIf(needsALook))
		}),
	})
	command.Flags().DurationVar(&timeout, "timeout", 15*time.Minute, "how long the plan may take")
	return command
}

// chainRemoval is that of an emptied chain or of its hook. Each rule that the chain had is a change of its own.
var chainRemoval = regexp.MustCompile(`^remove firewall \S+ -t \w+ (-N \S+|-A ([A-Z]+|neutron-filter-top) -j neutron-\S+)$`)

// foldChains gives one line to the dozens of unused chains that a stock agent keeps in each namespace.
func foldChains(changes []inspect.ForecastChange) (folded []inspect.ForecastChange) {
	counts := map[string]int{}
	for _, change := range changes {
		if chainRemoval.MatchString(change.Change) {
			counts[change.Namespace]++
		} else {
			folded = append(folded, change)
		}
	}
	for _, namespace := range slices.Sorted(maps.Keys(counts)) {
		text := fmt.Sprintf("remove firewall: %d empty chains and jumps to them", counts[namespace])
		folded = append(folded, inspect.ForecastChange{Namespace: namespace, Change: text})
	}
	return folded
}

// printPlan ends with the short table, which then stays on the screen.
func printPlan(p *page, result planResult) {
	var changes []inspect.ForecastChange
	fates := map[inspect.Fate]int{}
	for _, resource := range result.Resources {
		changes = append(changes, foldChains(resource.Changes)...)
		fates[resource.Fate]++
	}
	table(p, changes, []string{"NAMESPACE", "CHANGE"}, func(c inspect.ForecastChange) []string { return []string{c.Namespace, c.Change} })
	table(p, result.Resources, []string{"KIND", "ID", "FATE", "CHANGES", "REASON"}, func(f inspect.Forecast) []string {
		return []string{f.Kind, string(f.ID), string(f.Fate), strconv.Itoa(len(f.Changes)), f.Reason}
	})
	if p.used {
		p.row()
	}
	p.row(fmt.Sprintf("A takeover of %s would adopt %d, build %d and remove %d; %d cannot be compared.",
		result.Host, fates[inspect.Adopt], fates[inspect.Build], fates[inspect.Remove], fates[inspect.Unknown]))
}
