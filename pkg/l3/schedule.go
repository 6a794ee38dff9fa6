package l3

import (
	"maps"
	"sync"
	"time"

	"netagent/pkg/neutron"
)

// schedule is the latest word on which routers are scheduled to this host.
//
// On a host that runs distributed routers, the server's answer is no proof of that: asked by id, it returns any
// router that has a machine or a DHCP port here, and binds the router's ports to this host as it does so.
type schedule struct {
	mu       sync.Mutex
	byRouter map[neutron.ID]scheduling
}

type scheduling struct {
	here bool
	at   time.Time
}

func newSchedule() *schedule { return &schedule{byRouter: map[neutron.ID]scheduling{}} }

func (s *schedule) has(id neutron.ID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.byRouter[id].here
}

func (s *schedule) add(ids ...neutron.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range ids {
		s.byRouter[id] = scheduling{true, time.Now()}
	}
}

// remove remembers the removal while a listing is in flight, which may still name the router.
func (s *schedule) remove(id neutron.ID, listing bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if listing {
		s.byRouter[id] = scheduling{false, time.Now()}
	} else {
		delete(s.byRouter, id)
	}
}

// replace lets a listing overrule all notices that came before it was asked for.
func (s *schedule) replace(ids []neutron.ID, askedAt time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.byRouter, func(_ neutron.ID, last scheduling) bool { return last.at.Before(askedAt) })
	for _, id := range ids {
		if _, newer := s.byRouter[id]; !newer {
			s.byRouter[id] = scheduling{true, askedAt}
		}
	}
}
