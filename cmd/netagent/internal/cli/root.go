// Package cli is netagent's command line: the flags, the subcommands and what they print.
package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/daemon"
	"netagent/cmd/netagent/internal/process"
	"netagent/pkg/control"
	"netagent/pkg/inspect"
)

// The exit codes. Scripts depend on them.
const (
	exitOK = iota
	exitFailure
	exitUsage
	exitNoDaemon
	exitNotFound
)

const exitCodes = `Exit codes:
  0  all is well
  1  the command found trouble, or failed
  2  the command line, the configuration or the topology file is wrong, or a name fits two things
  3  no daemon is running
  4  the router, network or guest is not on this host`

// exit ends the program with a code. Without a cause it prints nothing: the command's output has said it all.
type exit struct {
	code  int
	cause error
}

func (e exit) Error() string { return fmt.Sprintf("exit code %d: %v", e.code, e.cause) }

func failIf(failed bool) error {
	if failed {
		return exit{code: exitFailure}
	}
	return nil
}

// Run runs the program and returns its exit code.
func Run(version string, args []string, stdout, stderr io.Writer) int {
	// A core file would hold the passwords. A limit on its size does not bind a handler in kernel.core_pattern.
	_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
	// An init passes no capabilities on to the scripts that it runs.
	if len(args) == 0 || args[0] != initName {
		if err := process.RaiseCapabilities(); err != nil {
			fmt.Fprintln(stderr, "netagent:", err)
			return exitFailure
		}
	}
	root := newRoot(version)
	// Cobra adds these after it has looked for the command, and so would take the next flag for their value.
	root.InitDefaultHelpFlag()
	root.InitDefaultVersionFlag()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	command, err := root.ExecuteC()
	if err == nil {
		return exitOK
	}
	// Errors of actions are all of this type, so any other is cobra's complaint about the command line.
	end := exit{exitUsage, fmt.Errorf("%w\nSee '%s --help'", err, command.CommandPath())}
	errors.As(err, &end)
	if end.cause != nil {
		fmt.Fprintln(stderr, "netagent:", end.cause)
	}
	return end.code
}

// action gives each error of run its exit code.
func action(run func(*cobra.Command, []string) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		switch err := run(command, args); {
		case err == nil, errors.As(err, new(exit)):
			return err
		case errors.As(err, new(daemon.BadInput)), errors.Is(err, inspect.ErrAmbiguous), errors.Is(err, inspect.ErrBadQuestion):
			return exit{exitUsage, err}
		case errors.Is(err, control.ErrNoDaemon):
			return exit{exitNoDaemon, err}
		case errors.Is(err, inspect.ErrNotFound):
			return exit{exitNotFound, err}
		default:
			return exit{exitFailure, err}
		}
	}
}

func newRoot(version string) *cobra.Command {
	f := new(flags)
	root := &cobra.Command{
		Use:   "netagent",
		Short: "OpenStack Neutron's L3, DHCP and metadata agents in one program",
		Long: `netagent replaces neutron-l3-agent, neutron-dhcp-agent and neutron-metadata-agent
on a host, and reads their configuration files. Without a command it runs as the
daemon; the commands ask that daemon what it is doing, and why.

It reads /etc/neutron/neutron.conf, each role's usual file, and the directories that
the stock agents read there, unless flags name others; 'netagent check' lists them.
Files apply in command-line order. SIGTERM ends it; forwarding, DHCP and DNS go on.
Run under a stock agent's name, it has that role alone, and logs as that agent does.

` + exitCodes,
		Example: `  netagent check                        is this host ready for the switch?
  netagent --role=l3,dhcp,metadata      run in the place of all three agents
  netagent --topology cloud.yaml        run without Neutron; SIGHUP reloads
  netagent status                       what is served, and what is wrong
  netagent explain 10.0.0.5             why does this guest not get out?`,
		Version:       version,
		SilenceErrors: true,
		SilenceUsage:  true,
		RunE: action(func(command *cobra.Command, _ []string) error {
			if os.Getpid() == 1 {
				return runBelowInit()
			}
			options, err := f.daemonOptions(command)
			if err != nil {
				return err
			}
			ctx, stop := signal.NotifyContext(command.Context(), unix.SIGTERM, os.Interrupt)
			defer stop()
			return runDaemon(ctx, options)
		}),
	}
	f.declare(root)
	root.AddCommand(initCommand(), unitCommand(f))
	root.AddCommand(
		statusCommand(f), showCommand(f), diffCommand(f), explainCommand(f),
		topCommand(f), captureCommand(f), bugreportCommand(f),
		sendCommand(f, control.Resync, "Fetch everything from the server again",
			"A full sync has been asked for; 'netagent status' shows its progress."),
		sendCommand(f, control.ConfirmHost, "Accept a host name that is in doubt, and remove what is not scheduled to it",
			"The host name is accepted; 'netagent status' shows the sync."),
		drainCommand(f),
		sendCommand(f, control.Undrain, "Let this host take HA routers again",
			"This host can take HA routers again."),
		configCommand(f), planCommand(f),
		checkCommand(f), releaseCommand(f), cleanupCommand(f), profileCommand(f), manualCommand(), guestServicesCommand(),
	)
	return root
}
