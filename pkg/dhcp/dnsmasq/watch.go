package dnsmasq

import (
	"context"
	"errors"
	"os"
	"time"

	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/netutil/spec"
)

const (
	// crashInterval keeps a dnsmasq that dies as soon as it starts from taking a processor.
	crashInterval = 500 * time.Millisecond
	// stockStopDelay is the time that a stock agent has to remove the pid file of a dnsmasq that it ended.
	stockStopDelay = time.Second
)

// watch looks after the daemon without the agent's workers, who may all be busy with large networks.
func (s *Daemons) watch(d *daemon) {
	if d.watched {
		return
	}
	d.watched = true
	ctx := d.supervised
	s.watchers.Go(func() { panics.Restart(ctx, "the watch for dnsmasq's death", func() { d.reviveOnDeath(ctx) }) })
	s.watchers.Go(func() { panics.Restart(ctx, "the watch for a hung dnsmasq", func() { d.endWhenHung(ctx) }) })
}

func (d *daemon) reviveOnDeath(ctx context.Context) {
	failures := 0
	for ctx.Err() == nil {
		if err := d.child.Own.Wait(ctx); err != nil {
			wait.For(ctx, time.Second)
		}
		wait.For(ctx, d.pause(failures))
		changes, err := d.revive(ctx)
		if ctx.Err() == nil && (err != nil || len(changes) > 0) {
			d.all.Revived(d.network, changes, err)
		}
		failures++
		if err == nil {
			failures = 0
		}
	}
}

func (d *daemon) pause(failures int) time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case failures > 0:
		return retry.Default().After(failures)
	case d.adopted:
		return stockStopDelay
	}
	return crashInterval - time.Since(d.child.LastStart)
}

func (d *daemon) revive(ctx context.Context) ([]spec.Change, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if running, err := d.child.Own.Running(); running || err != nil || ctx.Err() != nil {
		return nil, err
	}
	if !d.adopted {
		return d.converge(ctx)
	}
	if _, err := os.Lstat(d.child.Own.PIDFile); err != nil && d.child.LastStart.IsZero() {
		return nil, nil //nolint:nilerr // The agent that still owns it ended it on purpose.
	}
	argv, err := d.all.prepare(d.instance)
	if err != nil {
		return nil, err
	}
	lasting, cancel := wait.WithGrace(ctx)
	defer cancel()
	return started("dnsmasq, which had died"), d.child.Start(lasting, d.instance.Namespace, argv)
}

// endWhenHung leaves the new start to reviveOnDeath.
func (d *daemon) endWhenHung(ctx context.Context) {
	interval := d.all.probeInterval
	reported := false
	for {
		// All networks' probes fall together, so that an idle agent wakes once.
		wait.For(ctx, time.Until(time.Now().Truncate(interval).Add(interval)))
		if ctx.Err() != nil {
			return
		}
		pid, err := d.examine(ctx)
		if errors.Is(err, errHung) {
			d.all.Revived(d.network, nil, err)
			reported = !d.kill(pid)
		} else if reported && err == nil {
			d.all.Revived(d.network, nil, nil)
			reported = false
		}
	}
}

// examine returns errHung, with its pid, for a dnsmasq that hangs. It holds no lock while it waits.
func (d *daemon) examine(ctx context.Context) (pid int, err error) {
	ns, limits := d.current()
	p := newProbe(ctx, ns)
	defer p.close()
	if p.ask(pollInterval) == answered {
		return 0, nil
	}
	pid, err = d.child.Own.Find()
	if pid == 0 {
		return 0, errors.Join(errDied, err)
	}
	return pid, limits.await(ctx, pid, func() bool { return p.responsive(pid, pollInterval) })
}

func (d *daemon) current() (spec.Namespace, hangLimits) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.instance.Namespace, d.hangLimits()
}

// kill spares a dnsmasq that only saved state speaks for, since it may be another agent's.
func (d *daemon) kill(pid int) (killed bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if now, _ := d.child.Own.Find(); now != pid || d.adopted || d.supervised.Err() != nil {
		return false
	}
	d.killHung()
	return true
}
