package metadata

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	guestmetadata "netagent/pkg/guest/metadata"
	"netagent/pkg/neutron"
)

// projects has a port on each network, which belongs to the project that the network's first letter names.
type projects struct{ down atomic.Bool }

func (p *projects) Ports(_ context.Context, filter neutron.PortFilter) ([]neutron.Port, error) {
	if p.down.Load() {
		return nil, errors.New("no reply")
	}
	return []neutron.Port{{ProjectID: string(filter.NetworkIDs[0][:1]), DeviceID: "vm"}}, nil
}

func askFrom(t *testing.T, s *Service, network neutron.ID, path string) {
	response := s.Ask(t.Context(), trialRequest(guestmetadata.Origin{Network: network}, nobodysAddress, path), func() {})
	if response.Body != nil {
		check(t, response.Body.Close())
	}
}

func expectHealth(ctx context.Context, t *testing.T, s *Service, ok bool, text string) {
	t.Helper()
	if checks := s.Health(ctx); len(checks) != 1 || checks[0].OK != ok || !strings.Contains(checks[0].Text, text) {
		t.Errorf("got %+v, want %t and %q", checks, ok, text)
	}
}

func withNova(t *testing.T, server *projects, nova http.HandlerFunc) *Service {
	listening := httptest.NewServer(nova)
	t.Cleanup(listening.Close)
	address := netip.MustParseAddrPort(listening.Listener.Addr().String())
	return New(Options{Server: server, Nova: Nova{Host: address.Addr().String(), Port: address.Port()}, Logger: slog.Default()})
}

func TestItTakesTwoProjectsToBlameANovaThatPassesTheTrial(t *testing.T) {
	server := new(projects)
	s := withNova(t, server, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/user-data" {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	askFrom(t, s, "a1", "/user-data")
	askFrom(t, s, "a2", "/user-data")
	expectHealth(t.Context(), t, s, true, "answers")
	askFrom(t, s, "b1", "/user-data")
	expectHealth(t.Context(), t, s, false, "several projects")
	askFrom(t, s, "b1", "/")
	expectHealth(t.Context(), t, s, true, "answers")

	server.down.Store(true)
	askFrom(t, s, "a1", "/")
	if last := s.LastHealth(); last[0].OK {
		t.Errorf("before any trial: %+v", last)
	}
	expectHealth(t.Context(), t, s, false, "neutron-server")
	server.down.Store(false)
	expectHealth(t.Context(), t, s, true, "answers")
}

func TestAHungNovaShowsBeforeTheTrialEnds(t *testing.T) {
	s := withNova(t, new(projects), func(http.ResponseWriter, *http.Request) { <-t.Context().Done() })
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	s.Ask(ctx, trialRequest(guestmetadata.Origin{Network: "a"}, nobodysAddress, "/"), func() {})
	expectHealth(ctx, t, s, false, "504")
}

func TestTheStockAgentIsTriedInTheGuestsName(t *testing.T) {
	socket := Socket{Path: filepath.Join(t.TempDir(), "proxy")}
	s := New(Options{Socket: socket, Logger: slog.Default()})
	askFrom(t, s, "a", "/user-data")
	expectHealth(t.Context(), t, s, false, socket.Path)

	listener, err := net.Listen("unix", socket.Path)
	check(t, err)
	stock := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/" || r.Header.Get(guestmetadata.HeaderNetwork) != "a" {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})}
	go func() { _ = stock.Serve(listener) }()
	defer stock.Close()
	askFrom(t, s, "a", "/user-data")
	expectHealth(t.Context(), t, s, true, "answers")

	askFrom(t, s, "b", "/")
	expectHealth(t.Context(), t, s, true, "answers")
	askFrom(t, s, "c", "/")
	expectHealth(t.Context(), t, s, false, "500")
}
