package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"netagent/cmd/netagent/internal/bugreport"
	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/control"
)

type bugreportResult struct {
	File    string   `json:"file"`
	Files   []string `json:"files"`
	Missing []string `json:"missing"`
}

func bugreportCommand(f *flags) *cobra.Command {
	var path string
	var timeout time.Duration
	var request bugreport.Request
	command := f.naming(f.printing(&cobra.Command{
		Use:   "bugreport [ROUTER|NETWORK|GUEST]...",
		Short: "Write one archive for a bug report, with no secret in it",
		Long: fmt.Sprintf("Writes the status, the settings, the log and the host's limits to a tar.gz archive. It describes in full what\n"+
			"you name, and %d more routers and networks, the failing ones first. The archive holds no password, key or\n"+
			"user data, but it does hold names, IDs and addresses. It works without a daemon too.", bugreport.Sample),
		Args: func(command *cobra.Command, _ []string) error {
			if path == standardOutput && screenOf(command.OutOrStdout()) != nil {
				return errors.New("an archive is not for a terminal: give --output FILE")
			}
			return nil
		},
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: action(func(command *cobra.Command, args []string) error {
			ctx, cancel := context.WithTimeout(command.Context(), timeout)
			defer cancel()
			if err := f.aim(ctx, &request, args); err != nil {
				return err
			}
			request.Version = command.Root().Version
			request.Config = func() (*config.Config, error) {
				if _, err := f.adoptUnit(command.Flags()); err != nil {
					return nil, err
				}
				return f.load()
			}
			folder := "netagent-bugreport-" + time.Now().UTC().Format("20060102-150405")
			result, out := bugreportResult{File: cmp.Or(path, folder+".tar.gz")}, f.output(command)
			archive, closeFile, err := create(result.File, &out, command.ErrOrStderr())
			if err != nil {
				return err
			}
			documents := request.Gather(ctx)
			result.Missing = bugreport.Missing(documents)
			result.Files, err = bugreport.Write(archive, folder, documents)
			if err := errors.Join(err, closeFile()); err != nil {
				return err
			}
			return show(out, result, printBugreport, nil)
		}),
	}))
	command.Flags().StringVarP(&path, "output", "o", "", "the new `file` to write, or - for standard output (default: one in this directory)")
	command.Flags().BoolVar(&request.All, "all", false, "describe every router and network in full")
	command.Flags().DurationVar(&timeout, "timeout", time.Minute, "how long to gather; the archive then has what there is")
	return command
}

// aim finds the daemons, and what is named. Only names need a daemon.
func (f *flags) aim(ctx context.Context, request *bugreport.Request, names []string) error {
	daemons, err := f.clients(f.namedRoles())
	if err == nil {
		err = daemons[0].Reach(ctx)
	}
	// A configuration that is refused leaves no daemon either.
	if len(names) == 0 && (errors.Is(err, control.ErrNoDaemon) || errors.As(err, new(exit))) {
		return nil
	} else if err != nil {
		return err
	}
	request.Daemons = daemons
	for _, name := range names {
		target, err := request.Daemons.Resolve(ctx, f.query(name))
		if err != nil {
			return err
		}
		request.Named = append(request.Named, cmp.Or(target.NetworkID, target.ID))
	}
	return nil
}

func printBugreport(p *page, result bugreportResult) {
	p.row(fmt.Sprintf("Wrote %s, with %d files. It holds no secret, but it does hold names, IDs and addresses.", result.File, len(result.Files)))
	table(p, result.Missing, []string{"LEFT OUT"}, func(missing string) []string { return []string{missing} })
}
