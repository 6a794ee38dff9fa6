package cli

import (
	"os"
	"os/exec"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/container"
)

// stockRole is the role of the stock agent under whose name the program runs, if it does.
func stockRole() config.Role { return config.RoleOfProgram(os.Args[0]) }

func defaultRoles() []string {
	if role := stockRole(); role != "" {
		return []string{string(role)}
	}
	return []string{"l3", "dhcp"}
}

// settingFlag is a flag of oslo's, which sets the key of its name in [DEFAULT].
type settingFlag struct {
	overrides *[]config.Override
	name      string
	// isSwitch flags take no value. A negated one is a switch with "no" before its name.
	isSwitch, negated bool
}

func (s settingFlag) Set(value string) error {
	flag := "--" + s.name
	if s.negated {
		on, err := strconv.ParseBool(value)
		if err != nil {
			return err
		}
		flag, value = "--no"+s.name, strconv.FormatBool(!on)
	}
	*s.overrides = append(*s.overrides, config.Override{Key: strings.ReplaceAll(s.name, "-", "_"), Value: value, Flag: flag})
	return nil
}

func (s settingFlag) String() string { return "" }

func (s settingFlag) Type() string {
	if s.isSwitch {
		return "bool"
	}
	return "string"
}

// osloFlags are all that the stock agents have besides those for files. One without help is not listed.
var osloFlags = []struct {
	name, shorthand, help string
	isSwitch              bool
}{
	{name: "debug", shorthand: "d", help: "log at debug level", isSwitch: true},
	{name: "log-file", help: "log to this `file`; overrides log_file"},
	{name: "log-dir", help: "log in this `directory`; overrides log_dir"},
	{name: "log-config-append"}, {name: "log-date-format"}, {name: "syslog-log-facility"},
	{name: "use-json", isSwitch: true}, {name: "use-syslog", isSwitch: true},
	{name: "use-journal", isSwitch: true}, {name: "watch-log-file", isSwitch: true},
}

var osloSpellings = map[string]string{
	"logfile": "log-file", "logdir": "log-dir", "log-config": "log-config-append", "log_config": "log-config-append",
	"state_path": "state-path",
}

func (f *flags) declareOslo(root *cobra.Command) {
	set := root.PersistentFlags()
	names := []string{"config-file", "config-dir", "state_path", "version", "help"}
	for _, oslo := range osloFlags {
		setting := settingFlag{overrides: &f.overrides, name: oslo.name, isSwitch: oslo.isSwitch}
		flag := set.VarPF(setting, oslo.name, oslo.shorthand, oslo.help)
		flag.Hidden = oslo.help == ""
		names = append(names, flag.Name)
		if !oslo.isSwitch {
			continue
		}
		flag.NoOptDefVal = "true"
		setting.negated = true
		negation := set.VarPF(setting, "no"+oslo.name, "", "")
		negation.Hidden = true
		negation.NoOptDefVal = "true"
		names = append(names, negation.Name)
	}
	root.SetGlobalNormalizationFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if stockRole() != "" {
			name = unabbreviate(name, names)
		}
		if current, other := osloSpellings[name]; other {
			name = current
		}
		return pflag.NormalizedName(name)
	})
}

// unabbreviate takes the start of one name alone for that name, as Python's argparse does.
func unabbreviate(written string, names []string) string {
	var meant []string
	for _, name := range names {
		if strings.HasPrefix(name, written) {
			meant = append(meant, name)
		}
	}
	if len(meant) != 1 {
		return written
	}
	return meant[0]
}

const initName = "init"

func initCommand() *cobra.Command {
	return &cobra.Command{
		Use:   initName + " -- COMMAND...",
		Short: "Be a container's first process, for a script that starts the daemon",
		Long: "Runs the command, passes signals on to it, reaps orphans, and exits with its code. When the command ends, what\n" +
			"it leaves in its process group gets SIGTERM and is waited for. A daemon that is process 1 does this by itself.",
		Args: cobra.MinimumNArgs(1),
		RunE: action(func(_ *cobra.Command, argv []string) error {
			path, err := exec.LookPath(argv[0])
			if err != nil {
				return err
			}
			return runInit(path, argv)
		}),
	}
}

// runBelowInit runs this command line again, in a child.
func runBelowInit() error {
	path, err := os.Executable()
	if err != nil {
		return err
	}
	return runInit(path, os.Args)
}

func runInit(path string, argv []string) error {
	code, err := container.Init(path, argv)
	if err != nil {
		return err
	}
	return exit{code: code}
}
