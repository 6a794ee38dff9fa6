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
	Status() Status
	Roles() []inspect.Role
	Resolve(ctx context.Context, query inspect.Query) (inspect.Target, error)
	Label(id neutron.ID) inspect.Label
	Resync() error
	ConfirmHost() error
	Drain(ctx context.Context) error
	Undrain(ctx context.Context) error
}

// ErrNotFound means that no role has the resource.
var ErrNotFound = inspect.ErrNotFound

// Explanation is the answer to `netagent explain`.
type Explanation struct {
	// Known is false if no role has heard of the subject.
	Known    bool              `json:"known"`
	Findings []inspect.Finding `json:"findings"`
}

// Handler answers a Client, and Go's profiler under /debug/pprof/.
func Handler(daemon Daemon) http.Handler {
	mux := http.NewServeMux()
	route(mux, "GET /status", func(*http.Request) (Status, error) { return daemon.Status(), nil })
	route(mux, "GET /resolve", func(r *http.Request) (inspect.Target, error) { return daemon.Resolve(r.Context(), QueryOf(r)) })
	route(mux, "GET /show", func(r *http.Request) (inspect.Detail, error) { return show(r.Context(), daemon, QueryOf(r)) })
	route(mux, "GET /diff", func(r *http.Request) ([]inspect.Difference, error) { return diff(r.Context(), daemon, QueryOf(r)) })
	route(mux, "GET /explain", func(r *http.Request) (Explanation, error) {
		return explain(r.Context(), daemon, r.FormValue("subject"))
	})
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
		case errors.Is(err, ErrNotFound):
			http.Error(w, err.Error(), http.StatusGone)
		case errors.Is(err, inspect.ErrAmbiguous):
			http.Error(w, err.Error(), http.StatusMultipleChoices)
		case err != nil:
			http.Error(w, err.Error(), http.StatusConflict)
		default:
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(result)
		}
	})
}

func explain(ctx context.Context, daemon Daemon, text string) (explanation Explanation, _ error) {
	subject, err := inspect.ParseSubject(text)
	if err != nil {
		return explanation, err
	}
	for _, role := range daemon.Roles() {
		explanation.Findings = append(explanation.Findings, role.Explain(ctx, subject)...)
	}
	explanation.Known = len(explanation.Findings) > 0
	if !explanation.Known {
		explanation.Findings = []inspect.Finding{{Kind: "port", Text: text + " is unknown here: no port of this " +
			"host's networks and no floating IP of its routers has it, so it gets no answer from this host"}}
	}
	status := daemon.Status()
	if fault, faulty := status.sourceFault(); faulty {
		fault.Text += "; changes made since then have not reached this host"
		explanation.Findings = append(explanation.Findings, fault)
		return explanation, nil
	}
	for _, reason := range status.Unready() {
		explanation.Findings = append(explanation.Findings, inspect.Finding{Kind: "sync", Text: reason})
	}
	return explanation, nil
}
