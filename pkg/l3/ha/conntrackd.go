package ha

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"syscall"
	"time"

	"netagent/internal/panics"
	"netagent/internal/sockpath"
	"netagent/internal/wait"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	conntrackdFile   = "conntrackd.conf"
	conntrackdLock   = "conntrackd.lock"
	conntrackdSocket = "conntrackd.ctl"
	requestTimeout   = 5 * time.Second
)

// request is a number of conntrackd's control socket. Its own client would cost a fork for each.
type request int32

const (
	fillCache  request = 1  // conntrackd -R ct
	sendCache  request = 22 // conntrackd -B
	emptyCache request = 33 // conntrackd -f internal
)

// flows is what a conntrackd has been told.
type flows struct {
	pid    int
	active bool
	// device is the HA device on which it joined its multicast group, if this process has seen it run.
	device        namespace.Device
	stopResending context.CancelFunc
}

// socketToBind is the socket's real path, which conntrackd's own client needs, unless conntrackd would refuse its length.
func (i *instance) socketToBind() string {
	if path := i.runPath(conntrackdSocket); len(path) <= sockpath.Longest {
		return path
	}
	return "/proc/self/cwd/" + conntrackdSocket
}

func (i *instance) isCurrent(running child.Daemon, vrrp *plan.VRRP) bool {
	return running.PID != 0 && !running.Inherited && holds(i.runPath(conntrackdFile), i.conntrackdConfig(vrrp))
}

// runConntrackd replaces a conntrackd freely, since the flows are in the kernel.
func (i *instance) runConntrackd(ctx context.Context, vrrp *plan.VRRP, device namespace.Device) (changes []spec.Change, err error) {
	if !i.Conntrackd {
		return nil, i.stopConntrackd(ctx)
	}
	running, err := i.conntrackd.FindIn(vrrp.Namespace)
	if err != nil {
		return nil, err
	}
	config := i.conntrackdConfig(vrrp)
	replugged := i.flows.device != namespace.Device{} && i.flows.device != device
	if replugged || !i.isCurrent(running, vrrp) {
		if err := i.restartConntrackd(ctx, vrrp.Namespace, config); err != nil {
			return nil, err
		}
		changes = append(changes, spec.Added(spec.KindProcess, "conntrackd"))
	}
	i.flows.device = device
	// After a hand-back, the stock agent directs and ends this conntrackd by the socket in its own folder.
	_ = i.stock.Write(conntrackdFile, config, 0o644) // Unsaved tells
	i.stock.Symlink(i.runPath(conntrackdSocket), conntrackdSocket)
	return changes, nil
}

func (i *instance) restartConntrackd(ctx context.Context, ns spec.Namespace, config string) error {
	// Written before the stop, so that a full disk leaves the old one running. Named after it, so that the old one
	// never passes for current.
	const pending = conntrackdFile + ".new"
	if err := i.write(pending, config); err != nil {
		return err
	}
	return i.conntrackd.Restart(ctx, ns, []string{"conntrackd", "-C", i.runPath(conntrackdFile)}, func() error {
		i.forgetFlows()
		if err := os.Rename(i.runPath(pending), i.runPath(conntrackdFile)); err != nil {
			return err
		}
		// One that was killed leaves these behind, and they would keep the next from starting.
		return errors.Join(os.RemoveAll(i.runPath(conntrackdLock)), os.RemoveAll(i.runPath(conntrackdSocket)))
	})
}

func (i *instance) stopConntrackd(ctx context.Context) error {
	if _, err := i.conntrackd.Stop(ctx); err != nil {
		return err
	}
	i.forgetFlows()
	return nil
}

func (i *instance) forgetFlows() {
	i.stopResending()
	i.flows = flows{}
}

// directFlows makes the active host the only one that speaks. conntrackd sends what it has in its cache to a peer that
// starts, and deletes a flow on all peers when a cached one expires. A standby's copies see no traffic, so it must
// have none in its cache. The active host must have all, those that it was sent too.
func (i *instance) directFlows(ctx context.Context, ns spec.Namespace, active bool) error {
	running, err := i.conntrackd.FindIn(ns)
	if ran := (i.flows.device != namespace.Device{}); ran && running.PID == 0 && err == nil {
		// It may have ended before its watch began.
		return errors.New("conntrackd has ended; the system log says why")
	}
	if running.PID == 0 || running.Inherited || running.PID == i.flows.pid && active == i.flows.active {
		return err
	}
	i.stopResending()
	i.flows.pid = 0
	socket := i.runPath(conntrackdSocket)
	requests := []request{emptyCache}
	if active {
		requests = []request{fillCache, sendCache}
	}
	for _, request := range requests {
		if err := request.send(ctx, socket); err != nil {
			return fmt.Errorf("tell conntrackd of this host's state: %w", err)
		}
	}
	i.flows.pid = running.PID
	i.flows.active = active
	if active {
		ctx, i.flows.stopResending = context.WithCancel(ctx)
		go panics.Restart(ctx, "the resending of flows", func() { resend(ctx, socket, i.ResendInterval) })
	}
	return nil
}

// resend makes up for lost messages, which nobody acknowledges, and renews the standbys' copies of lasting UDP flows.
func resend(ctx context.Context, socket string, interval time.Duration) {
	for wait.For(ctx, interval); ctx.Err() == nil; wait.For(ctx, interval) {
		_ = sendCache.send(ctx, socket) // the watch notices a conntrackd that has ended
	}
}

func (i *instance) stopResending() {
	if i.flows.stopResending != nil {
		i.flows.stopResending()
	}
}

// send returns when conntrackd has acted, and waits for one that is still starting.
func (r request) send(ctx context.Context, socket string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	dial := func(short string) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", short) }
	conn, err := sockpath.Use(socket, dial)
	for errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		wait.For(ctx, 10*time.Millisecond)
		conn, err = sockpath.Use(socket, dial)
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	if err := binary.Write(conn, binary.NativeEndian, r); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, conn)
	return err
}
