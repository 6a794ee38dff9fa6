package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/capture"
	"netagent/pkg/control"
)

const standardOutput = "-"

type captureResult struct {
	File string `json:"file"`
	capture.Summary
}

func captureCommand(f *flags) *cobra.Command {
	var path string
	var count uint64
	var duration time.Duration
	var snapLength uint32
	var stderr io.Writer
	command := f.watching(&cobra.Command{
		Use:   "capture GUEST|ROUTER|NETWORK",
		Short: "Record the packets of a guest, router or network, as pcapng",
		Long: "Records what passes this host's devices for a guest, a router or a network, in whichever namespaces they\n" +
			"are. It ends after --count packets, after --duration, or at Ctrl-C. What it says of the capture, also\n" +
			"with --json, goes to standard error while the packets go to standard output.",
		Example: "  netagent capture web | tcpdump -lnr -\n  netagent capture edge --count 1000 --output edge.pcapng",
		Args: cobra.MatchAll(cobra.ExactArgs(1), lastIsName, func(command *cobra.Command, _ []string) error {
			stderr = command.ErrOrStderr()
			switch {
			case duration <= 0:
				return errors.New("--duration must be positive")
			case snapLength < 1 || snapLength > capture.MaxSnapLength:
				return fmt.Errorf("--snap-length must be from 1 to %d", capture.MaxSnapLength)
			case path == standardOutput && screenOf(command.OutOrStdout()) != nil:
				return errors.New("packets are not for a terminal: give --output FILE, or add '| tcpdump -lnr -'")
			}
			return nil
		}),
		ValidArgsFunction: cobra.NoFileCompletions,
	}, func(ctx context.Context, daemons control.Clients, out output, args []string) error {
		target, err := daemons.Resolve(ctx, f.query(args[0]))
		if err != nil {
			return err
		}
		layouts, err := daemons.Layouts(ctx)
		if err != nil {
			return err
		}
		points, err := capture.Choose(target, layouts)
		if err != nil {
			return err
		}
		recorder, err := capture.Open(points, snapLength)
		if err != nil {
			return err
		}
		defer recorder.Close()
		packets, closeFile, err := create(path, &out, stderr)
		if err != nil {
			return err
		}
		// A reader that has seen enough is no failure.
		signal.Ignore(unix.SIGPIPE)
		ctx, stop := untilInterrupted(ctx)
		defer stop()
		ctx, cancel := context.WithTimeout(ctx, duration)
		defer cancel()
		if !out.json {
			fmt.Fprintf(stderr, "Capturing %s on %s, for at most %s.\n", target, describePoints(recorder.Points), duration)
		}
		summary, err := recorder.Record(ctx, packets, count)
		if err := errors.Join(err, closeFile()); err != nil && !errors.Is(err, unix.EPIPE) {
			return err
		}
		return show(out, captureResult{path, summary}, func(p *page, r captureResult) {
			p.row(fmt.Sprintf("Captured %d packet(s), and missed %d.", r.Packets, r.Missed))
		}, nil)
	})
	command.Flags().StringVarP(&path, "output", "o", standardOutput, "the new `file` to write, or - for standard output")
	command.Flags().Uint64VarP(&count, "count", "c", 0, "end after so many packets")
	command.Flags().DurationVar(&duration, "duration", time.Minute, "end after so long")
	command.Flags().Uint32VarP(&snapLength, "snap-length", "s", capture.MaxSnapLength, "keep only so many `bytes` of each packet")
	return command
}

// create makes a new file that only its owner can read, and so follows no link that another user has planted. For standard
// output, it moves what the command says to stderr.
func create(path string, says *output, stderr io.Writer) (_ io.Writer, closeFile func() error, _ error) {
	if path == standardOutput {
		stdout := says.Writer
		says.Writer = stderr
		return stdout, func() error { return nil }, nil
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	return file, file.Close, err
}

func describePoints(points []capture.Point) string {
	const mostNamed = 6
	if len(points) > mostNamed {
		return fmt.Sprintf("%d devices", len(points))
	}
	var devices []string
	for _, point := range points {
		devices = append(devices, point.Device)
	}
	return strings.Join(devices, ", ")
}
