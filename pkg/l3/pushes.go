package l3

import (
	"maps"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/neutron"
)

// pushes are the extensions' objects that the server has lately sent. It sends some before it commits them, so a push
// outranks the answers that follow it, but only for a while: the server may roll the change back.
type pushes struct {
	// trust is how long a push outranks answers. If they still disagree, the router is fetched again then, and a
	// last time after lastLook, in case the commit was slower still.
	trust, lastLook time.Duration
	// byRouter has the latest push of each object.
	byRouter map[neutron.ID]map[neutron.ID]*push
}

type push struct {
	// object is nil if it was deleted.
	object neutron.RouterObject
	at     time.Time
	// confirmed is set while the latest answer agrees.
	confirmed bool
}

func newPushes() pushes {
	return pushes{trust: 30 * time.Second, lastLook: 5 * time.Minute, byRouter: map[neutron.ID]map[neutron.ID]*push{}}
}

// objectChanged also notes the pushes of other hosts' routers, one of which may be about to come here.
func (a *Agent) objectChanged(notice neutron.RouterObjectChanged) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	if notice.RouterID != "" {
		a.notePush(notice.RouterID, notice.ID, notice.Object)
		return
	}
	// A router with a fetch in flight may turn out to use the shared object.
	for id, r := range a.routers {
		if r.fetches > 0 || r.answer != nil && r.answer.objects[notice.ID] != nil {
			a.notePush(id, notice.ID, notice.Object)
		}
	}
}

// notePush applies a push without waiting for the server. The fetch is for what changed with the object, such as a
// floating IP that gained its first port forwarding. It needs Agent.mutex.
func (a *Agent) notePush(router, id neutron.ID, object neutron.RouterObject) {
	// Two of the server's workers can push out of order, and the id of a deleted object is never used again.
	if last := a.pushes.byRouter[router][id]; object == nil || last == nil || last.object != nil || time.Since(last.at) > a.pushes.trust {
		a.keepPush(router, id, &push{object: object, at: time.Now()})
	}
	r := a.routers[router]
	if r == nil {
		return
	}
	if r.wanted() != nil {
		r.answer = a.withPushes(*r.answer)
		a.applies.Add(router, queue.Live)
	}
	a.liveFetches.Add(router, queue.Live)
}

func (a *Agent) keepPush(router, id neutron.ID, latest *push) {
	if a.pushes.byRouter[router] == nil {
		a.pushes.byRouter[router] = map[neutron.ID]*push{}
	}
	a.pushes.byRouter[router][id] = latest
	panics.AfterFunc(a.pushes.trust, "the check of a push", func() { a.checkPush(router, id, latest, false) })
	panics.AfterFunc(a.pushes.lastLook, "the last check of a push", func() { a.checkPush(router, id, latest, true) })
}

func (a *Agent) checkPush(router, id neutron.ID, checked *push, forget bool) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	own := a.pushes.byRouter[router]
	if own[id] != checked {
		return
	}
	if !checked.confirmed && a.routers[router] != nil {
		a.liveFetches.Add(router, queue.Live)
	}
	if forget {
		delete(own, id)
	}
	if len(own) == 0 {
		delete(a.pushes.byRouter, router)
	}
}

// withPushes lays the pushes over an answer, and makes its additions. It needs Agent.mutex.
func (a *Agent) withPushes(fetched answer) *answer {
	if fetched.router == nil {
		return &fetched
	}
	fetched.objects = maps.Clone(fetched.objects)
	for id, pushed := range a.pushes.byRouter[fetched.router.ID] {
		switch {
		case fetched.askedAt.After(pushed.at.Add(a.pushes.trust)):
		case pushed.object == nil:
			delete(fetched.objects, id)
		default:
			fetched.objects[id] = pushed.object
		}
	}
	fetched.additions = a.options.Extensions.Parts(fetched.router, fetched.objects)
	return &fetched
}

// confirmPushes compares the pushes with an answer as the server gave it. It needs Agent.mutex.
func (a *Agent) confirmPushes(router neutron.ID, fetched *answer) {
	for id, pushed := range a.pushes.byRouter[router] {
		pushed.confirmed = fetched.askedAt.After(pushed.at) && fetched.objects[id] == pushed.object
	}
}
