package l3

import (
	"maps"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/neutron"
)

// pushes are the extensions' objects that the server has lately sent. It sends some before it commits them, so a push
// outranks the answers that follow it, but only for a while: the server may roll the change back.
type pushes struct {
	node    *node
	routers *routerTable
	// trust is how long a push outranks answers. If they still disagree, the router is fetched again then, and a
	// last time after lastCheck, in case the commit was slower still.
	trust, lastCheck time.Duration

	// mu is also held to replace a router's answer, so that none misses a push.
	mu sync.Mutex
	// byRouter has the latest push of each object, also for other hosts' routers, one of which may be about to come.
	byRouter map[neutron.ID]map[neutron.ID]*push
}

type push struct {
	// object is nil if it was deleted.
	object neutron.RouterObject
	at     time.Time
	// confirmed is set while the latest answer agrees.
	confirmed bool
}

func newPushes(node *node, routers *routerTable) *pushes {
	return &pushes{
		node: node, routers: routers, trust: 30 * time.Second, lastCheck: 5 * time.Minute,
		byRouter: map[neutron.ID]map[neutron.ID]*push{},
	}
}

// note applies a push without waiting for the server. The fetch is for what changed with the object, such as a
// floating IP that gained its first port forwarding.
func (p *pushes) note(router, id neutron.ID, object neutron.RouterObject) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// Two of the server's workers can push out of order, and the id of a deleted object is never used again.
	last := p.byRouter[router][id]
	justDeleted := last != nil && last.object == nil && time.Since(last.at) <= p.trust
	if object == nil || !justDeleted {
		p.add(router, id, &push{object: object, at: time.Now()})
	}
	r := p.routers.find(router)
	if r == nil {
		return
	}
	if r.wanted() != nil {
		r.fetched.Store(p.overlay(*r.fetched.Load()))
		p.node.loop.Apply(router, queue.Live)
	}
	p.node.loop.Fetch(router, queue.Live)
}

func (p *pushes) add(router, id neutron.ID, latest *push) {
	if p.byRouter[router] == nil {
		p.byRouter[router] = map[neutron.ID]*push{}
	}
	p.byRouter[router][id] = latest
	panics.AfterFunc(p.trust, "the check of a push", func() { p.check(router, id, latest, false) })
	panics.AfterFunc(p.lastCheck, "the last check of a push", func() { p.check(router, id, latest, true) })
}

func (p *pushes) check(router, id neutron.ID, checked *push, forget bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	own := p.byRouter[router]
	if own[id] != checked {
		return
	}
	if !checked.confirmed && p.routers.find(router) != nil {
		p.node.loop.Fetch(router, queue.Live)
	}
	if forget {
		delete(own, id)
	}
	if len(own) == 0 {
		delete(p.byRouter, router)
	}
}

// keepAnswer gives a router the server's answer, with the pushes that outrank it.
func (p *pushes) keepAnswer(r *router, answer *fetched) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for id, pushed := range p.byRouter[r.id] {
		pushed.confirmed = answer.askedAt.After(pushed.at) && answer.objects[id] == pushed.object
	}
	if answer.router != nil {
		answer = p.overlay(*answer)
	}
	r.fetched.Store(answer)
}

func (p *pushes) overlay(answer fetched) *fetched {
	answer.objects = maps.Clone(answer.objects)
	for id, pushed := range p.byRouter[answer.router.ID] {
		switch {
		case answer.askedAt.After(pushed.at.Add(p.trust)):
		case pushed.object == nil:
			delete(answer.objects, id)
		default:
			answer.objects[id] = pushed.object
		}
	}
	return &answer
}
