package l3

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/inspect"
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

// drain is nil unless the host is drained.
func (t *routerTable) drain() *inspect.Drain {
	noPeer, drained := t.node.ha.Drained()
	if !drained {
		return nil
	}
	drain := &inspect.Drain{Staying: []inspect.Staying{}}
	for _, r := range t.sorted() {
		if reason := r.whyItStays(slices.Contains(noPeer, r.id)); reason != "" {
			drain.Staying = append(drain.Staying, inspect.Staying{ID: r.id, Reason: reason})
		}
	}
	return drain
}

// whyItStays is empty for a router whose traffic has left a drained host.
func (r *router) whyItStays(noPeer bool) string {
	last, planned := r.fetched.Load(), r.planned.Load()
	switch {
	case last != nil && last.router == nil:
		return ""
	case last == nil || planned == nil:
		return "the server has not confirmed it since netagent started"
	case planned.VRRP != nil && noPeer:
		return "no peer has taken it"
	case planned.VRRP == nil && !last.router.Distributed:
		return "it is no HA router; move it with `openstack network agent remove router` and `add router`"
	case planned.VRRP == nil && planned.SNATNS != nil:
		return "its SNAT is here, and it is no HA router; move it with `openstack network agent remove router` and `add router`"
	case last.router.Distributed:
		return "it is distributed, and routes for this host's guests and DHCP ports"
	}
	return ""
}
