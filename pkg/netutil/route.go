package netutil

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// The kernel's default metrics for IPv6. IPv4 has 0 for both.
const (
	connectedMetricIPv6 = 256
	staticMetricIPv6    = 1024
)

// routeKey is what the kernel replaces a route by.
type routeKey struct {
	table       uint32
	destination netip.Prefix
	metric      int
}

// hop is a next hop, or with no gateway a link.
type hop struct {
	gateway netip.Addr
	device  string
}

// routeEntry is a route in the form in which the plan's and the kernel's are compared. Its hops are sorted.
type routeEntry struct {
	routeKey
	hops []hop
}

func (r routeEntry) String() string {
	var text strings.Builder
	text.WriteString(r.destination.String())
	for _, hop := range r.hops {
		if hop.gateway.IsValid() {
			fmt.Fprint(&text, " via ", hop.gateway)
		}
		if hop.device != "" {
			fmt.Fprint(&text, " dev ", hop.device)
		}
	}
	if r.table != unix.RT_TABLE_MAIN {
		fmt.Fprint(&text, " table ", r.table)
	}
	return text.String()
}

func (r routeEntry) onLink() bool { return len(r.hops) == 1 && !r.hops[0].gateway.IsValid() }

func compareHops(a, b hop) int {
	return cmp.Or(a.gateway.Compare(b.gateway), cmp.Compare(a.device, b.device))
}

// heldRoute is a route that the kernel has.
type heldRoute struct {
	routeEntry
	raw netlink.Route
}

func (r heldRoute) learned() bool {
	return r.raw.Protocol == unix.RTPROT_KERNEL || r.raw.Protocol == unix.RTPROT_RA || r.raw.Protocol == unix.RTPROT_REDIRECT
}

func (r heldRoute) matches(wanted routeEntry) bool {
	// An IPv4 gateway can only be reached over a route of link scope.
	scopeFits := !wanted.onLink() || wanted.destination.Addr().Is6() || r.raw.Scope == netlink.SCOPE_LINK
	return r.raw.Type == unix.RTN_UNICAST && r.raw.Tos == 0 && scopeFits && slices.Equal(r.hops, wanted.hops)
}

func readRoutes(kernel *netlink.Handle, links map[string]netlink.Link) ([]heldRoute, error) {
	names := namesByIndex(links)
	routes, err := namespace.Routes(kernel)
	held := make([]heldRoute, len(routes))
	for i, route := range routes {
		entry := routeEntry{routeKey: routeKey{uint32(route.Table), addr.FromIPNet(route.Dst), route.Priority}}
		for _, next := range route.MultiPath {
			entry.hops = append(entry.hops, hop{addr.FromIP(next.Gw), names[next.LinkIndex]})
		}
		if len(entry.hops) == 0 {
			entry.hops = []hop{{addr.FromIP(route.Gw), names[route.LinkIndex]}}
		}
		slices.SortFunc(entry.hops, compareHops)
		held[i] = heldRoute{entry, route}
	}
	return held, err
}

func (p *pass) reconcileRoutes() error {
	held, err := readRoutes(p.kernel, p.links)
	if err != nil {
		return err
	}
	if p.restoreConnectedRoutes(held) && p.write {
		held, err = readRoutes(p.kernel, p.links)
		if err != nil {
			return err
		}
	}
	byKey := map[routeKey][]heldRoute{}
	for _, route := range held {
		byKey[route.routeKey] = append(byKey[route.routeKey], route)
	}
	wanted := map[routeKey]routeEntry{}
	replaced := map[routeKey]bool{}
	for _, route := range p.wantedRoutes(held) {
		sameKey := byKey[route.routeKey]
		destination := route.destination.Addr()
		// A replace would take the place of the connected route, and cut the subnet off.
		if i := slices.IndexFunc(sameKey, func(r heldRoute) bool { return r.raw.Protocol == unix.RTPROT_KERNEL }); i >= 0 {
			if !sameKey[i].matches(route) {
				p.failRoute(route, fmt.Errorf("that network is connected to %s", sameKey[i].hops[0].device))
			}
			continue
		}
		wanted[route.routeKey] = route
		if slices.ContainsFunc(sameKey, func(r heldRoute) bool { return !r.learned() && r.matches(route) }) {
			continue
		}
		action := spec.ActionAdd
		if len(sameKey) > 0 {
			action = spec.ActionChange
		}
		change := spec.Change{Kind: spec.KindRoute, Action: action, Detail: route.String()}
		if p.doItem(destination, step{change, func() error { return p.writeRoute(route, p.kernel.RouteReplace) }}) {
			if len(sameKey) > 0 {
				replaced[route.routeKey] = true
			}
			p.announceProxied(route.destination)
		}
	}
	if len(replaced) > 0 && p.write {
		held, err = readRoutes(p.kernel, p.links)
		if err != nil {
			return err
		}
		clear(replaced)
	}
	for _, route := range held {
		if want, found := wanted[route.routeKey]; p.ownsRoute(route) && !replaced[route.routeKey] && (!found || !route.matches(want)) {
			p.doItem(route.destination.Addr(), step{spec.Removed(spec.KindRoute, route.String()), func() error { return p.deleteRoute(route.raw) }})
		}
	}
	return nil
}

