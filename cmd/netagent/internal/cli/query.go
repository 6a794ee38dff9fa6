package cli

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"netagent/pkg/control"
	"netagent/pkg/inspect"
)

type query func(ctx context.Context, daemon control.Client, out output, args []string) error

// querying makes a command query the daemon.
func (f *flags) querying(command *cobra.Command, run query) *cobra.Command {
	command.Flags().DurationVar(&f.timeout, "timeout", 2*time.Minute, "how long to wait for the daemon")
	command.RunE = action(func(command *cobra.Command, args []string) error {
		ctx, cancel := context.WithTimeout(command.Context(), f.timeout)
		defer cancel()
		return f.ask(ctx, command, run, args)
	})
	return command
}

func statusCommand(f *flags) *cobra.Command {
	return f.printing(f.querying(&cobra.Command{
		Use:   "status",
		Short: "Show the roles, the broker, the sync and each router and network",
		Long: "Shows the roles, the broker, the progress of the sync, and each router and network with its state\n" +
			"and last error. Exits with 1 if the broker is down, the first sync is not over, or anything fails.",
	}, func(ctx context.Context, daemon control.Client, out output, _ []string) error {
		status, err := daemon.Status(ctx)
		if err != nil {
			return err
		}
		result := statusResult{status, append([]string{}, status.Problems()...)}
		return show(out, result, printStatus, failIf(len(result.Problems) > 0))
	}))
}

type statusResult struct {
	control.Status
	Problems []string `json:"problems"`
}

func showCommand(f *flags) *cobra.Command {
	kinds := []string{"router", "network"}
	return f.printing(f.querying(&cobra.Command{
		Use:   "show router|network ID",
		Short: "Show one router or network in detail",
		Long:  "Shows the interfaces, addresses, floating IPs, HA state and recent changes. The start of an ID will do.",
		Args: cobra.MatchAll(cobra.ExactArgs(2), func(_ *cobra.Command, args []string) error {
			if !slices.Contains(kinds, args[0]) {
				return fmt.Errorf("%q is neither router nor network", args[0])
			}
			return nil
		}),
		ValidArgsFunction: func(_ *cobra.Command, args []string, _ string) (words []string, _ cobra.ShellCompDirective) {
			switch len(args) {
			case 0:
				words = kinds
			case 1:
				words = f.resourceIDs(args[0])
			}
			return words, cobra.ShellCompDirectiveNoFileComp
		},
	}, func(ctx context.Context, daemon control.Client, out output, args []string) error {
		detail, err := daemon.Show(ctx, args[0], args[1])
		if err != nil {
			return err
		}
		return show(out, detail, printDetail, nil)
	}))
}

// resourceIDs feeds the shell's completion, which has no use for an error.
func (f *flags) resourceIDs(kind string) (ids []string) {
	daemon, err := f.client()
	if err != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	status, _ := daemon.Status(ctx)
	for _, role := range status.Roles {
		for _, resource := range role.Resources {
			if resource.Kind == kind {
				ids = append(ids, string(resource.ID))
			}
		}
	}
	return ids
}

func diffCommand(f *flags) *cobra.Command {
	return f.printing(f.querying(&cobra.Command{
		Use:   "diff",
		Short: "List where the kernel differs from what Neutron wants",
		Long: "Lists the changes that would make the host match what Neutron wants, and makes none. Exits with 1\n" +
			"if there are any, or if the host does not know what Neutron wants now.",
	}, func(ctx context.Context, daemon control.Client, out output, _ []string) error {
		differences, err := daemon.Diff(ctx)
		if err != nil {
			return err
		}
		return show(out, differences, printDifferences, failIf(len(differences) > 0))
	}))
}

func explainCommand(f *flags) *cobra.Command {
	return f.printing(f.querying(&cobra.Command{
		Use:   "explain IP|MAC|PORT",
		Short: "Say why a guest does or does not get its lease or floating IP",
		Long: "Says why a guest does or does not get its lease or its floating IP. Name it by a fixed or floating\n" +
			"address, its MAC, or the start of its port's ID. Exits with 1 if it finds a cause of trouble, and\n" +
			"with 4 if this host does not know the guest.",
		Args: cobra.MatchAll(cobra.ExactArgs(1), func(_ *cobra.Command, args []string) error {
			_, err := control.ParseSubject(args[0])
			return err
		}),
		ValidArgsFunction: cobra.NoFileCompletions,
	}, func(ctx context.Context, daemon control.Client, out output, args []string) error {
		explanation, err := daemon.Explain(ctx, args[0])
		if err != nil {
			return err
		}
		verdict := failIf(slices.ContainsFunc(explanation.Findings, func(f inspect.Finding) bool { return !f.OK }))
		if !explanation.Known {
			verdict = exit{code: exitNotFound}
		}
		return show(out, explanation, printExplanation, verdict)
	}))
}

type sendResult struct {
	Done control.Command `json:"done"`
}

func sendCommand(f *flags, name control.Command, short, done string) *cobra.Command {
	return f.printing(f.querying(&cobra.Command{Use: string(name), Short: short},
		func(ctx context.Context, daemon control.Client, out output, _ []string) error {
			if err := daemon.Send(ctx, name); err != nil {
				return err
			}
			return show(out, sendResult{name}, func(p *page, _ sendResult) { p.row(done) }, nil)
		}))
}

func profileCommand(f *flags) *cobra.Command {
	var seconds int
	command := f.querying(&cobra.Command{
		Use:       "pprof cpu|heap|allocs|goroutine|threadcreate|trace",
		Short:     "Write a profile of the daemon to standard output",
		Example:   "  netagent pprof heap >heap.pprof && go tool pprof -top heap.pprof",
		ValidArgs: []string{"cpu", "heap", "allocs", "goroutine", "threadcreate", "trace"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
	}, func(ctx context.Context, daemon control.Client, out output, args []string) error {
		switch args[0] {
		case "cpu":
			return daemon.Profile(ctx, fmt.Sprintf("profile?seconds=%d", seconds), out)
		case "trace":
			return daemon.Profile(ctx, fmt.Sprintf("trace?seconds=%d", seconds), out)
		}
		return daemon.Profile(ctx, args[0]+"?gc=1", out)
	})
	command.Flags().IntVar(&seconds, "seconds", 10, "how long to record cpu or trace")
	return command
}
