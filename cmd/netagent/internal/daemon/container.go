package daemon

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/container"
	"netagent/cmd/netagent/internal/process"
	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/pkg/control"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/namespace"
)

// leaveTimeout bounds the search for peers at a stop. Docker and Podman kill a container after 10 s by default.
const leaveTimeout = 6 * time.Second

// findRunDirectory lets the metadata role do without /run, as it may have neither a capability nor a writable root.
func (d *daemon) findRunDirectory() error {
	d.runDirectory = control.RunDirectory
	if len(d.Config.NamespaceRoles()) > 0 {
		if err := process.RequireCapabilities(); err != nil {
			return err
		}
		return container.PrepareRun()
	}
	runErr := container.PrepareRun()
	if runErr == nil {
		return nil
	}
	statePath := d.Config.Shared().StatePath
	d.runDirectory = container.SpareRunDirectory(statePath)
	if err := container.PrepareSpareRun(statePath); err != nil {
		return errors.Join(runErr, err)
	}
	return nil
}

// settleIn prepares a container, and names what is wrong with it.
func (d *daemon) settleIn() {
	if !container.Inside() {
		return
	}
	for _, fault := range container.Faults(d.Config) {
		d.log.Warn("container", "subject", fault.Subject, "remark", fault.Text)
	}
	if len(d.Config.NamespaceRoles()) == 0 {
		return
	}
	if !container.SharesNamespaces() {
		namespace.LeaveUnshared()
	}
	if err := container.KeepState(d.Config.Shared().StatePath, d.Config.Shared().MetadataSocket.Path); err != nil {
		d.log.Warn("saved state and a drain may not outlast this container", "error", err)
	}
}

// haRunPath differs for a keepalived in a side container, which shares only state_path with this one, and outlives our /run.
func haRunPath(settings *config.Settings) string {
	if child.InSideContainer("keepalived") {
		return filepath.Join(settings.StatePath, "netagent", "ha")
	}
	return settings.L3.HA.RunPath
}

// witness returns what shows each connection to the broker to the stock agents' health checks, or nil if they see it anyway.
func (d *daemon) witness() func(*net.TCPConn) net.Conn {
	program := d.Config.Shared().Log.Program
	if program == "" || os.Geteuid() == 0 {
		return nil
	}
	fault := &retry.Fault{Log: d.log, Begins: "health checks cannot see the connection to the broker"}
	return func(conn *net.TCPConn) net.Conn {
		shown, err := container.Witness(conn, program)
		fault.Note(err)
		if err != nil {
			return conn
		}
		return shown
	}
}

// afterLeaving returns a context that ends after stop, once the HA routers whose keepalived is about to be killed have
// gone to their peers. A killed one would leave its addresses up beside the peer's, after seconds of silence.
func (d *daemon) afterLeaving(stop context.Context) (context.Context, context.CancelFunc) {
	left, cancel := context.WithCancel(context.WithoutCancel(stop))
	context.AfterFunc(stop, func() {
		defer cancel()
		if d.routers != nil && left.Err() == nil {
			panics.Log("the hand-over at the stop", func() { d.leave(left) })
		}
	})
	return left, cancel
}

func (d *daemon) leave(ctx context.Context) {
	if !container.Inside() || child.InSideContainer("keepalived") {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, leaveTimeout)
	defer cancel()
	d.routers.Leave(ctx)
}
