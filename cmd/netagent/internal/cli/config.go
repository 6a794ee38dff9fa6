package cli

import (
	"cmp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/preflight"
)

type configResult struct {
	Settings []config.Setting `json:"settings"`
	Remarks  []configRemark   `json:"remarks"`
}

type configRemark struct {
	Verdict preflight.Verdict `json:"verdict"`
	Setting string            `json:"setting,omitempty"`
	Origin  string            `json:"origin,omitempty"`
	Text    string            `json:"text"`
}

func configCommand(f *flags) *cobra.Command {
	var changed bool
	command := f.printing(&cobra.Command{
		Use:   "config",
		Short: "Print each setting in effect, with its file and line",
		Long: "Prints each setting as a start would read it now, with its file and line, and then each fault and each\n" +
			"setting that is not honoured. It hides secrets. It uses the systemd unit's environment, and its flags\n" +
			"where you give none. It needs no daemon. Exits with 2 if a fault would stop the start.",
		RunE: action(func(command *cobra.Command, _ []string) error {
			if _, err := f.adoptUnit(command.Flags()); err != nil {
				return exit{exitUsage, err}
			}
			loaded, err := f.load()
			if err != nil {
				return err
			}
			result := describeConfig(loaded)
			if changed {
				result.Settings = slices.DeleteFunc(result.Settings, func(s config.Setting) bool { return s.Origin == "" })
			}
			var verdict error
			if loaded.Err() != nil {
				verdict = exit{code: exitUsage}
			}
			return show(f.output(command), result, printConfig, verdict)
		}),
	})
	command.Flags().BoolVar(&changed, "no-defaults", false, "leave out the settings that nothing sets")
	return command
}

func describeConfig(loaded *config.Config) configResult {
	result := configResult{Settings: loaded.Listing(), Remarks: []configRemark{}}
	serious := slices.DeleteFunc(slices.Clone(loaded.Diagnostics), func(d config.Diagnostic) bool { return d.Severity == config.Note })
	for _, d := range append(serious, loaded.Notes...) {
		result.Remarks = append(result.Remarks, configRemark{preflight.VerdictOf(d.Severity), d.Setting, d.Origin, d.Text})
	}
	return result
}

func printConfig(p *page, result configResult) {
	// The value comes last, since a long one would push the other columns off the screen.
	table(p, result.Settings, []string{"SETTING", "ROLES", "FROM", "VALUE"}, func(s config.Setting) []string {
		return []string{"[" + s.Section + "] " + s.Key, strings.Join(config.Names(s.Roles), ","), cmp.Or(s.Origin, "default"), s.Value}
	})
	table(p, result.Remarks, []string{"RESULT", "SETTING", "FROM", "DETAIL"}, func(r configRemark) []string {
		return []string{string(r.Verdict), r.Setting, r.Origin, r.Text}
	})
}
