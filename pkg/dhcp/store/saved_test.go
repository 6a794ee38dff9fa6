package store

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
	"netagent/pkg/state"
)

const savedID = neutron.ID("00000000-0000-4000-8000-000000000001")

// saving is an agent's store and saver, beside a twin store that hears the same and is only ever read whole.
type saving struct {
	statePath   string
	store, twin *Store
	saver       *reconcile.Saver[SavedNetwork]
	ports       map[neutron.ID]neutron.Port
}

func (s *saving) files(t *rapid.T) *state.Store {
	files, err := state.Open(s.statePath, "host", slog.Default())
	if err != nil {
		t.Fatal(err)
	}
	return files
}

func (s *saving) start(t *rapid.T) {
	files := s.files(t)
	s.store, s.twin = New(), New()
	s.saver = reconcile.NewJournalSaver(files, "networks", slog.Default(), s.store.Saved, s.store.Unsaved)
	if saved, found := state.Load[SavedNetwork](files, "networks")[savedID]; found {
		s.both(func(store *Store) { store.Restore(saved) })
		s.saver.Loaded(savedID, &saved)
	}
}

func (s *saving) both(change func(*Store)) {
	change(s.store)
	change(s.twin)
	s.saver.Touch(savedID)
}

func (s *saving) put(t *rapid.T, p neutron.Port) {
	p.RevisionNumber++
	p.MAC = neutron.MAC{2, rapid.Byte().Draw(t, "MAC")}
	p.DeviceOwner = rapid.SampledFrom([]string{"compute:nova", neutron.OwnerDHCP}).Draw(t, "owner")
	// Long names fill the journal.
	p.Name = strings.Repeat("n", rapid.IntRange(0, 3).Draw(t, "name")*2000)
	s.ports[p.ID] = p
	s.both(func(store *Store) { store.PutPort(&p) })
}

func (s *saving) fetch() {
	s.both(func(store *Store) {
		store.Schedule(savedID)
		store.Merge(neutron.Network{ID: savedID, Ports: slices.Collect(maps.Values(s.ports))}, store.Now())
	})
}

func (s *saving) path() string {
	return s.statePath + "/netagent/networks/" + string(savedID) + ".json"
}

func (s *saving) flushAndCompare(t *rapid.T) {
	s.saver.Flush()
	want, _ := s.twin.Saved(savedID)
	got, found := state.Load[SavedNetwork](s.files(t), "networks")[savedID]
	if found != (want != nil) {
		t.Fatalf("a file is found: %v", found)
	} else if diff := cmp.Diff(want, &got); found && diff != "" {
		t.Fatal(diff)
	}
}

func (s *saving) actions() map[string]func(*rapid.T) {
	anyPort := func(t *rapid.T) neutron.Port { return s.ports[pick(t, new(slices.Sorted(maps.Keys(s.ports))))] }
	create := func(t *rapid.T) {
		s.put(t, neutron.Port{ID: savedID[:28] + newPort(neutron.Network{}).ID, NetworkID: savedID})
	}
	return map[string]func(*rapid.T){
		"create": create,
		"update": func(t *rapid.T) { s.put(t, anyPort(t)) },
		"delete": func(t *rapid.T) {
			id := anyPort(t).ID
			delete(s.ports, id)
			s.both(func(store *Store) { store.RemovePort(savedID, id) })
		},
		"report": func(t *rapid.T) {
			id := anyPort(t).ID
			s.both(func(store *Store) {
				if p := store.Port(savedID, id); p.Port != nil {
					store.MarkReported(savedID, p)
				}
			})
		},
		"create and save": func(t *rapid.T) { create(t); s.flushAndCompare(t) },
		"save":            s.flushAndCompare,
		"mishap": func(t *rapid.T) {
			switch rapid.SampledFrom([]string{"fetch", "move", "crash", "exit"}).Draw(t, "mishap") {
			case "fetch":
				s.fetch()
			case "move":
				s.both(func(store *Store) { store.Unschedule(savedID, store.Now()) })
				s.flushAndCompare(t)
				s.fetch()
			case "crash":
				text, _ := os.ReadFile(s.path())
				if journal := len(text) - bytes.IndexByte(text, '\n') - 1; journal > 0 {
					_ = os.Truncate(s.path(), int64(len(text)-rapid.IntRange(0, journal).Draw(t, "torn")))
				}
				s.start(t)
				if !s.store.Has(savedID) {
					s.fetch()
				}
			case "exit":
				s.flushAndCompare(t)
				s.saver.Compact()
				if text, _ := os.ReadFile(s.path()); !json.Valid(text) {
					t.Fatalf("the first release cannot read %s", text)
				}
				s.start(t)
			}
		},
		"": func(t *rapid.T) {
			var want []neutron.Port
			for _, p := range s.store.Ports(savedID) {
				if IsServicePort(p) {
					want = append(want, *p)
				}
			}
			slices.SortFunc(want, func(a, b neutron.Port) int { return strings.Compare(string(a.ID), string(b.ID)) })
			if diff := cmp.Diff(want, s.store.View(savedID).ServicePorts); diff != "" {
				t.Fatal(diff)
			}
		},
	}
}

func TestAppendedChangesEqualAWholeRecord(t *testing.T) {
	seed(t, "60")
	folder := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		if err := os.RemoveAll(folder); err != nil {
			t.Fatal(err)
		}
		s := &saving{statePath: folder, ports: map[neutron.ID]neutron.Port{}}
		s.start(t)
		s.fetch()
		t.Repeat(s.actions())
		s.flushAndCompare(t)
	})
}
