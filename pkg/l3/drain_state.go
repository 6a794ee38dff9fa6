package l3

import (
	"errors"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"

	"netagent/pkg/neutron"
)

// noPeerSet holds the routers that go on running on a drained host, because no peer has taken them.
type noPeerSet struct {
	mu  sync.Mutex
	ids map[neutron.ID]bool
	// saving keeps an older list from being written over a newer one.
	saving sync.Mutex
}

func (s *noPeerSet) has(id neutron.ID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ids[id]
}

func (s *noPeerSet) set(id neutron.ID, member bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ids == nil {
		s.ids = map[neutron.ID]bool{}
	}
	if member {
		s.ids[id] = true
	} else {
		delete(s.ids, id)
	}
}

func (s *noPeerSet) list() []neutron.ID {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.ids))
}

// drainedFile exists while the host is drained, and lists the routers with no peer. Unlike saved state, it outlives
// a reboot.
func (a *Agent) drainedFile() string { return a.options.Store.Path("netagent", "drained") }

// staysOut reports whether a router is to take no part in elections here.
func (a *Agent) staysOut(id neutron.ID) bool { return a.drained.Load() && !a.life.noPeer.has(id) }

func (a *Agent) loadDrained() {
	text, err := a.options.Store.ReadFile(a.drainedFile())
	if errors.Is(err, fs.ErrNotExist) {
		return
	} else if err != nil {
		// To stay out could leave a router with no host.
		a.log.Error("cannot tell whether this host is drained, so it takes part in elections", "error", err)
		return
	}
	for word := range strings.FieldsSeq(string(text)) {
		if id, err := neutron.ParseID(word); err == nil {
			a.life.noPeer.set(id, true)
		}
	}
	a.drained.Store(true)
	a.log.Warn("this host is drained: its HA routers stay out of elections until `netagent undrain`", "except", a.life.noPeer.list())
}

func (a *Agent) saveDrained() error {
	a.life.noPeer.saving.Lock()
	defer a.life.noPeer.saving.Unlock()
	if !a.drained.Load() {
		return a.options.Store.RemoveAll(a.drainedFile())
	}
	var text []byte
	for _, id := range a.life.noPeer.list() {
		text = append(text, id+"\n"...)
	}
	return a.options.Store.WriteFile(a.drainedFile(), text, 0o644)
}

// forgetNoPeer keeps a router that has left from running here if it returns.
func (a *Agent) forgetNoPeer(id neutron.ID) {
	if a.life.noPeer.has(id) {
		a.life.noPeer.set(id, false)
		_ = a.saveDrained() // the store tells of its disk
	}
}
