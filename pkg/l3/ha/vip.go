package ha

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// PrimaryVIP is the address that an HA router's active host holds. It is part of saved state.
type PrimaryVIP struct {
	Namespace spec.Namespace `json:"namespace"`
	Device    string         `json:"device"`
	Address   netip.Prefix   `json:"address"`
}

// PrimaryVIPOf is zero for nil.
func PrimaryVIPOf(vrrp *plan.VRRP) PrimaryVIP {
	if vrrp == nil {
		return PrimaryVIP{}
	}
	return PrimaryVIP{vrrp.Namespace, vrrp.Device, vrrp.PrimaryVIP}
}

// IsZero is true where this host has no part in an election.
func (v PrimaryVIP) IsZero() bool { return v == PrimaryVIP{} }

func (v PrimaryVIP) held() (bool, error) {
	observed, err := netutil.Observe(v.Namespace)
	link, _ := observed.Link(v.Device)
	return slices.Contains(link.Addresses, v.Address), namespace.IgnoreMissing(err)
}

// Observe finds the state of a router that has only saved state, and no plan yet.
func (r *Router) Observe(vip PrimaryVIP) {
	if vip.IsZero() {
		return
	}
	switch held, err := vip.held(); {
	case err != nil:
		r.applyLater(time.Second, queue.Repair)
	case held:
		r.state = plan.Active
	default:
		r.state = plan.Standby
	}
}

// Watch has the router applied again whenever the address comes or goes. The zero value ends the watch.
func (r *Router) Watch(ctx context.Context, vip PrimaryVIP) {
	if r.watched == vip {
		return
	}
	if r.stopWatch != nil {
		r.stopWatch()
	}
	r.watched, r.stopWatch = vip, nil
	if vip.IsZero() {
		return
	}
	ctx, r.stopWatch = context.WithCancel(ctx)
	go panics.Restart(ctx, "the watch of an HA router's state", func() {
		r.node.Host.WatchAddress(ctx, vip.Namespace, vip.Device, vip.Address.Addr(), func(bool) { r.applyAgain(queue.Live) })
	})
}
