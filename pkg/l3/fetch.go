package l3

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// fetched is all that a router's plan needs from the server.
type fetched struct {
	askedAt time.Time
	// router is nil if it does not belong on this host.
	router *neutron.Router
	// objects are the extensions'.
	objects ext.Objects
	// agentGateway is this host's port on the external network of a distributed router, and gatewayPortErr is why the
	// server gave none.
	agentGateway   *neutron.RouterPort
	gatewayPortErr error
	// unusable are the floating IPs that cannot be planned, and are reported ERROR.
	unusable []neutron.FloatingIP
}

func (f *fetched) usesNetwork(network neutron.ID) bool {
	on := func(port *neutron.RouterPort) bool { return port != nil && port.NetworkID == network }
	return on(f.router.GatewayPort) || on(f.router.HAInterface) ||
		slices.ContainsFunc(f.router.Interfaces, func(port neutron.RouterPort) bool { return on(&port) })
}

// fetcher asks the server which routers belong here, and what they are.
type fetcher struct {
	*node
	routers  *routerTable
	schedule *schedule
	pushes   *pushes
}

func (f *fetcher) onHost(ctx context.Context) ([]neutron.ID, error) {
	namespaces, err := f.Host.Namespaces(ctx)
	if err != nil {
		return nil, err
	}
	f.dvr.Adopt(owners(namespaces, spec.FIPPrefix))
	return routersOf(namespaces), nil
}

// list names every router that is scheduled here, and every one that has left a trace here. The latter go, unless a
// notice has brought them back meanwhile.
func (f *fetcher) list(ctx context.Context, onHost []neutron.ID) (reconcile.Listing, error) {
	askedAt := time.Now()
	ids, err := f.Server.RouterIDs(ctx)
	if err != nil {
		return reconcile.Listing{}, fmt.Errorf("list routers: %w", err)
	}
	if len(ids) > 0 && !f.loop.Listed() && f.Mode.runsCentralRouters() && freshlyBooted() {
		// The server still calls our HA ports ACTIVE. keepalived would hear no peer on them, and take over.
		if err := f.Server.ResetHAPorts(ctx); err != nil && !errors.Is(err, neutron.ErrUnsupported) {
			return reconcile.Listing{}, fmt.Errorf("reset HA ports: %w", err)
		}
	}
	f.schedule.replace(ids, askedAt)
	for _, id := range slices.Concat(ids, onHost) {
		f.routers.enter(id).syncDue.Store(true)
	}
	return reconcile.Listing{Fetch: idsOf(f.routers.sorted())}, nil
}

// freshlyBooted takes a host without any router namespace for one that has just booted.
func freshlyBooted() bool {
	namespaces, err := namespace.List()
	return err == nil && len(owners(namespaces, spec.RouterPrefix)) == 0
}

func routersOf(namespaces []spec.Namespace) []neutron.ID {
	return slices.Concat(owners(namespaces, spec.RouterPrefix), owners(namespaces, spec.SNATPrefix))
}

// owners lists the ids in the names of namespaces of one kind.
func owners(namespaces []spec.Namespace, prefix string) (ids []neutron.ID) {
	for _, ns := range namespaces {
		if rest, ok := strings.CutPrefix(string(ns), prefix); ok {
			if id, err := neutron.ParseID(rest); err == nil && string(id) == rest {
				ids = append(ids, id)
			}
		}
	}
	return ids
}

