package monitor

import (
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"

	"netagent/pkg/guest"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

// table holds the endpoints that are wanted, and those that were inherited.
type table struct {
	mu          sync.Mutex
	byNamespace map[string][]*entry
}

type entry struct {
	key guest.Key
	// wanted is nil for an inherited endpoint that no role has claimed. It lacks its Ports. Reading needs no lock.
	wanted atomic.Pointer[Endpoint]
	spares *rate.Limiter

	// mu is held through each change, until the process has answered.
	mu      sync.Mutex
	removed bool
	ports   map[neutron.ID]*neutron.Port
	signs   []link.Sign
	sockets []socket.Bound
	// namespaceCookie is that of the sockets. It is zero while they are inherited and unchecked.
	namespaceCookie uint64
	// servedBy reads the sockets, unless it is nil or has ended. It has all that is wanted only if upToDate.
	servedBy *process
	upToDate bool
}

// find returns nil if there is no such endpoint.
func (t *table) find(key guest.Key) *entry {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.findLocked(key)
}

func (t *table) findLocked(key guest.Key) *entry {
	for _, e := range t.byNamespace[key.Namespace] {
		if e.key == key {
			return e
		}
	}
	return nil
}

// lock returns the key's entry, which may be a new and empty one.
func (t *table) lock(key guest.Key) *entry {
	for {
		t.mu.Lock()
		e := t.findLocked(key)
		if e == nil {
			e = &entry{key: key, spares: rate.NewLimiter(sparesOnNetwork, sparesOnNetwork)}
			t.byNamespace[key.Namespace] = append(t.byNamespace[key.Namespace], e)
		}
		t.mu.Unlock()
		e.mu.Lock()
		if !e.removed {
			return e
		}
		e.mu.Unlock()
	}
}

// unlock removes an entry that is empty.
func (t *table) unlock(e *entry) {
	defer e.mu.Unlock()
	if e.wanted.Load() != nil || e.servedBy != nil || len(e.sockets) > 0 {
		return
	}
	e.removed = true
	t.mu.Lock()
	defer t.mu.Unlock()
	ns := e.key.Namespace
	t.byNamespace[ns] = slices.DeleteFunc(t.byNamespace[ns], func(other *entry) bool { return other == e })
	if len(t.byNamespace[ns]) == 0 {
		delete(t.byNamespace, ns)
	}
}

// each visits every entry in turn, with its lock held.
func (t *table) each(visit func(*entry)) {
	for _, key := range t.keys() {
		e := t.lock(key)
		visit(e)
		t.unlock(e)
	}
}

func (t *table) keys() (keys []guest.Key) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, entries := range t.byNamespace {
		for _, e := range entries {
			keys = append(keys, e.key)
		}
	}
	return keys
}

func (t *table) keysIn(ns string, service guest.Service) (keys []guest.Key) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.byNamespace[ns] {
		if e.key.Service == service {
			keys = append(keys, e.key)
		}
	}
	return keys
}

// clear forgets the endpoint, and closes the agent's hold on its sockets.
func (e *entry) clear() {
	closeSockets(e.sockets)
	e.sockets, e.ports, e.servedBy = nil, nil, nil
	e.wanted.Store(nil)
}

// closeSockets frees the ports at once, and waits for no packet socket.
func closeSockets(sockets []socket.Bound) {
	for _, bound := range sockets {
		if bound.Kind.ClosesSlowly() {
			go socket.Close(bound)
		} else {
			socket.Close(bound)
		}
	}
}
