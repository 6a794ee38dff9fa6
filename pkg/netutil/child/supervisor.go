package child

import (
	"context"
	"fmt"
	"time"

	"netagent/internal/panics"
	"netagent/internal/wait"
	"netagent/pkg/netutil/spec"
)

// stopTimeout bounds a restart's wait for a process that not even SIGKILL ends.
const stopTimeout = 10 * time.Second

// Supervisor adopts, starts, restarts and stops one daemon. Where it cannot tell whether the daemon runs, it returns
// an error and does nothing. One goroutine at a time may use it.
type Supervisor struct {
	// Own is the daemon as the supervisor starts it.
	Own Process
	// Inherited, if set, is the daemon under the pid file with which another agent starts it.
	Inherited Process
	// ShortestLife, if set, fails a start that comes sooner after the last, so that a daemon which cannot run is not
	// forked in a loop.
	ShortestLife time.Duration
	// LastStart is when a start was last tried, or zero.
	LastStart time.Time

	// shouldRun is set from a start until a stop.
	shouldRun bool
	watched   int
}

// Daemon is what FindIn found. Its PID is zero if none runs.
type Daemon struct {
	Process
	PID       int
	Inherited bool
}

// FindIn returns the daemon that runs in the namespace which has this name now, whoever started it.
func (s *Supervisor) FindIn(ns spec.Namespace) (Daemon, error) {
	for i, process := range []Process{s.Own, s.Inherited} {
		pid, err := process.FindIn(ns)
		if err != nil {
			return Daemon{}, fmt.Errorf("tell whether %s runs: %w", process.Program, err)
		}
		if pid != 0 {
			return Daemon{Process: process, PID: pid, Inherited: i > 0}, nil
		}
	}
	// Its pid file may have gone with a container.
	return Daemon{}, s.Own.unseenIn(ns)
}

// Start runs argv inside the namespace, in a session of its own and with none of the agent's environment, unless Own
// runs already. It returns once the pid file names the daemon. A failure's error holds what the program wrote to stderr.
//
// argv runs as root: take it from a plan, never from a process or a file.
func (s *Supervisor) Start(ctx context.Context, ns spec.Namespace, argv []string) error {
	if s.shouldRun && time.Since(s.LastStart) < s.ShortestLife {
		return fmt.Errorf("%s ended right after its start; the system log says why", s.Own.Program)
	}
	err := s.Own.start(ctx, ns, argv)
	s.LastStart = time.Now()
	s.shouldRun = err == nil
	return err
}

// Restart ends the daemon if one runs, calls between, and starts another. All else that can fail belongs before it,
// so that the old daemon then goes on.
func (s *Supervisor) Restart(ctx context.Context, ns spec.Namespace, argv []string, between func() error) error {
	stopping, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	if _, err := s.Stop(stopping); err != nil {
		return err
	}
	if err := between(); err != nil {
		return err
	}
	return s.Start(ctx, ns, argv)
}

// Stop ends the daemon in whatever namespace it runs, and reports whether there was one.
func (s *Supervisor) Stop(ctx context.Context) (stopped bool, err error) {
	for _, process := range []Process{s.Own, s.Inherited} {
		ended, err := process.Stop(ctx)
		if err != nil {
			return stopped, err
		}
		if ended {
			stopped = true
			s.shouldRun = false
		}
	}
	return stopped, nil
}

// Watch calls ended, from another goroutine, once the daemon has surely ended, unless ctx ends first. It does nothing
// for a daemon that it watches already.
func (s *Supervisor) Watch(ctx context.Context, daemon Daemon, ended func()) {
	if s.watched == daemon.PID {
		return
	}
	s.watched = daemon.PID
	go panics.Log("the watch of "+daemon.Program, func() {
		for daemon.Wait(ctx) != nil && ctx.Err() == nil {
			wait.For(ctx, time.Second)
		}
		if ctx.Err() == nil {
			ended()
		}
	})
}