// affected lists the routers that a notice concerns, and those with a fetch in flight, whose answer may be older.
func (f *fetcher) affected(concerns func(*router, *fetched) bool) []neutron.ID {
	ids := f.loop.InFlight()
	for _, r := range f.routers.all() {
		if last := r.fetched.Load(); last != nil && last.router != nil && concerns(r, last) {
			ids = append(ids, r.id)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// objectChanged takes a push. An object that names no router is one that routers share, such as a QoS policy.
func (f *fetcher) objectChanged(notice neutron.RouterObjectChanged) {
	routers := []neutron.ID{notice.RouterID}
	if notice.RouterID == "" {
		routers = f.affected(func(_ *router, last *fetched) bool { return last.objects[notice.ID] != nil })
	}
	for _, id := range routers {
		f.pushes.note(id, notice.ID, notice.Object)
	}
}

func (f *fetcher) fetch(ctx context.Context, request *reconcile.Request) error {
	askedAt := time.Now()
	var asked []*router
	for _, id := range request.IDs {
		r := f.routers.enter(id)
		r.dvr.BeginFetch()
		defer r.dvr.EndFetch()
		if f.mayAsk(r) {
			asked = append(asked, r)
		} else {
			request.AnswerLocally(id, func() { f.keep(r, &fetched{askedAt: askedAt}) })
		}
	}
	if len(asked) == 0 {
		return nil
	}
	answers, invalid, err := f.ask(ctx, idsOf(asked), askedAt)
	if err != nil {
		return err
	}
	for _, r := range asked {
		if err := invalid[r.id]; err != nil {
			request.Fail(r.id, fmt.Errorf("it stays as it is, because the server's data is unusable: %w", err))
			continue
		}
		answer := answers[r.id]
		if err := panics.Catch(func() error { return f.complete(ctx, r, answer, request.Priority) }); err != nil {
			request.Fail(r.id, err)
			continue
		}
		request.Retry(r.id, answer.gatewayPortErr)
		request.Answer(r.id, func() { f.keep(r, answer) })
	}
	return nil
}

// mayAsk reports whether the server's answer for a router can be trusted. Where it can, even a removal is checked
// with the server, since the notice may have waited in the broker while the router came back.
func (f *fetcher) mayAsk(r *router) bool {
	wanted := r.wanted()
	return f.Mode == Legacy || f.schedule.has(r.id) || wanted != nil && wanted.Distributed
}

// ask has an answer for each id.
func (f *fetcher) ask(ctx context.Context, ids []neutron.ID, askedAt time.Time) (answers map[neutron.ID]*fetched, invalid map[neutron.ID]error, err error) {
	batch, err := f.Server.Routers(ctx, ids)
	if err != nil {
		return nil, nil, fmt.Errorf("fetch routers: %w", err)
	}
	var routers []*neutron.Router
	for i, router := range batch.Items {
		if slices.Contains(ids, router.ID) {
			routers = append(routers, &batch.Items[i])
		} else if router.Distributed && f.routers.find(router.ID) == nil {
			// The server adds the distributed routers that share a network with those asked for. One that is known
			// gets notices of its own. A new one is fetched apart, so that its objects cannot fail these.
			f.schedule.add(router.ID)
			f.loop.Fetch(router.ID, queue.Repair)
		}
	}
	objects, err := f.Extensions.Fetch(ctx, routers)
	if err != nil {
		return nil, nil, err
	}
	answers = map[neutron.ID]*fetched{}
	for _, id := range ids {
		answers[id] = &fetched{askedAt: askedAt}
	}
	for _, router := range routers {
		if f.belongsHere(router) {
			answers[router.ID] = &fetched{askedAt: askedAt, router: router, objects: objects[router.ID]}
		}
	}
	return answers, batch.Invalid, nil
}

// belongsHere weeds out what the server returns for the sake of a local port alone.
func (f *fetcher) belongsHere(router *neutron.Router) bool {
	if router.GatewayPort == nil && !f.HandleInternalOnlyRouters {
		return false
	}
	return router.Distributed || f.Mode.runsCentralRouters() && (!router.HA || router.HAInterface != nil)
}

// complete sets aside the floating IPs that cannot be served, and fetches what a distributed router needs besides.
func (f *fetcher) complete(ctx context.Context, r *router, answer *fetched, priority queue.Priority) error {
	router := answer.router
	if router == nil {
		return nil
	}
	answer.unusable = router.FloatingIPsThat(func(floating *neutron.FloatingIP) bool { return !floating.FixedAddress.IsValid() })
	router.FloatingIPs = router.FloatingIPsThat(func(floating *neutron.FloatingIP) bool { return floating.FixedAddress.IsValid() })
	if !router.Distributed {
		return nil
	}
	if f.Mode == Legacy {
		return errors.New("it is distributed, but agent_mode is legacy")
	}
	switch port, err := f.agentGateway(ctx, router); {
	case errors.Is(err, neutron.ErrRefused):
		// The external network may be out of addresses. All but local floating IPs work without the port.
		answer.unusable = append(answer.unusable, plan.LocalFloatingIPs(router, f.HostName)...)
		answer.gatewayPortErr = fmt.Errorf("this host has no port on the external network: %w", err)
	case err != nil:
		return fmt.Errorf("get this host's port on the external network: %w", err)
	default:
		answer.agentGateway = port
	}
	return r.dvr.FetchNeighbours(ctx, router, priority != queue.Live)
}

// agentGateway returns nil for a router that needs no such port here.
func (f *fetcher) agentGateway(ctx context.Context, router *neutron.Router) (*neutron.RouterPort, error) {
	if router.GatewayPort == nil || f.Mode == DVRNoExternal {
		return nil, nil
	}
	network := router.GatewayPort.NetworkID
	for i, port := range router.AgentGatewayPorts {
		if port.NetworkID == network {
			return &router.AgentGatewayPorts[i], nil
		}
	}
	return f.Server.AgentGatewayPort(ctx, network)
}

func (f *fetcher) keep(r *router, answer *fetched) {
	r.dvr.Fetched(answer.router, answer.agentGateway)
	f.pushes.keepAnswer(r, answer)
}