// announceProxied follows the adding of a route.
func (p *pass) announceProxied(destination netip.Prefix) {
	for i := range p.plan.Links {
		if link := &p.plan.Links[i]; destination.IsSingleIP() && slices.Contains(link.Proxied, destination.Addr()) {
			p.announce(link.Name, destination.Addr())
		}
	}
}

func (p *pass) failRoute(route routeEntry, err error) {
	p.fail(&spec.ItemError{Kind: spec.KindRoute, Address: route.destination.Addr(), Err: fmt.Errorf("add route %s: %w", route, err)})
}

// ownsRoute is false for what the kernel learned, for keepalived's and other daemons' tables, and for routes over foreign devices.
func (p *pass) ownsRoute(route heldRoute) bool {
	if route.learned() || p.plan.ForeignRoutes && route.table == unix.RT_TABLE_MAIN || slices.Contains(p.plan.ForeignTables, route.table) {
		return false
	}
	return slices.ContainsFunc(route.hops, func(hop hop) bool {
		_, ours := deviceSuffix(hop.device)
		return ours || hop.device == "" || hop.device == "lo" || p.plan.Link(hop.device) != nil
	})
}

// restoreConnectedRoutes puts back a subnet's own route, which the kernel adds only together with the address.
func (p *pass) restoreConnectedRoutes(held []heldRoute) (restored bool) {
	present := map[subnet]bool{}
	for _, route := range held {
		if route.learned() && route.onLink() && route.table == unix.RT_TABLE_MAIN {
			present[subnet{route.destination, route.hops[0].device}] = true
		}
	}
	for _, address := range p.connected {
		network := subnet{address.prefix.Masked(), address.device.Attrs().Name}
		// The kernel makes no IPv4 route for a network in 0.0.0.0/8.
		if present[network] || network.prefix.Addr().Is4() && network.prefix.Addr().As4()[0] == 0 {
			continue
		}
		present[network] = true
		restored = true
		route := &netlink.Route{
			Dst: addr.IPNet(network.prefix), LinkIndex: address.device.Attrs().Index, Protocol: unix.RTPROT_KERNEL,
			Priority: connectedMetricIPv6,
		}
		if network.prefix.Addr().Is4() {
			route.Priority = 0
			route.Scope = netlink.SCOPE_LINK
			route.Src = address.prefix.Addr().AsSlice()
		}
		p.doItem(network.prefix.Addr(), step{spec.Added(spec.KindRoute, fmt.Sprint(network.prefix, " dev ", network.device)), func() error {
			return ignore(p.kernel.RouteAppend(route), unix.EEXIST)
		}})
	}
	return restored
}

// subnet is a network that is on a device's link.
type subnet struct {
	prefix netip.Prefix
	device string
}

// subnets lists where next hops can be, the plan's first.
func (p *pass) subnets(held []heldRoute) (subnets []subnet) {
	for _, link := range p.plan.Links {
		for _, prefix := range slices.Concat(link.Addresses, link.KeptAddresses) {
			if !prefix.IsSingleIP() {
				subnets = append(subnets, subnet{prefix, link.Name})
			}
		}
	}
	for _, route := range p.plan.Routes {
		if len(route.Via) == 0 {
			subnets = append(subnets, subnet{route.Destination, route.Device})
		}
	}
	for _, route := range held {
		_, ours := deviceSuffix(route.hops[0].device)
		// The connected routes of our own devices follow from the plan, and may be about to go.
		if route.onLink() && !p.ownsRoute(route) && !slices.Contains(p.plan.ForeignTables, route.table) && (!ours || route.raw.Protocol != unix.RTPROT_KERNEL) {
			subnets = append(subnets, subnet{route.destination, route.hops[0].device})
		}
	}
	return subnets
}

