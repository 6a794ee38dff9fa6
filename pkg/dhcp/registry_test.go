package dhcp

import (
	"flag"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"netagent/pkg/neutron"
)

// interleaving is a server with one network, whose notices and answers reach a registry late and in any order.
type interleaving struct {
	registry  *registry
	network   neutron.Network
	scheduled bool
	ports     map[neutron.ID]neutron.Port
	// Scheduling notices keep their order. Port notices come from many API workers, and do not.
	scheduling  []bool
	portNotices []neutron.Notice
	fetches     []*fetch
	// gone holds the ports whose removal the registry has heard of.
	gone map[neutron.ID]bool
}

// fetch is begun by the agent, read by the server and delivered, at three different times.
type fetch struct {
	began         moment
	full, read    bool
	scheduledThen bool
	answer        neutron.Network
}

func pick[T any](t *rapid.T, from *[]T) T {
	if len(*from) == 0 {
		t.Skip()
	}
	at := rapid.IntRange(0, len(*from)-1).Draw(t, "index")
	picked := (*from)[at]
	*from = slices.Delete(*from, at, at+1)
	return picked
}

func (w *interleaving) change(p neutron.Port) {
	p.RevisionNumber++
	p.MAC = newMAC()
	w.ports[p.ID] = p
	if w.scheduled {
		w.portNotices = append(w.portNotices, neutron.PortChanged{Port: p})
	}
}

func (w *interleaving) hear(notice neutron.Notice) {
	switch notice := notice.(type) {
	case neutron.PortChanged:
		w.registry.putPort(&notice.Port)
	case neutron.PortRemoved:
		w.gone[notice.ID] = true
		w.registry.removePort(notice.NetworkID, notice.ID)
	}
}

func (w *interleaving) hearScheduling() {
	if w.scheduling[0] {
		w.registry.schedule(w.network.ID)
	} else {
		w.registry.unschedule(w.network.ID, w.registry.now())
	}
	w.scheduling = w.scheduling[1:]
}

func (w *interleaving) advance(f *fetch) {
	switch {
	case !f.read:
		f.read, f.scheduledThen, f.answer = true, w.scheduled, w.network
		f.answer.Ports = slices.Collect(maps.Values(w.ports))
		w.fetches = append(w.fetches, f)
	case !f.full:
		w.registry.absorb(f.answer, f.began)
	case f.scheduledThen:
		w.registry.absorbSync(neutron.Batch[neutron.Network]{Items: []neutron.Network{f.answer}}, f.began, nil)
	default:
		w.registry.absorbSync(neutron.Batch[neutron.Network]{}, f.began, nil)
	}
}

func (w *interleaving) actions() map[string]func(*rapid.T) {
	anyPort := func(t *rapid.T) neutron.Port { return w.ports[pick(t, new(slices.Sorted(maps.Keys(w.ports))))] }
	return map[string]func(*rapid.T){
		"create": func(*rapid.T) { w.change(newPort(w.network)) },
		"update": func(t *rapid.T) { w.change(anyPort(t)) },
		"delete": func(t *rapid.T) {
			id := anyPort(t).ID
			if delete(w.ports, id); w.scheduled || slices.ContainsFunc(w.portNotices, func(n neutron.Notice) bool {
				changed, ok := n.(neutron.PortChanged)
				return ok && changed.Port.ID == id
			}) {
				w.portNotices = append(w.portNotices, neutron.PortRemoved{ID: id, NetworkID: w.network.ID})
			}
		},
		"move": func(*rapid.T) {
			w.scheduled = !w.scheduled
			w.scheduling = append(w.scheduling, w.scheduled)
		},
		"hear of a port": func(t *rapid.T) { w.hear(pick(t, &w.portNotices)) },
		"hear of a move": func(t *rapid.T) {
			if len(w.scheduling) == 0 {
				t.Skip()
			}
			w.hearScheduling()
		},
		"fetch": func(*rapid.T) { w.fetches = append(w.fetches, &fetch{began: w.registry.now()}) },
		"sync": func(t *rapid.T) {
			if w.registry.syncing {
				t.Skip()
			}
			w.fetches = append(w.fetches, &fetch{began: w.registry.beginSync(), full: true})
		},
		"advance": func(t *rapid.T) { w.advance(pick(t, &w.fetches)) },
		"": func(t *rapid.T) {
			for id := range w.gone {
				if w.registry.portOf(w.network.ID, id).Port != nil {
					t.Fatalf("the deleted port %s is back", id)
				}
			}
		},
	}
}

func TestNoticesAndAnswersInAnyOrder(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		check(t, seed.Value.Set("1"))
		check(t, flag.Set("rapid.checks", "6000"))
	}
	rapid.Check(t, func(t *rapid.T) {
		w := &interleaving{
			registry: newRegistry(), network: newNetwork("10.0.0.0/24"), scheduled: true,
			ports: map[neutron.ID]neutron.Port{}, gone: map[neutron.ID]bool{},
		}
		// The server schedules a network without a notice when it is asked for a full sync.
		w.fetches = []*fetch{{began: w.registry.beginSync(), full: true}}
		t.Repeat(w.actions())

		for len(w.scheduling) > 0 {
			w.hearScheduling()
		}
		for len(w.portNotices) > 0 {
			w.hear(pick(t, &w.portNotices))
		}
		for len(w.fetches) > 0 {
			w.advance(pick(t, &w.fetches))
		}
		n := w.registry.find(w.network.ID)
		if believed := n != nil && n.scheduled; believed != w.scheduled {
			t.Fatalf("the network counts as scheduled: %v, want %v", believed, w.scheduled)
		} else if !believed {
			return
		}
		// The agent fetches only where the registry asks it to.
		if w.registry.view(n).outdated {
			w.advance(&fetch{began: w.registry.now()})
			w.advance(w.fetches[0])
		}
		if len(n.ports) != len(w.ports) || !w.registry.view(n).confirmed() {
			t.Fatalf("the registry has %d ports, want %d", len(n.ports), len(w.ports))
		}
		for id, want := range w.ports {
			if got := n.ports[id]; got == nil || got.MAC != want.MAC {
				t.Fatalf("port %s is %+v, want %+v", id, got, want)
			}
		}
	})
}

func TestPortComesBackUnderItsOldID(t *testing.T) {
	r, network := newRegistry(), newNetwork("10.0.0.0/24")
	p := newPort(network, "10.0.0.5")
	network.Ports = []neutron.Port{p}
	r.schedule(network.ID)
	r.removePort(network.ID, p.ID)
	equal(t, "the doubt", r.putPort(&p).doubtful, true)
	r.absorb(network, r.now())
	equal(t, "the port's presence", r.portOf(network.ID, p.ID).Port != nil, true)
}

func TestChangeDuringADeclarationIsDeclaredAgain(t *testing.T) {
	r, network := newRegistry(), newNetwork("10.0.0.0/24")
	p := newPort(network, "10.0.0.5")
	r.schedule(network.ID)
	r.absorb(network, r.now())
	r.putPort(&p)
	told := r.portOf(network.ID, p.ID)
	r.putPort(new(p))
	r.markDeclared(network.ID, told)
	equal(t, "being declared", r.portOf(network.ID, p.ID).declared, false)
}
