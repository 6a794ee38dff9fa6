package strongswan

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/google/renameio/v2"

	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// Daemon is one router's charon, whoever started it. One goroutine at a time may use it.
type Daemon struct {
	Settings
	// HA is set if another host may negotiate under the same address.
	HA bool

	store  *state.Store
	router neutron.ID
	// changed is called from another goroutine when a tunnel has come or gone, or charon has ended.
	changed func()

	starter  child.Supervisor
	running  child.Daemon
	session  *session
	salt     []byte
	attempts map[string]attempts
	// waiting says since when each IKE SA has awaited an answer.
	waiting map[string]time.Time
}

// NewDaemon starts nothing.
func (s Settings) NewDaemon(store *state.Store, router neutron.ID, changed func()) *Daemon {
	d := &Daemon{Settings: s, store: store, router: router, changed: changed, attempts: map[string]attempts{}}
	d.starter = child.Supervisor{
		Own: child.Process{PIDFile: d.runPath(starterPIDFile), Program: "starter", Marker: string(router)}, ShortestLife: time.Second,
	}
	return d
}

func (d *Daemon) runPath(names ...string) string {
	return filepath.Join(append([]string{d.RunPath, string(d.router)}, names...)...)
}

// HasTrace reports whether either agent has run a VPN for the router here, and not cleared it away.
func (s Settings) HasTrace(router neutron.ID) bool {
	return exists(filepath.Join(s.RunPath, string(router))) || exists(filepath.Join(s.ConfigBaseDir, string(router)))
}

// Run starts or adopts charon, and makes it hold the connections, which have passed Check. One without a PeerAddress
// stays as it is. The Result's changes count after an error too.
func (d *Daemon) Run(ctx context.Context, ns spec.Namespace, connections []neutron.SiteConnection) (Result, error) {
	started, err := d.connect(ctx, ns)
	if err != nil {
		return Result{Changes: started}, err
	}
	result, err := d.Refresh(ctx, connections)
	result.Changes = append(started, result.Changes...)
	return result, err
}

// Reached reports whether Refresh may be called.
func (d *Daemon) Reached() bool { return d.session != nil }

// Refresh is Run for the charon that the last Run has reached. After an error, Run is due.
func (d *Daemon) Refresh(ctx context.Context, connections []neutron.SiteConnection) (Result, error) {
	result := Result{Tunnels: map[neutron.ID]Tunnel{}}
	err := d.refresh(ctx, &result, d.configure(connections, d.salt))
	if err != nil {
		d.Close()
	}
	return result, err
}

func (d *Daemon) refresh(ctx context.Context, result *Result, wanted configuration) error {
	c := comparison{session: d.session, wanted: wanted}
	steps, err := c.configSteps()
	if err != nil {
		return err
	}
	if err := result.take(append(steps, d.starterSteps(ctx, c.ofStarter)...)); err != nil {
		return err
	}
	associations, err := d.session.associations()
	if err != nil {
		return err
	}
	if steps := append(c.saSteps(associations), d.stallSteps(wanted, associations, time.Now())...); len(steps) > 0 {
		if err := result.take(steps); err != nil {
			return err
		}
		associations, err = d.session.associations()
		if err != nil {
			return err
		}
	}
	up := result.look(wanted, associations)
	if d.HA && len(up) > 0 {
		result.Again = stallInterval
	}
	return d.raise(result, wanted, associations, up)
}

// connect leaves the daemon with a session.
func (d *Daemon) connect(ctx context.Context, ns spec.Namespace) (changes []spec.Change, err error) {
	running, err := d.findIn(ns)
	if err != nil || d.session != nil && d.session.pid == running.PID {
		return nil, err
	}
	d.Close()
	opened, err := reach(ctx, running)
	if err != nil {
		return nil, err
	}
	if opened == nil {
		changes, err = d.restart(ctx, ns)
		if err != nil {
			return changes, err
		}
		running, opened, err = d.awaitStart(ctx, ns)
		if err != nil {
			return changes, err
		}
	}
	if err := errors.Join(d.loadSalt(), opened.watch(d.changed)); err != nil {
		opened.close()
		return changes, err
	}
	d.running, d.session = running, opened
	return changes, nil
}

// reach returns no session if there is no charon, or one without the vici plugin.
func reach(ctx context.Context, running child.Daemon) (*session, error) {
	if running.PID == 0 {
		return nil, nil
	}
	opened, err := dial(ctx, filepath.Dir(running.PIDFile), running.PID)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, nil
	}
	return opened, err
}

func (d *Daemon) loadSalt() (err error) {
	path := d.runPath(saltFile)
	d.salt, err = os.ReadFile(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	d.salt = []byte(rand.Text())
	if err := os.MkdirAll(d.runPath(), 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(path, d.salt, 0o600, renameio.WithTempDir(d.runPath()))
}

// Close leaves charon running.
func (d *Daemon) Close() {
	if d.session != nil {
		d.session.close()
		d.session = nil
	}
}

// Diff lists what Run would change or, without connections, what Remove would end. It changes nothing.
func (d *Daemon) Diff(ctx context.Context, ns spec.Namespace, connections []neutron.SiteConnection) (changes []spec.Change, err error) {
	running, err := d.findIn(ns)
	if err != nil {
		return nil, err
	}
	var opened *session
	if len(connections) > 0 {
		opened, err = reach(ctx, running)
		if err != nil {
			return nil, err
		}
	}
	if opened == nil {
		changes, err = d.wouldStop(ns)
		if len(connections) > 0 {
			changes = append(changes, spec.Added(spec.KindProcess, "charon"))
		}
		return changes, err
	}
	defer opened.close()

	salt, _ := os.ReadFile(d.runPath(saltFile)) // a charon that is not adopted yet has none
	c := comparison{session: opened, wanted: d.configure(connections, salt)}
	steps, err := c.configSteps()
	if err != nil {
		return nil, err
	}
	associations, err := opened.associations()
	if err != nil {
		return nil, fmt.Errorf("compare the tunnels: %w", err)
	}
	for _, steps := range [][]step{steps, d.starterSteps(ctx, c.ofStarter), c.saSteps(associations)} {
		for _, step := range steps {
			changes = append(changes, step.Change)
		}
	}
	return changes, nil
}
