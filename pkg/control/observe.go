package control

import (
	"context"
	"errors"
	"net/http"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Observed is what a Daemon tells the commands that watch it.
type Observed interface {
	// Health asks what guests depend on. That takes over a second if something does not answer.
	Health() []inspect.Check
	Layouts() []inspect.Layout
	// Guests lists the ports that the roles know.
	Guests() []inspect.Target
	// Account is the settings and the logs, without secrets.
	Account(ctx context.Context) []inspect.Document
}

// Examine is the daemon's status with its health.
func Examine(daemon Daemon) Status {
	status := daemon.Status()
	status.Health = daemon.Health()
	return status
}

func observingRoutes(mux *http.ServeMux, daemon Daemon) {
	route(mux, "GET /layouts", func(*http.Request) ([]inspect.Layout, error) { return daemon.Layouts(), nil })
	route(mux, "GET /guests", func(*http.Request) ([]inspect.Target, error) { return daemon.Guests(), nil })
	route(mux, "GET /account", func(r *http.Request) ([]inspect.Document, error) { return daemon.Account(r.Context()), nil })
	route(mux, "GET /resources", func(*http.Request) (resources []inspect.Resource, _ error) {
		listed := map[neutron.ID]bool{}
		for _, role := range daemon.Roles() {
			for _, resource := range role.Status().Resources {
				if !listed[resource.ID] {
					resources = append(resources, resource)
				}
				listed[resource.ID] = true
			}
		}
		return resources, nil
	})
}

// Clients are a host's daemons. There are several where each role has its own.
type Clients []Client

func joined[T any](ctx context.Context, clients Clients, target string) (all []T, _ error) {
	for _, c := range clients {
		listed, err := call[[]T](ctx, c, http.MethodGet, target)
		if err != nil {
			return nil, err
		}
		all = append(all, listed...)
	}
	return all, nil
}

// Layouts asks where each router's and network's devices are.
func (c Clients) Layouts(ctx context.Context) ([]inspect.Layout, error) {
	return joined[inspect.Layout](ctx, c, "/layouts")
}

// Guests asks for every port that a daemon knows.
func (c Clients) Guests(ctx context.Context) ([]inspect.Target, error) {
	return joined[inspect.Target](ctx, c, "/guests")
}

// Resolve prefers a daemon that knows a guest's port to one that knows only its subnet.
func (c Clients) Resolve(ctx context.Context, query inspect.Query) (target inspect.Target, err error) {
	for _, daemon := range c {
		found, foundErr := daemon.Resolve(ctx, query)
		if found.ID != "" || foundErr != nil && !errors.Is(foundErr, inspect.ErrNotFound) {
			return found, foundErr
		}
		if target.Kind == "" {
			target, err = found, foundErr
		}
	}
	return target, err
}

// Account asks for the settings and the logs.
func (c Client) Account(ctx context.Context) ([]inspect.Document, error) {
	return call[[]inspect.Document](ctx, c, http.MethodGet, "/account")
}

// Resources asks for each router and network, without the wait that Status may have.
func (c Client) Resources(ctx context.Context) ([]inspect.Resource, error) {
	return call[[]inspect.Resource](ctx, c, http.MethodGet, "/resources")
}

// Reach only connects. The error may match ErrNoDaemon.
func (c Client) Reach(ctx context.Context) error {
	conn, err := c.dial(ctx, "", "")
	if err != nil {
		return err
	}
	return conn.Close()
}
