package socket

import (
	"os"
	"slices"
	"sync"

	"netagent/internal/panics"
)

// Closer is a server or a socket. Close returns once it answers nothing more, and may be called again.
type Closer interface{ Close() }

// Table holds servers by namespace and name, which is usually a device's. The calls that change one entry must not
// overlap. The zero Table is ready for use.
type Table[S Closer] struct {
	mu      sync.Mutex
	entries map[Namespace][]entry[S]
	closed  bool
}

type entry[S Closer] struct {
	name   string
	device Device
	server S
}

// Serve returns a device's server. It starts one if there is none, if the device was made anew, or if outdated, which may
// be nil, says so of the running one. If the device cannot be found, the running one is left alone.
func (t *Table[S]) Serve(ns Namespace, name string, outdated func(S) bool, start func(Device) (S, error)) (none S, _ error) {
	device, err := ns.Device(name)
	if err != nil {
		return none, err
	}
	if running, ok := t.find(ns, name); ok && running.device == device && (outdated == nil || !outdated(running.server)) {
		return running.server, nil
	}
	t.Stop(ns, name)
	server, err := start(device)
	if err != nil {
		return none, err
	}
	return server, t.add(ns, entry[S]{name, device, server})
}

// Add is for a server that follows its device by itself. The name must be free.
func (t *Table[S]) Add(ns Namespace, name string, server S) error {
	return t.add(ns, entry[S]{name: name, server: server})
}

func (t *Table[S]) add(ns Namespace, added entry[S]) error {
	t.mu.Lock()
	if t.closed {
		t.mu.Unlock()
		added.server.Close()
		return os.ErrClosed
	}
	defer t.mu.Unlock()
	if t.entries == nil {
		t.entries = map[Namespace][]entry[S]{}
	}
	t.entries[ns] = append(t.entries[ns], added)
	return nil
}

// Get returns the server of that name.
func (t *Table[S]) Get(ns Namespace, name string) (S, bool) {
	found, ok := t.find(ns, name)
	return found.server, ok
}

func (t *Table[S]) find(ns Namespace, name string) (entry[S], bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.entries[ns] {
		if e.name == name {
			return e, true
		}
	}
	return entry[S]{}, false
}

// RemoveOthers removes the namespace's servers that are not named, and returns them still running.
func (t *Table[S]) RemoveOthers(ns Namespace, names ...string) []S {
	return t.remove(ns, func(name string) bool { return !slices.Contains(names, name) })
}

func (t *Table[S]) remove(ns Namespace, unwanted func(name string) bool) (removed []S) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var kept []entry[S]
	for _, e := range t.entries[ns] {
		if unwanted(e.name) {
			removed = append(removed, e.server)
		} else {
			kept = append(kept, e)
		}
	}
	if len(kept) == 0 {
		delete(t.entries, ns)
	} else {
		t.entries[ns] = kept
	}
	return removed
}

// Stop closes the server of that name, if there is one.
func (t *Table[S]) Stop(ns Namespace, name string) {
	closeAll(t.remove(ns, func(other string) bool { return other == name }))
}

// StopOthers closes the namespace's servers that are not named.
func (t *Table[S]) StopOthers(ns Namespace, names ...string) { closeAll(t.RemoveOthers(ns, names...)) }

// Close closes every server, and any that is added later.
func (t *Table[S]) Close() {
	var servers []S
	t.mu.Lock()
	for _, entries := range t.entries {
		for _, e := range entries {
			servers = append(servers, e.server)
		}
	}
	t.entries = nil
	t.closed = true
	t.mu.Unlock()
	closeAll(servers)
}

// closeAll works in parallel, since the close of a packet socket takes 15 ms.
func closeAll[S Closer](servers []S) {
	var closing sync.WaitGroup
	for _, server := range servers {
		closing.Go(func() { panics.Log("closing a server", server.Close) })
	}
	closing.Wait()
}
