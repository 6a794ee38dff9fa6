// Package vpnaas runs routers' IPsec site connections.
//
// The plan keeps NAT off a tunnel, and clear text off its way. The tunnels themselves are charon's.
package vpnaas

import (
	"context"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"netagent/internal/queue"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/vpnaas/strongswan"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// largestReport is the most routers in one report.
const largestReport = 32

// Server is what the extension asks of Neutron.
type Server interface {
	VPNServices(ctx context.Context, host string) ([]neutron.VPNService, error)
	SetVPNStatuses(ctx context.Context, reports []neutron.VPNReport) error
}

// Settings are the extension's.
type Settings struct {
	strongswan.Settings
	// CheckInterval is between two listings that no notice has prompted.
	CheckInterval time.Duration
}

type extension struct {
	Settings
	server  Server
	role    ext.Role
	catalog *catalog
	reports *reconcile.Outbox[neutron.ID, []neutron.VPNReport]
	lookUp  lookUpFunc

	mu sync.Mutex
	// sites has the routers with a VPN.
	sites map[neutron.ID]*site
}

// New returns the extension.
func (s Settings) New(server Server) ext.Extension {
	return &extension{Settings: s, server: server, lookUp: net.DefaultResolver.LookupNetIP, sites: map[neutron.ID]*site{}}
}

func (e *extension) Attach(role ext.Role) {
	e.role = role
	e.catalog = newCatalog(e.server, role, e.correct)
	e.reports = reconcile.NewOutbox(reconcile.Sender[neutron.ID, []neutron.VPNReport]{
		Workers: 1, BatchMax: largestReport,
		Fault: &retry.Fault{Log: role.Logger, Begins: "the status of a VPN was not reported, and will be retried"},
		Send: func(ctx context.Context, batch map[neutron.ID][]neutron.VPNReport) error {
			return e.server.SetVPNStatuses(ctx, slices.Concat(slices.Collect(maps.Values(batch))...))
		},
	})
}

func (e *extension) Notify(notice neutron.Notice) {
	switch notice := notice.(type) {
	case neutron.ResyncNeeded:
		wait.Signal(e.catalog.due)
	case neutron.VPNChanged:
		// The news of every host is heard. A router that comes later is asked about then.
		if notice.RouterID == "" || e.catalog.has(notice.RouterID) {
			wait.Signal(e.catalog.due)
		}
	}
}

func (e *extension) Run(ctx context.Context) {
	reconcile.Tasks{
		"VPN reports":         e.reports.Run,
		"the listing of VPNs": func(ctx context.Context) { e.catalog.follow(ctx, e.CheckInterval) },
	}.Run(ctx)
	e.mu.Lock()
	sites := slices.Collect(maps.Values(e.sites))
	e.mu.Unlock()
	for _, site := range sites {
		site.close()
	}
}

func (e *extension) Fetch(ctx context.Context, routers []*neutron.Router, into map[neutron.ID]ext.Objects) error {
	return e.catalog.fetch(ctx, routers, into, e.hadVPN)
}

// hadVPN also holds for a host that only sends a distributed router's traffic to its tunnels, and where that is unknown.
func (e *extension) hadVPN(router neutron.ID) bool {
	if e.HasTrace(router) {
		return true
	}
	observed, err := netutil.Observe(plan.RouterNamespace(router))
	return namespace.IgnoreMissing(err) != nil || slices.ContainsFunc(observed.Rules, plan.LeadsToTunnel)
}

func (e *extension) find(router neutron.ID) *site {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.sites[router]
}

func (e *extension) enter(router neutron.ID) *site {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.sites[router] == nil {
		e.sites[router] = newSite(e, router)
	}
	return e.sites[router]
}

func (e *extension) Apply(ctx context.Context, applied ext.Applied) ([]spec.Change, error) {
	vpn := vpnIn(applied.Objects)
	e.catalog.confirm(applied.Router.Router, vpn)
	switch {
	case vpn == nil:
		return nil, nil
	case len(vpn.services) == 0:
		return e.clear(ctx, applied.ID)
	}
	return e.enter(applied.ID).apply(ctx, applied, vpn)
}

func (e *extension) Remove(ctx context.Context, router neutron.ID) ([]spec.Change, error) {
	e.catalog.forget(router)
	return e.clear(ctx, router)
}

func (e *extension) clear(ctx context.Context, router neutron.ID) ([]spec.Change, error) {
	if e.find(router) == nil && !e.HasTrace(router) {
		return nil, nil
	}
	changes, err := e.enter(router).remove(ctx)
	if err == nil {
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.sites, router)
	}
	return changes, err
}

func namespacesOf(router neutron.ID) []spec.Namespace {
	return []spec.Namespace{plan.RouterNamespace(router), plan.SNATNamespace(router)}
}

// correct reports again where the server has another status than it was told, as after an HA peer's late report.
func (e *extension) correct(router neutron.ID, listed []neutron.VPNService) {
	site := e.find(router)
	if site == nil {
		return
	}
	site.mu.Lock()
	defer site.mu.Unlock()
	onServer := map[neutron.ID]neutron.VPNStatus{}
	for _, service := range listed {
		onServer[service.ID] = service.Status
		for _, connection := range service.Connections {
			onServer[connection.ID] = connection.Status
		}
	}
	differs := func(told neutron.VPNOutcome) bool { return onServer[told.ID] != told.Status }
	if slices.ContainsFunc(site.reported, func(r neutron.VPNReport) bool {
		return differs(r.Service) || slices.ContainsFunc(r.Connections, differs)
	}) {
		e.reports.Put(router, site.reported, queue.Resync)
	}
}
