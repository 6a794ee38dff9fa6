package vpnaas

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/vpnaas/strongswan"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// site is one router's VPN on this host. charon's events are handled here, and not by an apply of the router, so that
// a status waits for nothing else.
type site struct {
	extension *extension
	router    neutron.ID
	names     *names

	// work is held while charon is spoken to, and guards the fields up to mu.
	work   sync.Mutex
	daemon *strongswan.Daemon
	// vpn and connections are those of the last apply. vpn is nil unless this host runs the tunnels.
	vpn         *routerVPN
	connections []connection
	// pairs are those whose flows are in order.
	pairs    []pair
	nextLook *time.Timer

	mu       sync.Mutex
	tunnels  map[neutron.ID]strongswan.Tunnel
	reported []neutron.VPNReport
}

func newSite(e *extension, router neutron.ID) *site {
	s := &site{extension: e, router: router, names: newNames(e.lookUp, func() { e.role.Routers.Apply(router) })}
	s.daemon = e.NewDaemon(e.role.Store, router, s.look)
	return s
}

// runsTunnels is false on an HA standby, whose plan has no address on the gateway, and on a distributed router's other
// hosts. For a router that has no gateway it is true, so that its connections are reported to be at fault.
func runsTunnels(router ext.Router) bool {
	ns := router.Plan.GatewayNS
	return router.GatewayPort == nil || ns != nil && len(ns.Link(router.Plan.GatewayDevice).Addresses) > 0
}

func (s *site) apply(ctx context.Context, applied ext.Applied, vpn *routerVPN) ([]spec.Change, error) {
	s.work.Lock()
	defer s.work.Unlock()
	s.connections = vpn.connections(applied.Router.Router)
	var flowsErr error
	if spec.OnlyItemErrors(applied.Err) {
		flowsErr = s.settleFlows()
	}
	if !runsTunnels(applied.Router) {
		changes, err := s.withdraw(ctx)
		return changes, errors.Join(flowsErr, err)
	}

	s.vpn = vpn
	s.daemon.HA = applied.HA
	wanted, unresolved := s.names.resolve(s.connections)
	var result strongswan.Result
	var err error
	if len(wanted) == 0 {
		result.Changes, err = s.removeDaemon(ctx)
	} else {
		result, err = s.daemon.Run(ctx, applied.Plan.GatewayNS.Namespace, wanted)
	}
	if ctx.Err() == nil {
		s.publish(result, unresolved, err)
	}
	if err == nil && len(wanted) > 0 {
		err = s.daemon.OfferToStock(wanted)
	}
	return result.Changes, errors.Join(flowsErr, err)
}

// look follows an event of charon's, or the time for another try.
func (s *site) look() {
	s.work.Lock()
	defer s.work.Unlock()
	if s.vpn == nil {
		return
	}
	wanted, unresolved := s.names.resolve(s.connections)
	if !s.daemon.Reached() {
		// An apply is due, or will follow once a name resolves.
		s.lookAgain(nameLifetime)
		return
	}
	result, err := s.daemon.Refresh(context.Background(), wanted)
	if err != nil {
		s.extension.role.Logger.Warn("charon has ended or does not answer", "router", s.router, "error", err)
		s.extension.role.Routers.Apply(s.router)
		return
	}
	s.publish(result, unresolved, nil)
}

func (s *site) remove(ctx context.Context) ([]spec.Change, error) {
	s.work.Lock()
	defer s.work.Unlock()
	s.connections = nil
	changes, err := s.withdraw(ctx)
	return changes, errors.Join(err, s.settleFlows())
}

// withdraw leaves the tunnels, and their statuses, to another host or to none.
func (s *site) withdraw(ctx context.Context) ([]spec.Change, error) {
	s.vpn = nil
	s.lookAgain(0)
	s.mu.Lock()
	s.tunnels, s.reported = nil, nil
	s.extension.reports.Forget(s.router)
	s.mu.Unlock()
	return s.removeDaemon(ctx)
}

func (s *site) removeDaemon(ctx context.Context) ([]spec.Change, error) {
	if !s.extension.HasTrace(s.router) && !s.daemon.Reached() {
		return nil, nil
	}
	return s.daemon.Remove(ctx, namespacesOf(s.router)...)
}

// close leaves the tunnels up.
func (s *site) close() {
	s.work.Lock()
	defer s.work.Unlock()
	s.vpn = nil
	s.lookAgain(0)
	s.daemon.Close()
}

