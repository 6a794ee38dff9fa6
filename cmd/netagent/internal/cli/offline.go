package cli

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"netagent/cmd/netagent/internal/daemon"
	"netagent/cmd/netagent/internal/preflight"
	"netagent/pkg/control"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/server"
)

func checkCommand(f *flags) *cobra.Command {
	return f.printing(&cobra.Command{
		Use:   "check",
		Short: "Check the configuration and the host before a switch",
		Long: "Prints the host name, mode and files in effect, and compares them with the running stock agents'. Lists\n" +
			"each setting that netagent would not honour, and each missing program, kernel feature, socket or broker\n" +
			"login. It uses the systemd unit's environment, and its flags where you give none. It needs no daemon\n" +
			"and is safe beside the stock agents. Exits with 1 if anything fails; warnings do not count.",
		RunE: action(func(command *cobra.Command, _ []string) error {
			results, err := f.adoptUnit(command.Flags())
			if err != nil {
				return exit{exitUsage, err}
			}
			f.adoptTopologyRecords(command.Context())
			loaded, err := f.load()
			if err != nil {
				return err
			}
			results = append(results, preflight.Check(command.Context(), loaded, f.topology)...)
			failed := slices.ContainsFunc(results, func(r preflight.Result) bool { return r.Verdict == preflight.Failed })
			return show(f.output(command), results, printResults, failIf(failed))
		}),
	})
}

// adoptTopologyRecords takes the state_path of a daemon that runs on a topology file, since the addresses that it has
// chosen are recorded there.
func (f *flags) adoptTopologyRecords(ctx context.Context) {
	if f.topology == "" || f.statePath != "" {
		return
	}
	daemons, _ := control.Find(f.namedRoles(), "", control.RunDirectory)
	for _, running := range daemons {
		if status, err := running.Status(ctx); err == nil && status.Topology != nil {
			f.statePath = status.Topology.StatePath
		}
	}
}

type cleanupResult struct {
	DryRun  bool     `json:"dry_run"`
	Removed []string `json:"removed"`
}

func guestServicesCommand() *cobra.Command {
	return &cobra.Command{
		Use: link.Command, Short: "Serve guests without privileges; the daemon starts this", Hidden: true, Args: cobra.NoArgs,
		RunE: action(func(*cobra.Command, []string) error { return server.Run() }),
	}
}

func cleanupCommand(f *flags) *cobra.Command {
	var dryRun bool
	command := f.printing(&cobra.Command{
		Use:   "cleanup",
		Short: "Remove what netagent made on this host",
		Long: "Removes the namespaces, ports, child processes and files of the roles' routers and networks, which\n" +
			"cuts their traffic. Give it the daemon's flags. It refuses while the daemon or a stock agent runs.",
		RunE: action(func(command *cobra.Command, _ []string) error {
			options, err := f.daemonOptions(command)
			if err != nil {
				return err
			}
			removed, err := daemon.Cleanup(command.Context(), options, dryRun)
			if err != nil && len(removed) == 0 {
				return err
			}
			return show(f.output(command), cleanupResult{dryRun, append([]string{}, removed...)}, printCleanup, err)
		}),
	})
	command.Flags().BoolVar(&dryRun, "dry-run", false, "list what would go, and remove nothing")
	return command
}
