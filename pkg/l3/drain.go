package l3

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/l3/ha"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

const (
	handOversAtOnce  = 16
	peerListPatience = 10 * time.Second
)

var errNotRunning = errors.New("the L3 role is not running")

// Drain hands this host's active HA routers to their peers, and keeps the host out of elections, also after a
// restart or a reboot, until Undrain. A router that no peer takes stays here, and is named in the error.
func (a *Agent) Drain(ctx context.Context) error {
	a.life.mu.Lock()
	defer a.life.mu.Unlock()
	if a.life.running == nil || a.life.running.Err() != nil {
		return errNotRunning
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(a.life.running, cancel)()

	views := a.views()
	if !a.drained.Load() {
		// Each stays until it has been handed over, also if this process ends meanwhile.
		for _, v := range views {
			a.life.noPeer.set(v.id, true)
		}
		a.drained.Store(true)
		// A failing disk is a reason to drain. The last save reports it.
		_ = a.saveDrained()
	}
	failures := make([]error, len(views))
	var group errgroup.Group
	group.SetLimit(handOversAtOnce)
	for i, v := range views {
		group.Go(func() error {
			if err := panics.Catch(func() error { return a.drainRouter(ctx, v.router) }); err != nil {
				failures[i] = fmt.Errorf("router %s stays here: %w", v.id, err)
			}
			return nil
		})
	}
	return errors.Join(group.Wait(), errors.Join(failures...), notLasting(a.saveDrained()))
}

func notLasting(saveErr error) error {
	if saveErr == nil {
		return nil
	}
	return fmt.Errorf("this holds only until netagent restarts: %w", saveErr)
}

func (a *Agent) drainRouter(ctx context.Context, r *router) error {
	r.work.Lock()
	defer r.work.Unlock()
	v := a.view(r)
	if v.planned == nil || v.planned.VRRP == nil || v.answer.router == nil {
		if r.services.Token != (token{}) {
			return errors.New("the server has not confirmed it since netagent started")
		}
		a.life.noPeer.set(r.id, false)
		return nil
	}
	if a.life.running.Err() != nil {
		return errNotRunning
	}
	err := a.handOver(ctx, r, v.answer.router, v.planned.VRRP)
	a.life.noPeer.set(r.id, err != nil)
	// Not by the queue, which an exit stops: a keepalived that resigned in vain must start again.
	if a.converge(a.life.graced, r, v.answer, queue.Live) != nil {
		a.applies.Add(r.id, queue.Live)
	}
	return err
}

// handOver sees a resignation through, whatever becomes of the caller.
func (a *Agent) handOver(ctx context.Context, r *router, router *neutron.Router, vrrp *plan.VRRP) error {
	held, err := tokenOf(vrrp).held()
	if err != nil {
		return err
	}
	if !held {
		return r.daemons.Resign(a.life.graced)
	}
	answers := a.peerAnswers(ctx, router, vrrp)
	if err := ctx.Err(); err != nil {
		return err
	}
	if !answers {
		return errors.New("no peer answers")
	}
	return r.daemons.HandOver(a.life.graced, vrrp)
}

// peerAnswers spares a router without a peer the outage of a hand-over that fails. With no server to name the
// peers, the hand-over is tried.
func (a *Agent) peerAnswers(ctx context.Context, router *neutron.Router, vrrp *plan.VRRP) bool {
	own := router.HAInterface
	if own == nil || len(own.FixedIPs) == 0 {
		return false
	}
	askCtx, cancel := context.WithTimeout(ctx, peerListPatience)
	defer cancel()
	ports, err := a.options.Server.SubnetPorts(askCtx, own.FixedIPs[0].SubnetID)
	return err != nil || slices.ContainsFunc(ports, func(port neutron.Port) bool {
		return port.DeviceID == string(router.ID) && port.ID != own.ID && len(port.FixedIPs) > 0 &&
			ha.Answers(ctx, vrrp, port.FixedIPs[0].Address)
	})
}

// Undrain lets this host stand by again. No router moves back by itself.
func (a *Agent) Undrain(context.Context) error {
	a.life.mu.Lock()
	defer a.life.mu.Unlock()
	a.drained.Store(false)
	for _, id := range a.life.noPeer.list() {
		a.life.noPeer.set(id, false)
	}
	for _, v := range a.views() {
		if v.planned != nil && v.planned.VRRP != nil {
			a.applies.Add(v.id, queue.Live)
		}
	}
	return notLasting(a.saveDrained())
}
