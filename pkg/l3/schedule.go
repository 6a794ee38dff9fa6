package l3

import (
	"maps"
	"time"

	"netagent/pkg/neutron"
)

// scheduling is the latest word on whether a router is scheduled to this host.
//
// On a host that runs distributed routers, the server's answer is no proof of that: asked by id, it returns any
// router that has a machine or a DHCP port here, and binds the router's ports to this host as it does so.
type scheduling struct {
	here bool
	at   time.Time
}

func (a *Agent) noteScheduled(ids ...neutron.ID) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	for _, id := range ids {
		a.schedule[id] = scheduling{true, time.Now()}
	}
}

func (a *Agent) noteUnscheduled(id neutron.ID) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	if a.syncs.Len() > 0 { // a listing in flight may still name it
		a.schedule[id] = scheduling{false, time.Now()}
	} else {
		delete(a.schedule, id)
	}
}

// noteListing lets a listing overrule all notices that came before it was asked for. It needs Agent.mutex.
func (a *Agent) noteListing(ids []neutron.ID, askedAt time.Time) {
	maps.DeleteFunc(a.schedule, func(_ neutron.ID, s scheduling) bool { return s.at.Before(askedAt) })
	for _, id := range ids {
		if _, newer := a.schedule[id]; !newer {
			a.schedule[id] = scheduling{true, askedAt}
		}
	}
}

// mayAsk reports whether the server's answer for a router can be trusted. Where it can, even a removal is checked
// with the server, since the notice may have waited in the broker while the router came back.
func (a *Agent) mayAsk(id neutron.ID) bool {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	wanted := a.routers[id].wanted()
	return a.options.Mode == Legacy || a.schedule[id].here || wanted != nil && wanted.Distributed
}

// belongsHere weeds out what the server returns for the sake of a local port alone.
func (a *Agent) belongsHere(router *neutron.Router) bool {
	switch mode := a.options.Mode; {
	case router.GatewayPort == nil && !a.options.HandleInternalOnlyRouters:
		return false
	case router.Distributed:
		return true
	default:
		return (mode == Legacy || mode == DVRSNAT) && (!router.HA || router.HAInterface != nil)
	}
}
