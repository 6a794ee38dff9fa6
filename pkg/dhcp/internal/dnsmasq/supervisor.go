package dnsmasq

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/internal/state"
	"netagent/internal/wait"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/child"
	"netagent/pkg/neutron"
)

const (
	// crashPause keeps a dnsmasq that dies as soon as it starts from taking a processor.
	crashPause = 500 * time.Millisecond
	// stopPause is the time that a stock agent has to remove the pid file of a dnsmasq that it ended.
	stopPause = time.Second
)

// Options configure a Supervisor.
type Options struct {
	Settings Settings
	Store    *state.Store
	Logger   *slog.Logger
	// Revived is told of each attempt to bring a dead dnsmasq back.
	Revived func(network neutron.ID, changes []netutil.Change, err error)
}

// Supervisor keeps dnsmasq processes running. Calls for different folders may be concurrent.
type Supervisor struct {
	Options
	reads readWatcher

	mutex    sync.Mutex
	daemons  map[string]*daemon
	watchers sync.WaitGroup
}

// New returns a supervisor of no processes.
func New(options Options) *Supervisor {
	return &Supervisor{Options: options, daemons: map[string]*daemon{}}
}

// Process is the dnsmasq of a folder, whoever started it.
func Process(folder string, network neutron.ID) child.Process {
	return child.Process{PIDFile: filepath.Join(folder, pidFile), Marker: string(network)}
}

// Serve returns once a dnsmasq answers as the instance says. It reloads one that runs with the right command line,
// whoever started it, and otherwise starts one.
func (s *Supervisor) Serve(ctx context.Context, instance Instance) ([]netutil.Change, error) {
	d := s.lock(instance)
	defer d.mutex.Unlock()
	d.instance, d.adopted = instance, nil
	changes, err := d.converge(ctx)
	if err == nil {
		s.watch(d)
	}
	return changes, err
}

// Adopt is Serve for saved state. A dnsmasq that runs may know more than that, so it is only supervised.
func (s *Supervisor) Adopt(ctx context.Context, instance Instance) error {
	d := s.lock(instance)
	defer d.mutex.Unlock()
	d.instance = instance
	if pid, running := d.process.PID(); running {
		d.adopted = commandLineOf(pid)
	} else if _, err := d.converge(ctx); err != nil {
		return err
	}
	s.watch(d)
	return nil
}

// Stop ends the dnsmasq of a folder, whoever started it, and reports whether there was one.
func (s *Supervisor) Stop(ctx context.Context, folder string, network neutron.ID) (stopped bool, err error) {
	s.mutex.Lock()
	d := s.daemons[folder]
	delete(s.daemons, folder)
	s.mutex.Unlock()
	if d != nil {
		d.unwatch()
	}
	process := Process(folder, network)
	_, running := process.PID()
	return running, process.Stop(ctx)
}

// Close ends the supervision, and leaves every dnsmasq running.
func (s *Supervisor) Close() {
	s.mutex.Lock()
	daemons := s.daemons
	s.daemons = map[string]*daemon{}
	s.mutex.Unlock()
	for _, d := range daemons {
		d.unwatch()
	}
	s.watchers.Wait()
	s.reads.close()
}

func (s *Supervisor) lock(instance Instance) *daemon {
	s.mutex.Lock()
	d := s.daemons[instance.Folder]
	if d == nil {
		d = &daemon{supervisor: s, network: instance.Network.ID, process: Process(instance.Folder, instance.Network.ID)}
		d.supervised, d.cancel = context.WithCancel(context.Background())
		s.daemons[instance.Folder] = d
	}
	s.mutex.Unlock()
	d.mutex.Lock()
	return d
}

// unwatch returns when no revival is under way.
func (d *daemon) unwatch() {
	d.cancel()
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.holders = nil
}

// watch revives the daemon without the agent's workers, who may all be waiting for the server.
func (s *Supervisor) watch(d *daemon) {
	if d.watched {
		return
	}
	d.watched = true
	s.watchers.Go(func() {
		ctx := d.supervised
		for failures := 0; ctx.Err() == nil; {
			if err := d.process.Wait(ctx); err != nil {
				wait.For(ctx, time.Second)
			}
			wait.For(ctx, d.pause(failures))
			var changes []netutil.Change
			err := panics.Catch(func() (err error) { changes, err = d.revive(ctx); return err })
			if ctx.Err() == nil && (err != nil || len(changes) > 0) {
				s.Revived(d.network, changes, err)
			}
			if failures++; err == nil {
				failures = 0
			}
		}
	})
}

func (d *daemon) pause(failures int) time.Duration {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	switch {
	case failures > 0:
		return queue.Backoff(failures)
	case d.adopted != nil:
		return stopPause
	}
	return crashPause - time.Since(d.startedAt)
}

func (d *daemon) revive(ctx context.Context) ([]netutil.Change, error) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	if _, running := d.process.PID(); running || ctx.Err() != nil {
		return nil, nil
	}
	if d.adopted == nil {
		return d.converge(ctx)
	}
	if _, err := os.Stat(d.process.PIDFile); err != nil && d.startedAt.IsZero() {
		return nil, nil //nolint:nilerr // The agent that still owns it ended it on purpose.
	}
	d.startedAt = time.Now()
	return started("dnsmasq, which had died"), d.process.Start(ctx, d.instance.Namespace, d.adopted)
}