// deviceFor finds a next hop's device. Left to the kernel, a route would stay on the old one when a subnet moves.
func deviceFor(gateway netip.Addr, subnets []subnet) string {
	var best subnet
	for _, candidate := range subnets {
		if candidate.prefix.Contains(gateway) && candidate.prefix.Bits() > best.prefix.Bits() {
			best = candidate
		}
	}
	return best.device
}

// wantedRoutes merges the plan's routes to one destination, and puts on-link routes before those that need them.
func (p *pass) wantedRoutes(held []heldRoute) []routeEntry {
	if len(p.plan.Routes) == 0 {
		return nil
	}
	subnets := p.subnets(held)
	var direct, indirect []routeEntry
	onLink := map[routeKey]bool{}
	position := map[routeKey]int{}
	for _, route := range p.plan.Routes {
		key := routeKey{table: cmp.Or(route.Table, unix.RT_TABLE_MAIN), destination: route.Destination.Masked()}
		if key.destination.Addr().Is6() {
			key.metric = staticMetricIPv6
		}
		switch {
		case p.plan.ForeignRoutes && key.table == unix.RT_TABLE_MAIN:
			continue
		case !key.destination.IsValid() || key.destination.Addr().Is4In6() || len(route.Via) == 0 && route.Device == "":
			p.failRoute(routeEntry{routeKey: key}, errors.New("a route needs a destination, and a next hop or a device"))
			continue
		case len(route.Via) == 0 && !onLink[key]:
			onLink[key] = true
			direct = append(direct, routeEntry{key, []hop{{device: route.Device}}})
		}
		for _, gateway := range route.Via {
			next := hop{gateway.WithZone(""), route.Device}
			if next.device == "" {
				next.device = deviceFor(next.gateway, subnets)
			}
			if next.device == "" || gateway.BitLen() != key.destination.Addr().BitLen() || gateway.IsUnspecified() {
				p.failRoute(routeEntry{key, []hop{next}}, errors.New("the next hop is on no connected network of that family"))
			} else if i, seen := position[key]; seen {
				indirect[i].hops = append(indirect[i].hops, next)
			} else {
				position[key] = len(indirect)
				indirect = append(indirect, routeEntry{key, []hop{next}})
			}
		}
	}
	for _, route := range indirect {
		if onLink[route.routeKey] {
			p.failRoute(route, errors.New("that network is on a link"))
			continue
		}
		slices.SortFunc(route.hops, compareHops)
		direct = append(direct, routeEntry{route.routeKey, slices.Compact(route.hops)})
	}
	return direct
}

func (p *pass) writeRoute(entry routeEntry, write func(*netlink.Route) error) error {
	route := &netlink.Route{
		Dst: addr.IPNet(entry.destination), Table: int(entry.table), Priority: entry.metric, Protocol: unix.RTPROT_STATIC,
	}
	for _, hop := range entry.hops {
		device := p.links[hop.device]
		if device == nil {
			return unix.ENODEV
		}
		route.MultiPath = append(route.MultiPath, &netlink.NexthopInfo{LinkIndex: device.Attrs().Index, Gw: hop.gateway.AsSlice()})
	}
	if len(route.MultiPath) == 1 {
		route.LinkIndex = route.MultiPath[0].LinkIndex
		route.Gw = route.MultiPath[0].Gw
		route.MultiPath = nil
	}
	if entry.onLink() {
		route.Scope = netlink.SCOPE_LINK
	}
	return write(route)
}

func (p *pass) deleteRoute(route netlink.Route) error {
	// The kernel reports flags, such as linkdown, that it refuses to be sent.
	route.Flags = 0
	for _, next := range route.MultiPath {
		next.Flags = 0
	}
	return ignore(p.kernel.RouteDel(&route), unix.ESRCH)
}
