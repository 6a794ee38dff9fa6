package cli

import (
	"github.com/spf13/cobra"

	"netagent/pkg/inspect"
)

// nameWidth keeps one tenant's long name from stretching a whole table.
const nameWidth = 32

// naming adds the flags that choose among things of one name.
func (f *flags) naming(command *cobra.Command) *cobra.Command {
	command.Flags().StringVar(&f.project, "project", "", "look only at the project with this `ID`, or the start of it")
	command.Flags().StringVar(&f.network, "network", "", "look only at what is on the network with this `name` or ID")
	return command
}

// query names one thing of these kinds, or with none of any kind.
func (f *flags) query(text string, kinds ...string) inspect.Query {
	return inspect.Query{Text: text, Kinds: kinds, Project: f.project, Network: f.network}
}

// lastIsName refuses what can be no name before any daemon is asked.
func lastIsName(_ *cobra.Command, args []string) (err error) {
	if len(args) > 0 {
		_, err = inspect.ParseSubject(args[len(args)-1])
	}
	return err
}

func shortName(name string) string {
	if characters := []rune(name); len(characters) > nameWidth {
		return string(characters[:nameWidth-3]) + "..."
	}
	return name
}

// shortProject cuts an ID as Keystone makes them. Its start is enough for --project.
func shortProject(id string) string {
	const keystoneLength, shown = 32, 8
	if characters := []rune(id); len(characters) >= keystoneLength {
		return string(characters[:shown])
	}
	return id
}
