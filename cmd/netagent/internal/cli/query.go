package cli

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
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
	kinds := []string{inspect.KindRouter, inspect.KindNetwork}
	return f.naming(f.printing(f.querying(&cobra.Command{
		Use:   "show [router|network] NAME",
		Short: "Show one router or network in detail",
		Long: "Shows the interfaces, gateway, routes, subnets, ports, floating IPs, HA state and recent changes.\n" +
			"NAME is a name, an ID or its start, or a namespace. A guest stands for its network.",
		Args: cobra.MatchAll(cobra.RangeArgs(1, 2), lastIsName, func(_ *cobra.Command, args []string) error {
			if len(args) == 2 && !slices.Contains(kinds, args[0]) {
				return fmt.Errorf("%q is neither router nor network", args[0])
			}
			return nil
		}),
		ValidArgsFunction: func(_ *cobra.Command, args []string, _ string) (words []string, _ cobra.ShellCompDirective) {
			switch len(args) {
			case 0:
				words = kinds
			case 1:
				words = f.resourceNames(args[0])
			}
			return words, cobra.ShellCompDirectiveNoFileComp
		},
	}, func(ctx context.Context, daemon control.Client, out output, args []string) error {
		last := len(args) - 1
		detail, err := daemon.Show(ctx, f.query(args[last], args[:last]...))
		if errors.Is(err, inspect.ErrNotFound) && last == 0 && slices.Contains(kinds, args[0]) {
			return exit{exitUsage, fmt.Errorf("say which %s to show", args[0])}
		} else if err != nil {
			return err
		}
		return show(out, detail, printDetail, nil)
	})))
}

// plainName is one that a shell takes as it is. Completion offers no other, since the shell would expand it.
var plainName = regexp.MustCompile(`^\w[\w.-]*$`)

// resourceNames feeds the shell's completion, which has no use for an error.
func (f *flags) resourceNames(kind string) (words []string) {
	daemon, err := f.client()
	if err != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	status, _ := daemon.Status(ctx)
	for _, role := range status.Roles {
		for _, resource := range role.Resources {
			if resource.Kind != kind {
				continue
			}
			words = append(words, string(resource.ID))
			if plainName.MatchString(resource.Name) {
				words = append(words, resource.Name)
			}
		}
	}
	return words
}

func diffCommand(f *flags) *cobra.Command {
	return f.naming(f.printing(f.querying(&cobra.Command{
		Use:   "diff [NAME]",
		Short: "List where the kernel differs from what Neutron wants",
		Long: "Lists the changes that would make the host, or one router or network, match what Neutron wants, and\n" +
			"makes none. Exits with 1 if there are any, or if the host does not know what Neutron wants now.",
		Args:              cobra.MatchAll(cobra.MaximumNArgs(1), lastIsName),
		ValidArgsFunction: cobra.NoFileCompletions,
	}, func(ctx context.Context, daemon control.Client, out output, args []string) error {
		if len(args) == 0 && f.project+f.network != "" {
			return exit{exitUsage, errors.New("--project and --network choose among things of one name, so give a name")}
		}
		differences, err := daemon.Diff(ctx, f.query(strings.Join(args, "")))
		if err != nil {
			return err
		}
		return show(out, differences, printDifferences, failIf(len(differences) > 0))
	})))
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
