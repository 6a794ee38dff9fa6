package cli

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/daemon"
	"netagent/cmd/netagent/internal/preflight"
	"netagent/cmd/netagent/internal/unit"
)

// flags holds the command line. Every command takes the daemon's flags, so that one line of them serves for all.
type flags struct {
	roles     []string
	sources   []config.Source
	topology  string
	statePath string
	socket    string
	json      bool
	project   string
	network   string
	timeout   time.Duration
	roleFlag  *pflag.Flag
	overrides []config.Override
	// environment is the unit's. The process's own beats it.
	environment []string
}

// sourceFlag lets all the file flags fill one list, which keeps their order.
type sourceFlag struct {
	sources *[]config.Source
	kind    config.Source
}

func (s sourceFlag) Set(path string) error {
	s.kind.Path = path
	*s.sources = append(*s.sources, s.kind)
	return nil
}

func (s sourceFlag) String() string { return "" }

func (s sourceFlag) Type() string { return "path" }

func (f *flags) declare(root *cobra.Command) {
	set := root.PersistentFlags()
	set.SortFlags = false
	root.Flags().SortFlags = false
	set.StringSliceVar(&f.roles, "role", defaultRoles(), "the `roles` to run: any of l3, dhcp and metadata")
	f.roleFlag = set.Lookup("role")
	set.Var(sourceFlag{&f.sources, config.Source{}}, "config-file", "a `file` that every role reads; repeatable")
	set.Var(sourceFlag{&f.sources, config.Source{Directory: true}}, "config-dir",
		"a `directory` whose *.conf files every role reads; repeatable")
	for _, role := range config.Roles {
		set.Var(sourceFlag{&f.sources, config.Source{Role: role}}, string(role)+"-config-file",
			"a `file` that only the "+string(role)+" role reads; repeatable")
	}
	set.StringVar(&f.topology, "topology", "", "take networks and routers from this `file`, in the place of Neutron")
	set.StringVar(&f.statePath, "state-path", "",
		"the `directory` for state; overrides state_path ("+config.StandaloneStatePath+" with --topology)")
	set.StringVar(&f.socket, "socket", "", "the control socket's `path` (default: in /run/netagent, named after state_path)")
	f.declareOslo(root)

	_ = root.RegisterFlagCompletionFunc("role", cobra.FixedCompletions(
		[]string{"l3", "dhcp", "metadata", "l3,dhcp", "l3,dhcp,metadata"}, cobra.ShellCompDirectiveNoFileComp))
	_ = root.MarkPersistentFlagDirname("config-dir")
	_ = root.MarkPersistentFlagDirname("state-path")
	_ = root.MarkPersistentFlagFilename("topology", "yaml", "yml")
}

// printing adds the flag of the commands that print a result.
func (f *flags) printing(command *cobra.Command) *cobra.Command {
	command.Flags().BoolVar(&f.json, "json", false, "print JSON in the place of tables")
	if command.Args == nil {
		command.Args = cobra.NoArgs
		command.ValidArgsFunction = cobra.NoFileCompletions
	}
	return command
}

// adoptUnit adds the environment and the flags with which systemd would start the daemon, and returns a line that says
// so. A flag that was given stays, and the unit's files count only if none was given.
func (f *flags) adoptUnit(given *pflag.FlagSet) (results []preflight.Result, err error) {
	if stockRole() != "" {
		return nil, nil
	}
	start, err := unit.Read("/")
	if err != nil || len(start.Files) == 0 {
		return nil, err
	}
	theirs, parser := new(flags), new(cobra.Command)
	theirs.declare(parser)
	if err := parser.PersistentFlags().Parse(start.Arguments); err != nil && filepath.Base(start.Program) != "netagent" {
		return []preflight.Result{{Verdict: preflight.Warned, Kind: "unit", Subject: "netagent.service", Detail: fmt.Sprintf(
			"starts %s, so its flags and environment are not used; give check the daemon's flags", start.Program)}}, nil
	} else if err != nil {
		return nil, fmt.Errorf("the flags in %s: %w", strings.Join(start.Files, " or "), err)
	}
	if f.topology != "" && f.topology != theirs.topology {
		return nil, nil // a trial, which the unit has no part in
	}
	f.environment = start.Environment
	if !given.Changed("role") {
		f.roles = theirs.roles
	}
	if len(f.sources) == 0 {
		f.sources = theirs.sources
		f.topology = theirs.topology
	}
	f.statePath = cmp.Or(f.statePath, theirs.statePath)
	f.overrides = slices.Concat(theirs.overrides, f.overrides)
	return []preflight.Result{{Verdict: preflight.Passed, Kind: "unit", Subject: "netagent.service", Detail: fmt.Sprintf(
		"has the flags %q, and its environment, from %s", start.Arguments, strings.Join(start.Files, ", "))}}, nil
}

// load returns the configuration with its faults in it.
func (f *flags) load() (*config.Config, error) {
	roles, err := config.ParseRoles(f.roles)
	if err != nil {
		return nil, exit{exitUsage, err}
	}
	environment := slices.Concat(f.environment, os.Environ())
	// Any setting can be a password, and a library would pass it on to the programs that it runs.
	for _, assignment := range environment {
		if variable, _, _ := strings.Cut(assignment, "="); strings.HasPrefix(variable, "OS_") {
			_ = os.Unsetenv(variable)
		}
	}
	f.environment = environment
	var program string
	if role := stockRole(); role != "" {
		program = role.Program()
	}
	return config.Load(config.Request{
		Overrides: f.overrides, Program: program,
		Roles: roles, Sources: f.sources, Environment: environment, StatePath: f.statePath, Standalone: f.topology != "",
	}), nil
}

func (f *flags) daemonOptions(command *cobra.Command) (daemon.Options, error) {
	loaded, err := f.load()
	if err != nil {
		return daemon.Options{}, err
	}
	if err := loaded.Err(); err != nil {
		return daemon.Options{}, exit{exitUsage, err}
	}
	return daemon.Options{
		Config:   loaded,
		Topology: f.topology,
		Socket:   f.socket,
		Version:  command.Root().Version,
		Stderr:   command.ErrOrStderr(),
	}, nil
}
