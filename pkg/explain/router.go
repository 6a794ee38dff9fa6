package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/netutil/trace"
	"netagent/pkg/neutron"
)

// differencesListed keeps a namespace that is wholly gone from filling the screen.
const differencesListed = 5

// router is one of this host's.
type router struct {
	ext.Router
	// unplanned is set for one that the server has not described since the start. Only its ID is known then, and its
	// Plan is what the kernel shows, with no firewall.
	unplanned bool
}

func (r *run) allRouters() []*router {
	r.routersOnce.Do(func() {
		if r.Routers == nil {
			return
		}
		for _, described := range r.Routers.Routers() {
			if described.Plan != nil {
				r.routers = append(r.routers, &router{Router: described})
			}
		}
	})
	return r.routers
}

// router returns nil for one that has no namespace here.
func (r *run) router(id neutron.ID) *router {
	for _, each := range r.allRouters() {
		if each.ID == id {
			return each
		}
	}
	if r.known.Resources[id].Kind != inspect.KindRouter {
		return nil
	}
	found := &plan.Router{RouterNS: r.kernel.asPlan(plan.RouterNamespace(id)), SNATNS: r.kernel.asPlan(plan.SNATNamespace(id))}
	if found.RouterNS == nil {
		return nil
	}
	for _, ns := range found.Namespaces() {
		for _, link := range ns.Links {
			if strings.HasPrefix(link.Name, "qg-") {
				found.GatewayNS, found.GatewayDevice = ns, link.Name
			}
		}
	}
	return &router{Router: ext.Router{Router: &neutron.Router{ID: id}, Plan: found}, unplanned: true}
}

func (r *run) call(kind string, id neutron.ID) string { return r.known.Label(id).Call(kind, id) }

// place is a device of a router, by which a packet comes in.
type place struct {
	router *router
	plan   *spec.Plan
	device string
}

// inFIPNamespace is true in the namespace that the router shares with others.
func (p place) inFIPNamespace() bool {
	return strings.HasPrefix(string(p.plan.Namespace), spec.FIPPrefix)
}

func (p place) vantage() vantage {
	return vantage{namespace: p.plan.Namespace, device: p.device, shared: p.router.Distributed && p.plan == p.router.Plan.RouterNS}
}

// port is nil for a device that is no port of the router's, or of a router that is unplanned.
func (p place) port() *neutron.RouterPort {
	if link := p.plan.Link(p.device); link != nil && link.Port != nil {
		for _, port := range p.router.Ports() {
			if string(port.ID) == link.Port.ID {
				return &port
			}
		}
	}
	return nil
}

// external is true for a device on the external network.
func (p place) external() bool {
	return p.device == p.router.Plan.GatewayDevice || strings.HasPrefix(p.device, "fg-")
}

// fipPlace is this host's port on the external network of a distributed router.
func (r *run) fipPlace(of *router) place {
	port := of.Plan.FIPShare.Port
	var shares []*plan.FIPShare
	for _, each := range r.allRouters() {
		if share := each.Plan.FIPShare; share != nil && share.Port.NetworkID == port.NetworkID {
			shares = append(shares, share)
		}
	}
	return place{of, new(plan.BuildFIPNamespace(port, shares)), plan.AgentGatewayLink(port).Name}
}

// standsBy reports whether keepalived has the place's addresses on another host, or on none. It goes by the kernel.
func (r *run) standsBy(at place) bool {
	observed, err := r.kernel.observe(at.plan.Namespace)
	if vrrp := at.router.Plan.VRRP; vrrp != nil {
		return err == nil && vrrp.Namespace == at.plan.Namespace && !r.kernel.holds(vrrp.Namespace, vrrp.Device, vrrp.PrimaryVIP.Addr())
	}
	link, _ := observed.Link(at.device)
	return at.router.unplanned && len(link.Addresses) == 0 &&
		slices.ContainsFunc(observed.Links, func(link spec.ObservedLink) bool { return strings.HasPrefix(link.Name, "ha-") })
}

// enter reports whether a packet gets into a router by a port. activeHost is where the server has that port, if it said.
func (r *report) enter(at place, activeHost string) bool {
	t := r.about(inspect.KindRouter, at.router.ID, inspect.HopRouter)
	if r.standsBy(at) {
		if gateway := at.router.GatewayPort; gateway != nil {
			activeHost = cmp.Or(activeHost, gateway.BindingHost)
		}
		t.elsewhere(activeHost, listRouterAgents(t.id), fmt.Sprintf("this host is %s in the HA %s, which is active",
			cmp.Or(r.known.Resources[t.id].HAState, "standby"), r.call(t.kind, t.id)))
		return false
	}
	if vrrp := at.router.Plan.VRRP; vrrp != nil && vrrp.Namespace == at.plan.Namespace {
		t.ok("in this HA router, this host is active")
	}
	wired := t.checkWiring(at)
	t.checkRouter(at)
	return wired
}

