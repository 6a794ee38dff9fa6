// Package daemon assembles the roles from the configuration, and runs them.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"runtime/debug"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"netagent/internal/config"
	"netagent/internal/control"
	"netagent/internal/metrics"
)

// exitPatience is how long the parts get to save their state. Native DHCP is silent meanwhile.
const exitPatience = 120 * time.Millisecond

// Options say what to run.
type Options struct {
	Config *config.Config
	// Topology is the file that stands in for Neutron, if any.
	Topology string
	Socket   string
	Version  string
	Stderr   io.Writer
}

// BadInput is a fault in the configuration or the topology file, which another start would not mend.
type BadInput struct{ error }

func (b BadInput) Unwrap() error { return b.error }

// Run serves until ctx ends or a part fails, and leaves the host as it is. Nothing that comes before the roles'
// start waits for another program, so that saved state is served at once. The caller must exit when it returns.
func Run(ctx context.Context, options Options) error {
	// Go ends a panic, and the watchdog's SIGABRT, with exit code 2. That is our code for a bad setting, after which
	// systemd does not restart us.
	debug.SetTraceback("crash")
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, unix.SIGHUP)
	// Unless it is asked for, a write to a closed standard error would end the process.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)

	d, err := assemble(options)
	if err != nil {
		return err
	}
	if err := d.checkSettings(); err != nil {
		return BadInput{err}
	}
	if err := d.recordClaim(); err != nil {
		return err
	}
	tuneProcess(d.log)
	d.log.Info("starting", "version", options.Version, "roles", options.Config.Roles, "host", options.Config.Shared().Host)
	d.logRemarks()

	d.source.attach(d)
	if err := d.listen(); err != nil {
		return err
	}
	d.parts = append(d.parts, d.source.run, d.supervise, func(ctx context.Context) error { return d.reloadOn(ctx, hangups) })
	return d.runParts(ctx)
}

func (d *daemon) logRemarks() {
	for _, remark := range d.Config.Remarks {
		level := slog.LevelWarn
		if remark.Severity == config.Needless {
			level = slog.LevelInfo
		}
		d.log.Log(context.Background(), level, "configuration", "setting", remark.Setting, "at", remark.Origin, "remark", remark.Text)
	}
}

func (d *daemon) listen() error {
	socket, err := control.Listen(d.Socket)
	if err != nil {
		return fmt.Errorf("open the control socket: %w", err)
	}
	d.serve(socket, &http.Server{Handler: control.Handler(d)})
	if address := d.Config.Shared().MetricsAddress; address != "" {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return errors.Join(fmt.Errorf("metrics_address: %w", err), socket.Close())
		}
		d.serve(metrics.Limit(listener), &http.Server{
			Handler: metrics.Handler(d.Status, d.calls), MaxHeaderBytes: 16 << 10,
			ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute,
		})
	}
	return nil
}

// serve adds a server whose failure does not end the daemon: tenants do not depend on it.
func (d *daemon) serve(listener net.Listener, server *http.Server) {
	server.ErrorLog = slog.NewLogLogger(d.log.Handler(), slog.LevelWarn)
	d.parts = append(d.parts, func(ctx context.Context) error {
		defer context.AfterFunc(ctx, func() { _ = server.Close() })()
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			d.log.Error("no longer listening", "address", listener.Addr(), "error", err)
		}
		return nil
	})
}

func (d *daemon) reloadOn(ctx context.Context, hangups <-chan os.Signal) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-hangups:
			d.source.reload()
		}
	}
}

func (d *daemon) runParts(ctx context.Context) error {
	group, running := errgroup.WithContext(ctx)
	for _, part := range d.parts {
		group.Go(func() error { return part(running) })
	}
	<-running.Done()
	ended := make(chan struct{})
	go func() { _ = group.Wait(); close(ended) }()
	select {
	case <-ended:
	case <-time.After(exitPatience):
	}
	if ctx.Err() == nil {
		d.log.Error("stopped; forwarding goes on", "error", context.Cause(running))
		return context.Cause(running)
	}
	d.log.Info("stopped; forwarding goes on")
	return nil
}
