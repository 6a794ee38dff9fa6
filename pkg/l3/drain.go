package l3

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"netagent/internal/queue"
	"netagent/pkg/l3/internal/ha"
	"netagent/pkg/l3/internal/plan"
	"netagent/pkg/neutron"
)

const (
	handOversAtOnce  = 16
	peerListPatience = 10 * time.Second
)

func (a *Agent) drainedFile() string { return a.options.Store.Path("netagent", "drained") }

func (a *Agent) loadDrained() {
	if _, err := os.Stat(a.drainedFile()); err == nil {
		a.drained.Store(true)
		a.log.Warn("this host is drained: its HA routers stay out of elections until `netagent undrain`")
	}
}

// Drain hands this host's active HA routers to their peers, and keeps the host out of elections, also after a
// restart or a reboot, until Undrain. A router that no peer takes stays here, and is named in the error.
func (a *Agent) Drain(ctx context.Context) error {
	if err := a.options.Store.WriteFile(a.drainedFile(), nil, 0o644); err != nil {
		return err
	}
	a.drained.Store(true)
	views := a.views()
	failures := make([]error, len(views))
	var group errgroup.Group
	group.SetLimit(handOversAtOnce)
	for i, v := range views {
		group.Go(func() error {
			if err := a.handOver(ctx, v.router); err != nil {
				failures[i] = fmt.Errorf("router %s stays here: %w", v.id, err)
			}
			return nil
		})
	}
	return errors.Join(group.Wait(), errors.Join(failures...))
}

func (a *Agent) handOver(ctx context.Context, r *router) error {
	r.work.Lock()
	defer r.work.Unlock()
	v := a.view(r)
	if v.planned == nil || v.planned.VRRP == nil || v.answer.router == nil {
		if r.services.Token != (token{}) {
			return errors.New("the server has not confirmed it since netagent started")
		}
		return nil
	}
	defer a.applies.Add(r.id, queue.Live)
	vrrp := v.planned.VRRP
	held, err := tokenOf(vrrp).held()
	switch {
	case err != nil:
	case !held:
		err = r.daemons.Resign(ctx)
	case !a.peerAnswers(ctx, v.answer.router, vrrp):
		err = errors.New("no peer answers")
	default:
		// Once begun, it is seen through, whatever becomes of the caller.
		err = r.daemons.HandOver(context.WithoutCancel(ctx), vrrp)
	}
	r.alone = err != nil
	return err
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
	if err := unlessMissing(os.Remove(a.drainedFile())); err != nil {
		return err
	}
	a.drained.Store(false)
	for _, v := range a.views() {
		if v.planned != nil && v.planned.VRRP != nil {
			a.applies.Add(v.id, queue.Live)
		}
	}
	return nil
}
