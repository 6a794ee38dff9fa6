package reconcile

import (
	"context"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/logtest"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const (
	namedRouter  neutron.ID = "e0000000-0000-4000-8000-000000000000"
	namedNetwork neutron.ID = "a0000000-0000-4000-8000-000000000000"
)

// namingServer is out of reach while it has no name.
type namingServer struct {
	neutron.DirectoryServer
	name  atomic.Pointer[string]
	calls atomic.Int32
}

func (s *namingServer) NetworkNames(_ context.Context, ids []neutron.ID) ([]neutron.Network, error) {
	s.calls.Add(1)
	if s.name.Load() == nil {
		return nil, neutron.ErrTimeout
	}
	return []neutron.Network{{ID: ids[0], Name: *s.name.Load()}}, nil
}

func TestNamesFollowTheServerAndOutlastARestart(t *testing.T) {
	store, err := state.Open(t.TempDir(), "host", slog.Default())
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		var left atomic.Bool
		server, names := new(namingServer), NewNames()
		keeper := NameKeeper{Names: names, Server: server, Store: store, Path: store.Path("netagent", "names.json"), Logger: slog.Default()}
		keeper.Served = func() []neutron.ID {
			if left.Load() {
				return nil
			}
			return []neutron.ID{namedRouter}
		}
		restarted := keeper
		go keeper.Run(t.Context())
		expect := func(when, want string) {
			t.Helper()
			time.Sleep(time.Hour)
			restarted.Names = NewNames()
			restarted.Load()
			if now, saved := names.Of(namedNetwork).Name, restarted.Names.Of(namedNetwork).Name; now != want || saved != want {
				t.Errorf("%s the name is %q, and after a restart %q; want %q", when, now, saved, want)
			}
		}
		router := &neutron.Router{ID: namedRouter, Name: "edge", Interfaces: []neutron.RouterPort{{Port: neutron.Port{NetworkID: namedNetwork}}}}
		names.NoteRouter(router)
		expect("in an outage", "")
		server.name.Store(new("private"))
		expect("after an outage", "private")

		calls := server.calls.Load()
		names.NoteRouter(router)
		expect("after a repair", "private")
		if server.calls.Load() != calls {
			t.Error("a repair has asked the server")
		}
		server.name.Store(new("public"))
		names.Notify(neutron.NetworkChanged{ID: namedNetwork})
		expect("after a notice", "public")
		left.Store(true)
		names.NoteRemoval()
		expect("after the router left", "")
	})
}

func TestLogLinesCarryNamesAsText(t *testing.T) {
	var log logtest.Log
	names := NewNames()
	names.NoteRouter(&neutron.Router{ID: namedRouter, Name: "a\nlevel=ERROR \x1b", ProjectID: "red"})
	names.Logger(log.Logger()).Warn("one", "router", namedRouter)
	names.Logger(log.Logger()).With("router", namedRouter).Warn("two")
	if got := log.String(); strings.Count(got, `name="a�level=ERROR �" project=red`+"\n") != 2 {
		t.Error(got)
	}
}
