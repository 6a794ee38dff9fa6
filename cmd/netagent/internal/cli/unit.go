package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/daemon"
	"netagent/cmd/netagent/internal/preflight"
	"netagent/cmd/netagent/internal/unit"
)

// runDaemon lets a daemon that its unit has started take the place of the stock agents' units.
func runDaemon(ctx context.Context, options daemon.Options) error {
	if os.Getenv(unit.TakeoverVariable) != "yes" {
		return daemon.Run(ctx, options)
	}
	takeover, err := unit.HostRecord.BeginTakeover(ctx, options.Config.Roles)
	if err != nil {
		return err
	}
	if takeover.Running {
		if err := failures(preflight.Check(ctx, options.Config, options.Topology)); err != nil {
			return exit{exitUsage, fmt.Errorf("the stock agents keep running, because 'netagent check' fails:\n%w\n"+
				"To start netagent all the same, stop them first", err)}
		}
	}
	options.Listening = takeover.StopStock
	options.Synced = sync.OnceFunc(func() {
		if err := takeover.Synced(); err != nil {
			slog.Warn("a crash may bring the stock agents back", "error", err)
		}
	})
	err = daemon.Run(ctx, options)
	if err != nil && takeover.OnTrial() {
		// With this code systemd makes no second attempt.
		return exit{exitUsage, err}
	}
	return err
}

func failures(results []preflight.Result) (err error) {
	for _, result := range results {
		if result.Verdict == preflight.Failed {
			err = errors.Join(err, fmt.Errorf("%s %s: %s", result.Kind, result.Subject, result.Detail))
		}
	}
	return err
}

func unitCommand(f *flags) *cobra.Command {
	report := func(command *cobra.Command, why string, started []config.Role) {
		var programs []string
		for _, role := range started {
			programs = append(programs, role.Program())
		}
		if len(programs) > 0 {
			command.Printf("%s, and leaves the host to %s.\n", why, strings.Join(programs, ", "))
		}
	}
	parent := &cobra.Command{Use: "unit", Short: "Trade places with the stock agents; systemd runs these", Hidden: true}
	request := unit.HandBack{Configured: unitRoles}
	fallBack := &cobra.Command{
		Use: "fall-back", Short: "Start the stock agents if the daemon has failed before its first sync", Args: cobra.NoArgs,
		RunE: action(func(command *cobra.Command, _ []string) error {
			started, err := unit.HostRecord.FallBack(command.Context())
			report(command, "netagent has failed to start", started)
			return err
		}),
	}
	handBack := &cobra.Command{
		Use: "hand-back", Short: "Stop the daemon if it has one of the roles, and start the stock agents", Args: cobra.NoArgs,
		RunE: action(func(command *cobra.Command, _ []string) (err error) {
			request.Roles, err = config.ParseRoles(f.roles)
			if err != nil {
				return exit{exitUsage, err}
			}
			started, err := unit.HostRecord.HandBack(command.Context(), request)
			report(command, "netagent has stopped", started)
			return err
		}),
	}
	handBack.Flags().BoolVar(&request.Wait, "wait", false, "return when the stock agents have started")
	parent.AddCommand(fallBack, handBack)
	return parent
}

func unitRoles() ([]config.Role, error) {
	f, command := new(flags), new(cobra.Command)
	f.declare(command)
	if _, err := f.adoptUnit(command.PersistentFlags()); err != nil {
		return nil, err
	}
	return config.ParseRoles(f.roles)
}
