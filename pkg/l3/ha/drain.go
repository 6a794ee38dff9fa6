package ha

import (
	"context"
	"errors"
	"slices"
	"time"

	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// The server gets less time to name the peers when the host is about to be killed.
const peerListTimeout, leavingPeerListTimeout = 10 * time.Second, 2 * time.Second

// HandOver ends keepalived, if this host stands by or a peer can take over. The end of ctx stops only the search for a
// peer: a resignation is seen through under graced. The router must be applied next, also after an error.
func (r *Router) HandOver(ctx, graced context.Context, router *neutron.Router, vrrp *plan.VRRP) error {
	held, err := PrimaryVIPOf(vrrp).held()
	if err != nil {
		return err
	}
	if !held {
		_, err := r.instance().Resign(graced)
		return err
	}
	answers := r.peerAnswers(ctx, router, vrrp)
	if err := ctx.Err(); err != nil {
		return err
	}
	if !answers {
		return errors.New("no peer answers")
	}
	return r.instance().HandOver(graced, vrrp)
}

// peerAnswers spares a router without a peer the outage of a hand-over that fails. With no server to name the
// peers, the hand-over is tried.
func (r *Router) peerAnswers(ctx context.Context, router *neutron.Router, vrrp *plan.VRRP) bool {
	own := router.HAInterface
	if own == nil || len(own.FixedIPs) == 0 {
		return false
	}
	timeout := peerListTimeout
	if r.node.leaving.Load() {
		timeout = leavingPeerListTimeout
	}
	askCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	ports, err := r.node.Server.SubnetPorts(askCtx, own.FixedIPs[0].SubnetID)
	return err != nil || slices.ContainsFunc(ports, func(port neutron.Port) bool {
		return port.DeviceID == string(router.ID) && port.ID != own.ID && len(port.FixedIPs) > 0 &&
			answersAt(ctx, vrrp, port.FixedIPs[0].Address)
	})
}
