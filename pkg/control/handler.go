package control

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/pprof"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Daemon is what the socket gives access to.
type Daemon interface {
	Observed
	Status() Status
	Roles() []inspect.Role
	Resolve(ctx context.Context, query inspect.Query) (inspect.Target, error)
	Label(id neutron.ID) inspect.Label
	Explain(ctx context.Context, question inspect.Question) (inspect.Explanation, error)
	Resync() error
	ConfirmHost() error
	Drain(ctx context.Context) error
	Undrain(ctx context.Context) error
}

// Handler answers a Client, and Go's profiler under /debug/pprof/.
func Handler(daemon Daemon) http.Handler {
	mux := http.NewServeMux()
	route(mux, "GET /status", func(*http.Request) (Status, error) { return Examine(daemon), nil })
	observingRoutes(mux, daemon)
	route(mux, "GET /resolve", func(r *http.Request) (inspect.Target, error) { return daemon.Resolve(r.Context(), QueryOf(r)) })
	route(mux, "GET /show", func(r *http.Request) (inspect.Detail, error) { return show(r.Context(), daemon, QueryOf(r)) })
	route(mux, "GET /diff", func(r *http.Request) ([]inspect.Difference, error) { return diff(r.Context(), daemon, QueryOf(r)) })
	route(mux, "GET /explain", func(r *http.Request) (inspect.Explanation, error) { return explain(r, daemon) })
	route(mux, "POST /resync", func(*http.Request) (done struct{}, _ error) { return done, daemon.Resync() })
	route(mux, "POST /confirm-host", func(*http.Request) (done struct{}, _ error) { return done, daemon.ConfirmHost() })
	route(mux, "POST /drain", func(r *http.Request) (done struct{}, _ error) { return done, daemon.Drain(r.Context()) })
	route(mux, "POST /undrain", func(r *http.Request) (done struct{}, _ error) { return done, daemon.Undrain(r.Context()) })
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	return mux
}

func route[T any](mux *http.ServeMux, pattern string, handle func(*http.Request) (T, error)) {
	mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		switch result, err := handle(r); {
		case errors.Is(err, inspect.ErrNotFound):
			http.Error(w, err.Error(), http.StatusGone)
		case errors.Is(err, inspect.ErrAmbiguous):
			http.Error(w, err.Error(), http.StatusMultipleChoices)
		case errors.Is(err, inspect.ErrBadQuestion):
			http.Error(w, err.Error(), http.StatusBadRequest)
		case err != nil:
			http.Error(w, err.Error(), http.StatusConflict)
		default:
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(result)
		}
	})
}
