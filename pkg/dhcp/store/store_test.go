package store

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"netagent/pkg/neutron"
)

var serial int

func newPort(network neutron.Network) neutron.Port {
	serial++
	return neutron.Port{ID: neutron.ID(fmt.Sprintf("%08x", serial)), NetworkID: network.ID, RevisionNumber: 1}
}

// interleaving is a server with one network, whose notices and answers reach a store late and in any order.
type interleaving struct {
	store     *Store
	network   neutron.Network
	scheduled bool
	ports     map[neutron.ID]neutron.Port
	// Scheduling notices keep their order. Port notices come from many API workers, and do not.
	scheduling  []bool
	portNotices []neutron.Notice
	fetches     []*fetch
	// gone holds the ports whose removal the store has heard of.
	gone map[neutron.ID]bool
}

// fetch is begun by the agent, read by the server and delivered, at three different times.
type fetch struct {
	began         Sequence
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
	p.MAC = neutron.MAC{5: byte(p.RevisionNumber)}
	w.ports[p.ID] = p
	if w.scheduled {
		w.portNotices = append(w.portNotices, neutron.PortChanged{Port: p})
	}
}

func (w *interleaving) hear(notice neutron.Notice) {
	switch notice := notice.(type) {
	case neutron.PortChanged:
		w.store.PutPort(&notice.Port)
	case neutron.PortRemoved:
		w.gone[notice.ID] = true
		w.store.RemovePort(notice.NetworkID, notice.ID)
	}
}

func (w *interleaving) hearScheduling() {
	if w.scheduling[0] {
		w.store.Schedule(w.network.ID)
	} else {
		w.store.Unschedule(w.network.ID, w.store.Now())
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
		w.store.Merge(f.answer, f.began)
	case f.scheduledThen:
		w.store.MergeSync(neutron.Batch[neutron.Network]{Items: []neutron.Network{f.answer}}, f.began, nil)
		w.store.EndSync()
	default:
		w.store.MergeSync(neutron.Batch[neutron.Network]{}, f.began, nil)
		w.store.EndSync()
	}
}

func (w *interleaving) actions() map[string]func(*rapid.T) {
	anyPort := func(t *rapid.T) neutron.Port { return w.ports[pick(t, new(slices.Sorted(maps.Keys(w.ports))))] }
	return map[string]func(*rapid.T){
		"create": func(*rapid.T) { w.change(newPort(w.network)) },
		"update": func(t *rapid.T) { w.change(anyPort(t)) },
		"delete": func(t *rapid.T) {
			id := anyPort(t).ID
			delete(w.ports, id)
			if w.scheduled || slices.ContainsFunc(w.portNotices, func(n neutron.Notice) bool {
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
		"fetch": func(*rapid.T) { w.fetches = append(w.fetches, &fetch{began: w.store.Now()}) },
		"sync": func(t *rapid.T) {
			if w.store.syncing {
				t.Skip()
			}
			w.fetches = append(w.fetches, &fetch{began: w.store.BeginSync(), full: true})
		},
		"advance": func(t *rapid.T) { w.advance(pick(t, &w.fetches)) },
		"": func(t *rapid.T) {
			for id := range w.gone {
				if w.store.Port(w.network.ID, id).Port != nil {
					t.Fatalf("the deleted port %s is back", id)
				}
			}
		},
	}
}

// seed makes a property test the same in each run, unless -rapid.seed is given.
func seed(t *testing.T, checks string) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		if err := errors.Join(seed.Value.Set("1"), flag.Set("rapid.checks", checks)); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = seed.Value.Set("0") })
	}
}

func TestNoticesAndAnswersInAnyOrder(t *testing.T) {
	seed(t, "6000")
	rapid.Check(t, func(t *rapid.T) {
		w := &interleaving{
			store: New(), network: neutron.Network{ID: "network"}, scheduled: true,
			ports: map[neutron.ID]neutron.Port{}, gone: map[neutron.ID]bool{},
		}
		// The server schedules a network without a notice when it is asked for a full sync.
		w.fetches = []*fetch{{began: w.store.BeginSync(), full: true}}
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
		n := w.store.networks[w.network.ID]
		if believed := n != nil && n.scheduled; believed != w.scheduled {
			t.Fatalf("the network counts as scheduled: %v, want %v", believed, w.scheduled)
		} else if !believed {
			return
		}
		// The agent fetches only where the store asks it to.
		if w.store.View(w.network.ID).Outdated {
			w.advance(&fetch{began: w.store.Now()})
			w.advance(w.fetches[0])
		}
		if len(n.ports) != len(w.ports) || !w.store.View(w.network.ID).Confirmed() {
			t.Fatalf("the store has %d ports, want %d", len(n.ports), len(w.ports))
		}
		for id, want := range w.ports {
			if got := n.ports[id]; got == nil || got.MAC != want.MAC {
				t.Fatalf("port %s is %+v, want %+v", id, got, want)
			}
		}
	})
}

func TestPortComesBackUnderItsOldID(t *testing.T) {
	r := New()
	network := neutron.Network{ID: "network"}
	p := newPort(network)
	network.Ports = []neutron.Port{p}
	r.Schedule(network.ID)
	r.RemovePort(network.ID, p.ID)
	if !r.PutPort(&p).NeedsFetch {
		t.Fatal("the notice of a removed port asks for no fetch")
	}
	r.Merge(network, r.Now())
	if r.Port(network.ID, p.ID).Port == nil {
		t.Fatal("the port is missing")
	}
}

func TestChangeDuringAReportIsReportedAgain(t *testing.T) {
	r := New()
	network := neutron.Network{ID: "network"}
	p := newPort(network)
	r.Schedule(network.ID)
	r.Merge(network, r.Now())
	r.PutPort(&p)
	told := r.Port(network.ID, p.ID)
	r.PutPort(new(p))
	r.MarkReported(network.ID, told)
	if r.Port(network.ID, p.ID).Reported {
		t.Fatal("the changed port counts as reported")
	}
}
