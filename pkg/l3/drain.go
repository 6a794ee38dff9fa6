package l3

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/internal/queue"
)

const handOversAtOnce = 16

var errNotRunning = errors.New("the L3 role is not running")

// Drain hands this host's active HA routers to their peers, and keeps the host out of elections, also after a
// restart or a reboot, until Undrain. A router that no peer takes stays here, and is named in the error.
func (a *Agent) Drain(ctx context.Context) error {
	a.lifecycle.Lock()
	defer a.lifecycle.Unlock()
	if a.running == nil || a.running.Err() != nil {
		return errNotRunning
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(a.running, cancel)()

	routers := a.routers.sorted()
	a.node.ha.Drain(idsOf(routers))
	failures := make([]error, len(routers))
	var group errgroup.Group
	group.SetLimit(handOversAtOnce)
	for i, r := range routers {
		group.Go(func() error {
			if err := panics.Catch(func() error { return a.handOver(ctx, r) }); err != nil {
				failures[i] = fmt.Errorf("router %s stays here: %w", r.id, err)
			}
			return nil
		})
	}
	return errors.Join(group.Wait(), errors.Join(failures...), notLasting(a.node.ha.Save()))
}

func (a *Agent) handOver(ctx context.Context, r *router) error {
	release := a.node.loop.Hold(r.id)
	defer release()
	router, planned := r.wanted(), r.planned.Load()
	if router == nil || planned == nil || planned.VRRP == nil {
		if !r.serving.PrimaryVIP.IsZero() {
			return errors.New("the server has not confirmed it since netagent started")
		}
		a.node.ha.SetNoPeer(r.id, false)
		return nil
	}
	if a.running.Err() != nil {
		return errNotRunning
	}
	err := r.ha.HandOver(ctx, a.graced, router, planned.VRRP)
	a.node.ha.SetNoPeer(r.id, err != nil)
	// Not by a worker, which an exit stops: a keepalived that resigned in vain must start again.
	a.node.loop.ApplyHeld(a.graced, r.id)
	return err
}

// Undrain lets this host stand by again. No router moves back by itself.
func (a *Agent) Undrain(context.Context) error {
	a.lifecycle.Lock()
	defer a.lifecycle.Unlock()
	a.node.ha.Undrain()
	for _, r := range a.routers.all() {
		if planned := r.planned.Load(); planned != nil && planned.VRRP != nil {
			a.node.loop.Apply(r.id, queue.Live)
		}
	}
	return notLasting(a.node.ha.Save())
}

func notLasting(saveErr error) error {
	if saveErr == nil {
		return nil
	}
	return fmt.Errorf("this holds only until netagent restarts: %w", saveErr)
}