func (t topic) checkWiring(at place) (wired bool) {
	switch state, err := t.Host.PortState(t.ctx, at.plan.Namespace, at.device); {
	case err != nil:
		t.problem("wiring-unknown", "check Open vSwitch on this host", "the wiring of %s cannot be read: %v", at.device, err)
	case state == netutil.PortUnwired:
		t.problem("port-unwired", "see the log of this host's L2 agent",
			"%s is not wired: it waits for the L2 agent, on the dead VLAN 4095 or on no bridge", at.device)
	case state == netutil.PortMissing:
		t.problem("port-missing", "see `netagent show "+string(t.id)+"`", "%s is missing", at.device)
	default:
		t.ok("%s is wired", at.device)
		return true
	}
	return false
}

// checkRouter holds the plan of a place against the kernel, since the trace goes by the plan.
func (t topic) checkRouter(at place) {
	if at.router.unplanned {
		t.unchecked("run this again once `netagent status` shows the sync done",
			"the server has not described %s since netagent started, so its NAT and firewall are not followed", t.call(t.kind, t.id))
		return
	}
	id, whose := t.id, "the router's"
	if at.inFIPNamespace() {
		id, whose = at.router.Plan.FIPShare.Port.NetworkID, "the fip- namespace's"
	} else if resource := t.known.Resources[id]; resource.State == inspect.Failing {
		t.problem("router-failing", "see `netagent show "+string(id)+"`", "the router is failing: %s", resource.LastError)
	}
	if observed, _ := t.kernel.observe(at.plan.Namespace); observed.MaxFlows > 0 && observed.Flows >= observed.MaxFlows {
		t.problem("conntrack-full", "find the busy guest with `netagent top`, or raise net.netfilter.nf_conntrack_max",
			"the conntrack table of %s is full, at %d connections", at.plan.Namespace, observed.Flows)
	}
	t.later("the comparison with the kernel", func(t topic) {
		differences, _ := t.kernel.compared.get(id, func() ([]string, error) { return texts(t.Routers.Diff(t.ctx, id)), nil })
		t.sayDifferences(differences, whose+" addresses, routes and rules are as planned")
	})
}

func texts(differences []inspect.Difference) (all []string) {
	for _, difference := range differences {
		all = append(all, difference.Namespace+" differs from the plan: "+difference.Change)
	}
	return all
}

func (t topic) sayDifferences(differences []string, ifNone string) {
	const advice = "netagent repairs that by itself, so if it lasts see its log"
	for _, difference := range differences[:min(len(differences), differencesListed)] {
		t.problem("drift", advice, "%s", difference)
	}
	if more := len(differences) - differencesListed; more > 0 {
		t.problem("drift", advice, "`netagent diff` lists %d more differences", more)
	} else if len(differences) == 0 {
		t.ok("%s", ifNone)
	}
}

// explainRouterPort is for an address or a MAC of a router's own.
func (r *report) explainRouterPort(target inspect.Target) {
	id, _ := neutron.ParseID(target.InstanceID)
	for _, each := range r.allRouters() {
		if slices.ContainsFunc(each.Ports(), func(port neutron.RouterPort) bool { return port.ID == target.ID }) {
			id = each.ID
		}
	}
	r.about(inspect.KindRouter, id, inspect.HopPort).ok("port %s is the router's own", target.ID)
	r.explainRouter(id)
}

// explainRouter checks all that a router's guests share.
func (r *report) explainRouter(id neutron.ID) {
	t := r.about(inspect.KindRouter, id, inspect.HopRouter)
	found := r.router(id)
	if found == nil {
		r.explainAbsent(id, "", false)
		return
	}
	r.success = "its ports are wired, and it is as planned"
	r.beyond = []string{"any one guest's packets"}
	for _, port := range found.Ports() {
		if !port.AdminStateUp {
			t.sayAdminDown(port.ID)
		}
	}
	for _, ns := range found.Plan.Namespaces() {
		for _, link := range ns.Links {
			at := place{found, ns, link.Name}
			if strings.HasPrefix(link.Name, "rfp-") || strings.HasPrefix(link.Name, "ha-") {
				continue
			}
			if entered := r.enter(at, ""); entered && at.external() {
				t.askUpstream(at)
			} else if entered {
				t.judgeSubnets(at, link.Addresses)
			}
		}
	}
	if found.Plan.FIPShare != nil {
		if at := r.fipPlace(found); r.enter(at, "") {
			t.askUpstream(at)
			at.device = plan.FPRDevice(id)
			for _, floating := range found.Plan.FIPShare.FloatingIPs[:min(len(found.Plan.FIPShare.FloatingIPs), 1)] {
				t.judgeForeign(at, floating)
			}
		}
	}
	switch {
	case found.unplanned:
		return
	case found.GatewayPort == nil:
		t.at(inspect.HopGateway).ok("it has no gateway, and only joins its subnets")
	case found.Plan.GatewayNS == nil:
		t.at(inspect.HopNAT).elsewhere(found.GatewayPortHost, listRouterAgents(id), "its SNAT is")
	}
	for _, service := range r.servicesOf(found) {
		t.sayService(service)
	}
}

