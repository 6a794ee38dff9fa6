package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Daemon is what the socket gives access to.
type Daemon interface {
	Status() Status
	Roles() []inspect.Role
	Resync() error
	ConfirmHost() error
	Drain(ctx context.Context) error
	Undrain(ctx context.Context) error
}

// ErrNotFound means that no role has the resource.
var ErrNotFound = errors.New("not on this host")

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
	route(mux, "GET /show", func(r *http.Request) (inspect.Detail, error) {
		return show(r.Context(), daemon, r.FormValue("kind"), r.FormValue("id"))
	})
	route(mux, "GET /diff", func(r *http.Request) ([]inspect.Difference, error) {
		differences := []inspect.Difference{}
		// Without this, a host that has never heard from the server would seem to be as the server wants.
		for _, reason := range daemon.Status().Unready() {
			differences = append(differences, inspect.Difference{Kind: "sync", Change: "this comparison may be out of date: " + reason})
		}
		for _, role := range daemon.Roles() {
			differences = append(differences, role.Diff(r.Context())...)
		}
		return differences, nil
	})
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
		case err != nil:
			http.Error(w, err.Error(), http.StatusConflict)
		default:
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(result)
		}
	})
}

// show joins the roles' accounts, since central and distributed DHCP may both serve one network.
func show(ctx context.Context, daemon Daemon, kind, prefix string) (whole inspect.Detail, _ error) {
	owners := map[neutron.ID][]inspect.Role{}
	for _, role := range daemon.Roles() {
		for _, resource := range role.Status().Resources {
			if resource.Kind == kind && strings.HasPrefix(string(resource.ID), strings.ToLower(prefix)) {
				owners[resource.ID] = append(owners[resource.ID], role)
			}
		}
	}
	if ids := slices.Sorted(maps.Keys(owners)); len(ids) > 1 {
		return whole, fmt.Errorf("%q fits %d %ss, such as %s and %s", prefix, len(ids), kind, ids[0], ids[1])
	}
	for id, roles := range owners {
		for _, role := range roles {
			if detail, found := role.Show(ctx, id); found && whole.ID == "" {
				whole = detail
			} else if found {
				whole.Interfaces = append(whole.Interfaces, detail.Interfaces...)
			}
		}
	}
	if whole.ID == "" {
		return whole, fmt.Errorf("%s %q is %w", kind, prefix, ErrNotFound)
	}
	return whole, nil
}

var idPrefix = regexp.MustCompile(`^[0-9a-f][0-9a-f-]{0,35}$`)

// ParseSubject tells an address, a MAC and the start of a port's ID apart.
func ParseSubject(text string) (inspect.Subject, error) {
	text = strings.ToLower(strings.TrimSpace(text))
	if address, err := netip.ParseAddr(text); err == nil {
		return inspect.Subject{Address: address.Unmap().WithZone("")}, nil
	}
	// Twelve digits with no separator could be a MAC, but not the start of an ID, which has a hyphen after eight.
	if mac, err := neutron.ParseMAC(text); err == nil {
		return inspect.Subject{MAC: mac}, nil
	}
	if idPrefix.MatchString(text) {
		return inspect.Subject{Port: text}, nil
	}
	return inspect.Subject{}, fmt.Errorf("%.64q is no IP address, MAC address or start of a port's ID", text)
}

func explain(ctx context.Context, daemon Daemon, text string) (explanation Explanation, _ error) {
	subject, err := ParseSubject(text)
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
