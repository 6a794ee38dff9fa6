package cli

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"netagent/pkg/control"
)

// watching is querying for a command that joins what each role's daemon says.
func (f *flags) watching(command *cobra.Command, run func(context.Context, control.Clients, output, []string) error) *cobra.Command {
	command.Flags().DurationVar(&f.timeout, "timeout", 2*time.Minute, "how long to wait for the daemon")
	command.RunE = action(func(command *cobra.Command, args []string) error {
		daemons, err := f.clients(f.namedRoles())
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(command.Context(), f.timeout)
		defer cancel()
		return run(ctx, daemons, f.output(command), args)
	})
	return f.naming(f.printing(command))
}