// lookAgain replaces the look that is due. Zero stands for never.
func (s *site) lookAgain(delay time.Duration) {
	if s.nextLook != nil {
		s.nextLook.Stop()
	}
	if delay > 0 {
		s.nextLook = panics.AfterFunc(delay, "a look at a router's tunnels", s.look)
	}
}

// settleFlows ends the flows whose NAT was decided under other pairs. Only a flow's first packet meets the nat table, so
// one that is older than its connection would go on leaving translated, and so in clear text.
func (s *site) settleFlows() (err error) {
	var pairs []pair
	for _, c := range s.connections {
		pairs = append(pairs, c.pairs()...)
	}
	if slices.Equal(pairs, s.pairs) {
		return nil
	}
	stale := func(flow conntrack.Flow) bool {
		outbound := func(p pair) bool { return p.joins(flow.Source.Addr(), flow.Destination.Addr()) }
		either := func(p pair) bool { return outbound(p) || p.joins(flow.Destination.Addr(), flow.Source.Addr()) }
		if slices.ContainsFunc(pairs, either) {
			translated := flow.ReplyDestination.Addr() != flow.Source.Addr() && flow.ReplySource == flow.Destination
			return translated && slices.ContainsFunc(pairs, outbound)
		}
		return slices.ContainsFunc(s.pairs, either)
	}
	for _, ns := range namespacesOf(s.router) {
		err = errors.Join(err, namespace.IgnoreMissing(conntrack.End(ns, stale)))
	}
	if err == nil {
		s.pairs = pairs
	}
	return err
}

// publish tells operators and the server how the connections fare. failure is why charon could not be asked.
func (s *site) publish(result strongswan.Result, unresolved map[neutron.ID]error, failure error) {
	tunnels := map[neutron.ID]strongswan.Tunnel{}
	again := result.Again
	for _, c := range s.connections {
		tunnel := result.Tunnels[c.ID]
		switch {
		case c.Fault != "":
			tunnel = strongswan.Tunnel{Status: neutron.VPNError, Detail: c.Fault}
		case !c.AdminStateUp:
			tunnel = strongswan.Tunnel{Status: neutron.VPNDown, Detail: "it is administratively down"}
		case failure != nil:
			tunnel = strongswan.Tunnel{Status: neutron.VPNError, Detail: failure.Error()}
		case unresolved[c.ID] != nil && tunnel.Status != neutron.VPNActive:
			tunnel = strongswan.Tunnel{Status: neutron.VPNError, Detail: unresolved[c.ID].Error()}
		}
		if c.enabled() && c.PeerName != "" && again == 0 {
			again = nameLifetime
		}
		tunnels[c.ID] = tunnel
	}
	s.lookAgain(again)
	reports := reportsOf(s.vpn, tunnels)

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.connections {
		s.logChange(c.ID, s.tunnels[c.ID], tunnels[c.ID])
	}
	s.tunnels = tunnels
	if !reflect.DeepEqual(reports, s.reported) {
		s.reported = reports
		s.extension.reports.Put(s.router, reports, queue.Live)
	}
}

func (s *site) logChange(id neutron.ID, before, now strongswan.Tunnel) {
	if before.Status == now.Status {
		return
	}
	log := s.extension.role.Logger.Info
	if now.Status == neutron.VPNError {
		log = s.extension.role.Logger.Warn
	}
	log("a VPN connection has a new status", "router", s.router, "connection", id, "status", now.Status, "detail", now.Detail)
}

// reportsOf calls a service ACTIVE while charon holds one of its connections, as the stock agent does.
func reportsOf(vpn *routerVPN, tunnels map[neutron.ID]strongswan.Tunnel) (reports []neutron.VPNReport) {
	for _, service := range vpn.services {
		report := neutron.VPNReport{Service: neutron.VPNOutcome{ID: service.ID, Status: neutron.VPNDown, EndsPending: service.Status.Pending()}}
		for _, c := range service.Connections {
			status := tunnels[c.ID].Status
			report.Connections = append(report.Connections, neutron.VPNOutcome{ID: c.ID, Status: status, EndsPending: c.Status.Pending()})
			switch {
			case !service.AdminStateUp || !c.AdminStateUp:
			case status != neutron.VPNError:
				report.Service.Status = neutron.VPNActive
			case report.Service.Status == neutron.VPNDown:
				report.Service.Status = neutron.VPNError
			}
		}
		reports = append(reports, report)
	}
	return reports
}
