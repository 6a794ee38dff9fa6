package server

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"netagent/pkg/guest"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/socket"
)

// service is an endpoint's servers.
type service interface {
	update(link.Change) error
	// stop returns once the sockets are no longer read. Unless it is nil, finished is closed when all is answered.
	stop(link.Ending) (finished <-chan struct{})
}

// table holds the endpoints.
type table struct {
	mu      sync.Mutex
	entries map[guest.Key]*entry
	// finishing are the endpoints that have stopped, and still have requests.
	finishing []<-chan struct{}
}

type entry struct {
	signs atomic.Pointer[[]link.Sign]

	mu sync.Mutex
	// service is nil once the endpoint has stopped. It has descriptors of its own, and sockets are for the next agent.
	service service
	sockets []socket.Bound
}

func (t *table) start(starting link.Starting, start func(link.Change, []socket.Bound) (service, error)) error {
	if len(starting.FDs) != len(starting.Bindings) {
		link.CloseFDs(starting.FDs...)
		return fmt.Errorf("%d of %d sockets have arrived: is the process out of descriptors?", len(starting.FDs), len(starting.Bindings))
	}
	t.stop(starting.Key, link.Finish)
	added := new(entry)
	added.signs.Store(&starting.Signs)
	for i, binding := range starting.Bindings {
		added.sockets = append(added.sockets, socket.Bound{Binding: binding, FD: starting.FDs[i]})
	}
	copies, err := duplicate(added.sockets)
	if err == nil {
		added.service, err = start(starting.Change, copies)
	}
	if err != nil {
		socket.Close(added.sockets...)
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entries[starting.Key] = added
	return nil
}

func duplicate(sockets []socket.Bound) (copies []socket.Bound, _ error) {
	for _, bound := range sockets {
		fd, err := unix.FcntlInt(uintptr(bound.FD), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			socket.Close(copies...)
			return nil, err
		}
		copies = append(copies, socket.Bound{Binding: bound.Binding, FD: fd})
	}
	return copies, nil
}

// use runs work on an endpoint, with its lock held.
func (t *table) use(key guest.Key, work func(*entry) error) error {
	t.mu.Lock()
	e := t.entries[key]
	t.mu.Unlock()
	if e != nil {
		e.mu.Lock()
		defer e.mu.Unlock()
	}
	if e == nil || e.service == nil {
		return fmt.Errorf("%s is not served", key)
	}
	return work(e)
}

func (t *table) keys() []guest.Key {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.SortedFunc(maps.Keys(t.entries), func(a, b guest.Key) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Device, b.Device), cmp.Compare(a.Service, b.Service))
	})
}

func (t *table) update(change link.Change) error {
	return t.use(change.Key, func(e *entry) error {
		e.signs.Store(&change.Signs)
		return e.service.update(change)
	})
}

func (t *table) stop(key guest.Key, ending link.Ending) { socket.Close(t.remove(key, ending)...) }

// remove returns the endpoint's sockets, still open.
func (t *table) remove(key guest.Key, ending link.Ending) (sockets []socket.Bound) {
	_ = t.use(key, func(e *entry) error {
		finished := e.service.stop(ending)
		e.service, sockets = nil, e.sockets
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.entries, key)
		t.finishing = slices.DeleteFunc(append(t.finishing, finished), isOver)
		return nil
	})
	return sockets
}

func isOver(finished <-chan struct{}) bool {
	select {
	case <-finished:
		return true
	default:
		return finished == nil
	}
}

// close frees the ports first, since a stock agent may be about to bind them.
func (t *table) close() {
	var slow []socket.Bound
	for _, key := range t.keys() {
		for _, bound := range t.remove(key, link.Close) {
			if bound.Kind.ClosesSlowly() {
				slow = append(slow, bound)
			} else {
				socket.Close(bound)
			}
		}
	}
	var closing sync.WaitGroup
	for _, bound := range slow {
		closing.Go(func() { socket.Close(bound) })
	}
	closing.Wait()
}

// await waits for the requests of the endpoints that have stopped, and reports whether no endpoint is left.
func (t *table) await(timeout time.Duration) (empty bool) {
	t.mu.Lock()
	finishing := slices.Clone(t.finishing)
	t.mu.Unlock()
	deadline := time.Now().Add(timeout)
	for _, finished := range finishing {
		select {
		case <-finished:
		case <-time.After(time.Until(deadline)):
		}
	}
	return len(t.keys()) == 0
}

// agentLeft ends the endpoints that cannot make way by themselves, and has the others mind that their data ages.
func (t *table) agentLeft() {
	for _, key := range t.keys() {
		lasts := true
		_ = t.use(key, func(e *entry) error {
			lasts = len(*e.signs.Load()) > 0
			if served, isNetwork := e.service.(*network); isNetwork {
				served.doubt()
			}
			return nil
		})
		if !lasts {
			t.stop(key, link.Finish)
		}
	}
}

func (t *table) findSign(seen link.Sign) (_ link.Sign, found bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.entries {
		for _, sign := range *e.signs.Load() {
			if sign.Watch == seen.Watch && sign.Name == seen.Name {
				return sign, true
			}
		}
	}
	return link.Sign{}, false
}

// held answers link.Sockets. It leaves out the endpoints that end with their agent, so that their ending moves no other's place.
func (t *table) held(from int) (held link.Held, err error) {
	const enoughFiles = link.MaxFiles / 2
	for _, key := range t.keys() {
		_ = t.use(key, func(e *entry) error {
			if len(*e.signs.Load()) == 0 {
				return nil
			}
			from--
			if from >= 0 {
				return nil
			}
			var copies []socket.Bound
			copies, err = duplicate(e.sockets)
			listed := link.HeldEndpoint{Key: key}
			for _, bound := range copies {
				listed.Bindings = append(listed.Bindings, bound.Binding)
				held.FDs = append(held.FDs, bound.FD)
			}
			held.Endpoints = append(held.Endpoints, listed)
			return nil
		})
		if err != nil {
			link.CloseFDs(held.FDs...)
			return link.Held{}, err
		}
		if len(held.FDs) >= enoughFiles {
			break
		}
	}
	return held, nil
}

func (t *table) explain(client link.Client) (explanation link.Explanation, err error) {
	err = t.use(client.Key, func(e *entry) error {
		if served, isNetwork := e.service.(*network); isNetwork {
			explanation = link.Explanation{Heard: served.dhcp.Heard(client.MAC), Findings: served.dhcp.Explain(client.MAC)}
		}
		return nil
	})
	return explanation, err
}
