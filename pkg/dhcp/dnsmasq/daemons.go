package dnsmasq

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"sync"
	"time"

	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// Options configure Daemons.
type Options struct {
	Settings Settings
	Store    *state.Store
	Logger   *slog.Logger
	// Revived is told of each attempt to bring a dead dnsmasq back, and of one that hangs or has ceased to.
	Revived func(network neutron.ID, changes []spec.Change, err error)
}

// Daemons keeps a dnsmasq running for each folder. Calls for different folders may be concurrent.
type Daemons struct {
	Options
	reads                       readWatcher
	probeInterval, stallTimeout time.Duration

	mu       sync.Mutex
	byFolder map[string]*daemon
	watchers sync.WaitGroup
}

// New starts nothing.
func New(options Options) *Daemons {
	return &Daemons{Options: options, byFolder: map[string]*daemon{}, probeInterval: probeInterval, stallTimeout: stallTimeout}
}

// Process is the dnsmasq of a folder, whoever started it.
func (s *Daemons) Process(folder string, network neutron.ID) child.Process {
	return child.Process{PIDFile: filepath.Join(folder, pidFile), Program: "dnsmasq", Marker: string(network), Remove: s.Store.RemoveAll}
}

// Serve returns once a dnsmasq answers as the instance says. It reloads one that runs with the right command line,
// whoever started it, and otherwise starts one.
func (s *Daemons) Serve(ctx context.Context, instance Instance) ([]spec.Change, error) {
	d := s.daemonOf(instance)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.instance = instance
	d.adopted = false
	changes, err := d.converge(ctx)
	// One that runs is watched even if its files cannot be brought up to date.
	if running, _ := d.child.Own.Running(); err == nil || running || errors.Is(err, child.ErrUnseen) {
		s.watch(d)
	}
	return changes, err
}

// Adopt is Serve for saved state. A dnsmasq that runs may know more than that, so it is only supervised.
func (s *Daemons) Adopt(ctx context.Context, instance Instance) error {
	d := s.daemonOf(instance)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.instance = instance
	running, err := d.child.Own.Running()
	d.adopted = running || err != nil
	if !d.adopted {
		if _, err := d.converge(ctx); err != nil {
			return err
		}
	}
	s.watch(d)
	return unlessUnseen(err)
}

// unlessUnseen is for where a dnsmasq in another PID namespace is as good as any.
func unlessUnseen(err error) error {
	if errors.Is(err, child.ErrUnseen) {
		return nil
	}
	return err
}

// Stop ends the dnsmasq of a folder, whoever started it, and reports whether there was one.
func (s *Daemons) Stop(ctx context.Context, folder string, network neutron.ID) (stopped bool, err error) {
	s.mu.Lock()
	d := s.byFolder[folder]
	delete(s.byFolder, folder)
	s.mu.Unlock()
	if d != nil {
		d.unwatch()
	}
	return s.Process(folder, network).Stop(ctx)
}

// Close ends the supervision, and leaves every dnsmasq running.
func (s *Daemons) Close() {
	s.mu.Lock()
	daemons := s.byFolder
	s.byFolder = map[string]*daemon{}
	s.mu.Unlock()
	for _, d := range daemons {
		d.cancel()
	}
	for _, d := range daemons {
		d.unwatch()
	}
	s.watchers.Wait()
	s.reads.close()
}

func (s *Daemons) daemonOf(instance Instance) *daemon {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.byFolder[instance.Folder]
	if d == nil {
		d = &daemon{all: s, network: instance.Network.ID}
		d.child.Own = s.Process(instance.Folder, instance.Network.ID)
		d.supervised, d.cancel = context.WithCancel(context.Background())
		s.byFolder[instance.Folder] = d
	}
	return d
}

// unwatch returns when no revival is under way.
func (d *daemon) unwatch() {
	d.cancel()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.holders = nil
}
