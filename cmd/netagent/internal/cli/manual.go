package cli

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// manualCommand makes the man page from the help texts, so that the two cannot differ.
func manualCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "man",
		Short:  "Print the man page",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: action(func(command *cobra.Command, _ []string) error {
			_, err := io.WriteString(command.OutOrStdout(), manual(command.Root()))
			return err
		}),
	}
}

var roffEscapes = strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, "\n.", "\n\\&.", "\n\n", "\n.sp\n")

func roff(text string) string { return roffEscapes.Replace(text) }

func manual(root *cobra.Command) string {
	var page strings.Builder
	options := func(set *pflag.FlagSet) {
		set.VisitAll(func(flag *pflag.Flag) {
			if flag.Name == "help" {
				return
			}
			argument, usage := pflag.UnquoteUsage(flag)
			if argument != "" && flag.DefValue != "" {
				usage += " (default " + strings.Trim(flag.DefValue, "[]") + ")"
			}
			fmt.Fprintf(&page, ".TP\n\\fB%s\\fR \\fI%s\\fR\n%s\n", roff("--"+flag.Name), argument, roff(usage))
		})
	}
	fmt.Fprintf(&page, ".TH NETAGENT 8 \"\" \"netagent %s\" \"System Manager's Manual\"\n", root.Version)
	fmt.Fprintf(&page, ".SH NAME\nnetagent \\- %s\n", roff(root.Short))
	page.WriteString(".SH SYNOPSIS\n\\fBnetagent\\fR [\\fIcommand\\fR] [\\fIoptions\\fR]\n")
	fmt.Fprintf(&page, ".SH DESCRIPTION\n%s\n.SH OPTIONS\n", roff(strings.TrimSuffix(root.Long, "\n\n"+exitCodes)))
	options(root.PersistentFlags())
	page.WriteString(".TP\n\\fB\\-\\-version\\fR\nprint the version\n.SH COMMANDS\n")
	for _, command := range root.Commands() {
		if command.IsAvailableCommand() {
			fmt.Fprintf(&page, ".SS %s\n%s\n", roff(command.Use), roff(strings.TrimSpace(cmp.Or(command.Long, command.Short+"."))))
			options(command.NonInheritedFlags())
		}
	}
	_, codes, _ := strings.Cut(exitCodes, "\n")
	fmt.Fprintf(&page, ".SH EXIT STATUS\n.nf\n%s\n.fi\n", roff(codes))
	for _, section := range referenceSections {
		fmt.Fprintf(&page, ".SH %s\n", section.title)
		for _, entry := range section.entries {
			fmt.Fprintf(&page, ".TP\n\\fB%s\\fR\n%s\n", roff(entry.term), roff(entry.text))
		}
	}
	fmt.Fprintf(&page, ".SH EXAMPLES\n.nf\n%s\n.fi\n", roff(root.Example))
	page.WriteString(".SH SEE ALSO\nThe manual is in /usr/share/doc/netagent, and starts at README.md.\n")
	return page.String()
}
