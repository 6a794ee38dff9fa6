package l3

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ha"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// answer is what the server said of a router, with all that its plan needs from the server. It never changes.
type answer struct {
	askedAt time.Time
	// router is nil if it does not belong on this host.
	router    *neutron.Router
	additions []plan.Part
	// objects are the extensions', from which additions were made.
	objects ext.Objects
	// externalPort is this host's on the external network of a distributed router.
	externalPort *neutron.RouterPort
	// lack is why there is no such port.
	lack error
	// unusable are the floating IPs that cannot be planned, and are reported ERROR.
	unusable []neutron.FloatingIP
}

// router is all that the agent knows of one. It is entered before it is first fetched, and stays after its removal
// until no older fetch is in flight, so that no late answer can revive it.
type router struct {
	id neutron.ID

	// Under Agent.mutex.
	answer  *answer
	fetches int
	// fetchErr is why the last fetch gave no answer. No pass over an older answer mends that.
	fetchErr   error
	neighbours map[neutron.ID]*subnetNeighbours
	planned    *plan.Router
	statuses   map[neutron.ID]neutron.FloatingIPStatus
	announceAt time.Time
	// attached is set once a pass has given the router its share of an external network, or found that it has none.
	attached bool
	removed  bool

	// work is held through each pass, and through a hand-over.
	work sync.Mutex
	built
}

// built is what passes remember. It is empty before the first and after a removal.
type built struct {
	// adopted is set once whatever another agent left has been dealt with.
	adopted  bool
	services services
	unsaved  bool
	// saveRetry is set while a pass is due because the disk took no write.
	saveRetry  *time.Timer
	scopeMarks map[neutron.ID]uint32
	uplink     *plan.FIPLink
	// attachedTo is the external network in whose namespace the router has a share.
	attachedTo neutron.ID
	// reported is the answer against which statuses were last reported.
	reported *answer

	daemons   *ha.Instance
	role      plan.State
	wasActive bool
	watched   token
	stopWatch context.CancelFunc
}

// wanted is nil for a router that is not fetched yet, or does not belong here. It needs Agent.mutex.
func (r *router) wanted() *neutron.Router {
	if r.answer == nil {
		return nil
	}
	return r.answer.router
}

func (a *Agent) find(id neutron.ID) *router {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	return a.routers[id]
}

// enter returns a router, and adds it if it is new. It needs Agent.mutex.
func (a *Agent) enter(id neutron.ID) *router {
	if a.routers[id] == nil {
		a.routers[id] = &router{id: id}
	}
	return a.routers[id]
}

// forgetIfDone needs Agent.mutex.
func (a *Agent) forgetIfDone(r *router) {
	if r.removed && r.fetches == 0 && a.routers[r.id] == r {
		delete(a.routers, r.id)
	}
}

// unattached lists the routers whose share of an external network is not known yet.
func (a *Agent) unattached() (ids []neutron.ID) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	for id, r := range a.routers {
		if !r.attached {
			ids = append(ids, id)
		}
	}
	return ids
}

// view is a router at one moment. Its parts never change.
type view struct {
	*router
	answer   *answer
	fetchErr error
	planned  *plan.Router
	statuses map[neutron.ID]neutron.FloatingIPStatus
}

func (a *Agent) view(r *router) view {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	return view{r, r.answer, r.fetchErr, r.planned, r.statuses}
}

// views lists all routers, in order.
func (a *Agent) views() []view {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	views := make([]view, 0, len(a.routers))
	for _, id := range slices.Sorted(maps.Keys(a.routers)) {
		r := a.routers[id]
		views = append(views, view{r, r.answer, r.fetchErr, r.planned, r.statuses})
	}
	return views
}