// judgeSubnets takes the address after the router's own for that of a guest.
func (t topic) judgeSubnets(at place, addresses []netip.Prefix) {
	for _, own := range addresses {
		if source := own.Addr().Next(); own.Contains(source) && !source.IsLinkLocalUnicast() {
			t.judgeForeign(at, source)
		}
	}
}

// judgeForeign holds a ping to the outside, and its answer, against the rules of others in one namespace.
func (t topic) judgeForeign(at place, source netip.Addr) {
	protocol, _ := protocolOf("", 0, source.Is6())
	packet := newPacket(source, outsideOf(source.Is6(), nil), protocol, 0)
	packet.In = at.device
	ns := t.namespaceAt(at)
	walk := ns.Receive(packet)
	if t.at(inspect.HopFirewall).tellForeign(leg{at, walk}) && walk.Fate == trace.Forwarded {
		t.at(inspect.HopAnswer).tellForeign(leg{at, ns.Answer(walk)})
	}
}

func (t topic) sayAdminDown(port neutron.ID) {
	t.problem("router-port-down", "run `openstack port set --enable "+string(port)+"`", "the router's port %s is administratively down", port)
}

// askUpstream asks the default gateways on a device.
func (t topic) askUpstream(at place) {
	observed, _ := t.kernel.observe(at.plan.Namespace)
	var asked []netip.Addr
	for _, route := range observed.Routes {
		if route.Destination.Bits() == 0 && route.Device == at.device && len(route.Via) > 0 && !slices.Contains(asked, route.Via[0]) {
			asked = append(asked, route.Via[0])
			t.at(inspect.HopGateway).ask(at.vantage(), upstreamGateway(route.Via[0]))
		}
	}
	if len(asked) == 0 {
		t.at(inspect.HopRoute).problem("no-route", "give the external network's subnet a gateway_ip", "the gateway port %s has no default route", at.device)
	}
}

func (r *run) servicesOf(of *router) []inspect.Service {
	detail, _ := r.Routers.Show(r.ctx, of.ID)
	return detail.Services
}

func nameOf(service inspect.Service) string {
	return inspect.NewLabel(service.Name, "").Call(strings.ReplaceAll(service.Kind, "_", " "), service.ID)
}

func (t topic) sayService(service inspect.Service) {
	if service.Fault != "" {
		t.problem("service", "see `netagent show "+string(t.id)+"`", "%s is %s: %s", nameOf(service), service.Status, service.Fault)
	} else {
		t.ok("%s is %s: %s", nameOf(service), service.Status, service.Summary)
	}
}

// explainAbsent is for a router that has no namespace here. host has its port, and fresh says that the server just said so.
func (r *report) explainAbsent(id neutron.ID, host string, fresh bool) {
	t, name := r.about(inspect.KindRouter, id, inspect.HopRouter), r.call(inspect.KindRouter, id)
	resource, scheduled := r.known.Resources[id]
	const advice = "see that `openstack router show %s` says UP, and that %s lists a live agent"
	switch {
	case scheduled:
		t.problem("router-failing", "see `netagent show "+string(id)+"`", "%s is not built yet: %s", name, cmp.Or(resource.LastError, "it waits for its turn"))
	case fresh && host == "":
		t.problem("router-absent", fmt.Sprintf(advice, id, agentsOfRouter(id)), "%s runs on no host: no agent has taken its port", name)
	case host == r.HostName && r.Routers != nil && fresh && r.Routers.Status().Sync.Ready:
		t.problem("router-absent", fmt.Sprintf(advice, id, agentsOfRouter(id)), "%s is down or unscheduled: its port is bound here, and the server does not list it", name)
	case host == r.HostName && r.Routers == nil:
		t.unchecked("ask the agent that has the l3 role", "%s is on this host, and this daemon lacks the l3 role", name)
	default:
		t.elsewhere(host, listRouterAgents(id), name+" is")
	}
}

// namespaceAt returns a place's namespace for the tracer.
func (r *run) namespaceAt(at place) trace.Namespace {
	ns := trace.Namespace{Plan: at.plan, Learned: r.kernel.advertised(at.plan.Namespace)}
	if at.plan == at.router.Plan.GatewayNS {
		ns.Tunnelled = func(local, peer netip.Addr) bool { return r.tunnelFor(at.router, local, peer) != nil }
	}
	return ns
}

// tunnelFor returns nil if no tunnel carries the traffic between two addresses.
func (r *run) tunnelFor(of *router, local, peer netip.Addr) *ext.Tunnel {
	if of.unplanned {
		return nil
	}
	for _, tunnel := range r.Routers.Tunnels(of.Router) {
		if covers(tunnel.Local, local) && covers(tunnel.Peer, peer) {
			return &tunnel
		}
	}
	return nil
}

func covers(prefixes []netip.Prefix, address netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(prefix netip.Prefix) bool { return prefix.Contains(address) })
}
