package ext

import (
	"context"
	"log/slog"

	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// Role is what the router role lends its extensions.
type Role struct {
	HostName string
	Logger   *slog.Logger
	Store    *state.Store
	Host     *netutil.Host
	Guests   *monitor.Monitor
	Routers  Routers
}

// Router is one that belongs on this host. Nothing that it points to may be changed.
type Router struct {
	*neutron.Router
	Objects Objects
	// Plan is the latest, and is nil before the first apply.
	Plan *plan.Router
}

// Routers are the role's. The methods return at once, and may be called from any goroutine.
type Routers interface {
	// All lists those that the server has described.
	All() []Router
	// Apply plans and applies a router again, without the server.
	Apply(router neutron.ID)
	// Push lays an object, or with nil its absence, over the server's answers for a while, since the server sends some
	// news before it commits them. It then applies the router, and fetches it.
	Push(router, id neutron.ID, object neutron.RouterObject)
}

// An extension that does more than add to plans also implements some of these.
type (
	// Attacher is given the role before any other call. It starts nothing.
	Attacher interface{ Attach(Role) }

	// Listener hears every notice, from several goroutines, and returns at once.
	Listener interface{ Notify(neutron.Notice) }

	// Runner works until ctx ends, as an outbox or a poll does. It is run again after a panic.
	Runner interface{ Run(ctx context.Context) }

	// Applier does what a plan cannot hold, such as a child process or a status. It is called by whoever has the
	// router's key, never waits for the server, and bounds its other waits. After an error the router is tried again.
	Applier interface {
		// Apply follows the kernel and keepalived, whether they failed or not.
		Apply(ctx context.Context, applied Applied) ([]spec.Change, error)
		// Remove comes before the router's namespaces go, and needs no memory of the router.
		Remove(ctx context.Context, router neutron.ID) ([]spec.Change, error)
	}

	// Closer hears of a router that stays as it is because something on the host cannot be read. The plan is a draft
	// that must not be applied. It is called as an Applier is.
	Closer interface {
		FailClosed(ctx context.Context, draft Router, cause error) ([]spec.Change, error)
	}

	// Inspector tells operators of a router's services. It reads memory only.
	Inspector interface {
		Services(Router) []inspect.Service
	}

	// Counter counts how a service's work ends, for the metrics. It reads memory only.
	Counter interface{ Outcomes() []inspect.Outcome }

	// Differ lists what Apply would change, and changes nothing. Router.Plan is set.
	Differ interface {
		Diff(ctx context.Context, router Router) ([]spec.Change, error)
	}
)

// Applied is a router whose plan has just been written.
type Applied struct {
	Router
	// Standby is set where this host has a part in the router's election, and does not hold it.
	Standby bool
	// Changes are what was written, and Err is why some of the plan was not.
	Changes []spec.Change
	Err     error
}
