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
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/metrics"
	"netagent/internal/panics"
	"netagent/internal/wait"
	"netagent/pkg/control"
)

// closeTimeout is how long the parts get to close, once the roles have ended. Native DHCP is silent meanwhile.
const closeTimeout = 120 * time.Millisecond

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

// Run serves until ctx ends or a part fails, and leaves the host as it is. The roles wait for no other program
// than a stock agent, so that saved state is served at once. The caller must exit when it returns.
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
	d.logDiagnostics()

	d.source.attach(d)
	if err := d.listen(); err != nil {
		return err
	}
	d.parts = append(d.parts, d.source.run)
	d.observers = append(d.observers, d.supervise, func(ctx context.Context) error { return d.reloadOn(ctx, hangups) })
	return d.runParts(ctx)
}

func (d *daemon) logDiagnostics() {
	for _, diagnostic := range d.Config.Diagnostics {
		level := slog.LevelWarn
		if diagnostic.Severity == config.Note {
			level = slog.LevelInfo
		}
		d.log.Log(context.Background(), level, "configuration", "setting", diagnostic.Setting, "at", diagnostic.Origin, "remark", diagnostic.Text)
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
	d.observers = append(d.observers, func(ctx context.Context) error {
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

// part runs until its context ends. One that fails or panics ends the daemon.
type part func(context.Context) error

// startParts returns a channel that is closed when all have returned.
func startParts(ctx context.Context, parts []part, fail context.CancelCauseFunc) <-chan struct{} {
	var group sync.WaitGroup
	for _, run := range parts {
		group.Go(func() {
			if err := panics.Catch(func() error { return run(ctx) }); err != nil {
				fail(err)
			}
		})
	}
	ended := make(chan struct{})
	go func() {
		group.Wait()
		close(ended)
	}()
	return ended
}

func awaitEnd(timeout time.Duration, groups ...<-chan struct{}) (inTime bool) {
	deadline := time.After(timeout)
	for _, ended := range groups {
		select {
		case <-ended:
		case <-deadline:
			return false
		}
	}
	return true
}

// runParts ends the roles first, since a change that one has begun needs the other parts, and so do the guests.
func (d *daemon) runParts(ctx context.Context) error {
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	lasting, closeParts := context.WithCancel(context.WithoutCancel(ctx))
	defer closeParts()

	ended := []<-chan struct{}{startParts(running, d.observers, fail)}
	d.awaitTurn(running)
	if running.Err() == nil {
		ended = append(ended, startParts(lasting, d.parts, fail))
		rolesEnded := startParts(running, d.roleLoops, fail)
		<-running.Done()
		for _, file := range d.locks {
			file.announceExit()
		}
		if !awaitEnd(wait.ExitGrace+closeTimeout, rolesEnded) {
			d.log.Warn("a change was still under way; the next start completes it", "waited", wait.ExitGrace)
		}
	}
	closeParts()
	awaitEnd(closeTimeout, ended...)
	if ctx.Err() == nil {
		d.log.Error("stopped; forwarding goes on", "error", context.Cause(running))
		return context.Cause(running)
	}
	d.log.Info("stopped; forwarding goes on")
	return nil
}
