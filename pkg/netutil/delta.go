package netutil

import (
	"net/netip"
	"reflect"
	"slices"

	"netagent/pkg/netutil/spec"
)

// maxPatchItems of one kind are written by a patch. For more, a comparison costs little beside the writes.
const maxPatchItems = 64

// delta is what tells a plan from the last, the firewall's rules aside.
type delta struct {
	newLinks   []spec.Link
	addresses  difference[linkAddress]
	neighbours difference[spec.Neighbour]
	routes     difference[simpleRoute]
	rules      difference[spec.Rule]
	// devices are all that the above name.
	devices map[string]bool
}

type difference[T any] struct{ gone, come []T }

func (d difference[T]) all() []T { return slices.Concat(d.gone, d.come) }

type linkAddress struct {
	device string
	prefix netip.Prefix
}

// simpleRoute has one next hop.
type simpleRoute struct {
	routeKey
	hop
}

func (r simpleRoute) entry() routeEntry { return routeEntry{r.routeKey, []hop{r.hop}} }

func withoutRules(firewall spec.Firewall) spec.Firewall {
	firewall.IPv4, firewall.IPv6 = nil, nil
	return firewall
}

// deltaOf reports whether a patch can write the difference. A field that it does not know of must be equal.
func deltaOf(old *spec.Plan, oldFirewall spec.Firewall, plan *spec.Plan) (d delta, fits bool) {
	rest := func(p spec.Plan, firewall spec.Firewall) spec.Plan {
		p.Links, p.Neighbours, p.Routes, p.Rules = nil, nil, nil, nil
		p.Firewall = withoutRules(firewall)
		return p
	}
	d.devices = map[string]bool{}
	fits = reflect.DeepEqual(rest(*old, oldFirewall), rest(*plan, plan.Firewall)) &&
		d.compareLinks(old, plan) && d.compareNeighbours(old, plan) && d.compareRoutes(old, plan) && d.compareRules(old, plan)
	return d, fits
}

func (d *delta) compareLinks(old, plan *spec.Plan) bool {
	oldLinks := make(map[string]*spec.Link, len(old.Links))
	for i := range old.Links {
		oldLinks[old.Links[i].Name] = &old.Links[i]
	}
	for i := range plan.Links {
		link := &plan.Links[i]
		before := oldLinks[link.Name]
		delete(oldLinks, link.Name)
		switch {
		case before != nil:
			if !d.compareLink(*before, *link) {
				return false
			}
		case link.Port != nil || link.Peer != nil || len(link.Limits) > 0:
			return false
		default:
			d.newLinks = append(d.newLinks, *link)
			d.devices[link.Name] = true
		}
	}
	return len(oldLinks) == 0 && (len(d.newLinks) == 0 || validate(*plan) == nil)
}

func (d *delta) compareLink(old, link spec.Link) bool {
	addresses, few := differenceOf(old.Addresses, link.Addresses, itself)
	for _, prefix := range addresses.all() {
		// A device loses its routes and neighbours with its last address.
		hasSubnet := slices.ContainsFunc(link.Addresses, func(other netip.Prefix) bool { return other.Addr().Is4() && !other.IsSingleIP() })
		kept := slices.ContainsFunc(link.KeptAddresses, func(other netip.Prefix) bool { return other.Addr() == prefix.Addr() })
		if !prefix.IsSingleIP() || !prefix.Addr().Is4() || !hasSubnet || kept {
			return false
		}
		d.devices[link.Name] = true
	}
	for _, prefix := range addresses.gone {
		d.addresses.gone = append(d.addresses.gone, linkAddress{link.Name, prefix})
	}
	for _, prefix := range addresses.come {
		d.addresses.come = append(d.addresses.come, linkAddress{link.Name, prefix})
	}
	old.Addresses, old.Proxied = nil, nil
	link.Addresses, link.Proxied = nil, nil
	return few && reflect.DeepEqual(&old, &link)
}

func (d *delta) compareNeighbours(old, plan *spec.Plan) (fits bool) {
	d.neighbours, fits = differenceOf(old.Neighbours, plan.Neighbours, neighbourKey)
	for _, neighbour := range d.neighbours.all() {
		fits = fits && !neighbour.Proxy && plan.Link(neighbour.Device) != nil
		d.devices[neighbour.Device] = true
	}
	return fits
}

func (d *delta) compareRules(old, plan *spec.Plan) (fits bool) {
	d.rules, fits = differenceOf(old.Rules, plan.Rules, normalRule)
	for _, rules := range [][]spec.Rule{d.rules.gone, d.rules.come} {
		for i := range rules {
			rules[i] = normalRule(rules[i])
		}
	}
	for _, rule := range d.rules.all() {
		// The kernel takes a selector that is left out for one that matches any rule's.
		samePriority := func(other spec.Rule) bool { return other.Priority == rule.Priority }
		ambiguous := func(other spec.Rule) bool {
			other = normalRule(other)
			return other.IPv6 == rule.IPv6 && other != rule && (!rule.Source.IsValid() || other.Source == rule.Source)
		}
		for _, rules := range [][]spec.Rule{old.Rules, plan.Rules} {
			fits = fits && !slices.ContainsFunc(rules, func(other spec.Rule) bool { return samePriority(other) && ambiguous(other) })
		}
		fits = fits && !slices.ContainsFunc(builtinRules, samePriority) && !slices.Contains(plan.ForeignTables, rule.Table)
	}
	return fits
}

func (d *delta) compareRoutes(old, plan *spec.Plan) (fits bool) {
	differing := slices.Concat(middlesOf(old.Routes, plan.Routes, func(a, b spec.Route) bool {
		return a.Destination == b.Destination && a.Device == b.Device && a.Table == b.Table && slices.Equal(a.Via, b.Via)
	}))
	// A new link or a route onto one can draw to itself any next hop whose device is left open.
	if len(d.newLinks) == 0 && !slices.ContainsFunc(differing, isOnLink) {
		if len(differing) == 0 {
			return true
		}
		old, plan = withRoutesLike(*old, differing), withRoutesLike(*plan, differing)
	}
	before, beforeKnown := hopsOf(old)
	after, afterKnown := hopsOf(plan)
	d.routes, fits = differenceOf(before, after, itself)
	for _, route := range d.routes.all() {
		sharesKey := func(other simpleRoute) bool { return other.routeKey == route.routeKey && other != route }
		fits = fits && route.gateway.IsValid() && plan.Link(route.device) != nil && !slices.Contains(plan.ForeignTables, route.table) &&
			!slices.ContainsFunc(before, sharesKey) && !slices.ContainsFunc(after, sharesKey)
		d.devices[route.device] = true
	}
	return fits && beforeKnown && afterKnown
}

func isOnLink(route spec.Route) bool { return len(route.Via) == 0 }

// withRoutesLike keeps only the routes to the destinations of some, and those by which their next hops are reached.
func withRoutesLike(plan spec.Plan, some []spec.Route) *spec.Plan {
	destinations := make(map[netip.Prefix]bool, len(some))
	for _, route := range some {
		destinations[route.Destination.Masked()] = true
	}
	var kept []spec.Route
	for _, route := range plan.Routes {
		if isOnLink(route) || destinations[route.Destination.Masked()] {
			kept = append(kept, route)
		}
	}
	plan.Routes = kept
	return &plan
}

// hopsOf lists a route once for each next hop. It fails for a route that is bad, or that needs a look at the kernel.
func hopsOf(plan *spec.Plan) (routes []simpleRoute, known bool) {
	p := pass{plan: *plan}
	wanted := p.wantedRoutes(nil)
	routes = make([]simpleRoute, 0, len(wanted))
	for _, route := range wanted {
		for _, next := range route.hops {
			routes = append(routes, simpleRoute{route.routeKey, next})
		}
	}
	return routes, len(p.errs) == 0
}

func itself[T any](item T) T { return item }

// middlesOf leaves out the ends that are equal in two lists.
func middlesOf[T any](a, b []T, equal func(T, T) bool) (middleOfA, middleOfB []T) {
	for len(a) > 0 && len(b) > 0 && equal(a[0], b[0]) {
		a, b = a[1:], b[1:]
	}
	for len(a) > 0 && len(b) > 0 && equal(a[len(a)-1], b[len(b)-1]) {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	return a, b
}

// differenceOf compares two lists, in each of which the first item of a key counts. An item that replaces one of the same
// key is among those that come, and the replaced one is not among those that are gone.
func differenceOf[T, K comparable](old, wanted []T, keyOf func(T) K) (d difference[T], few bool) {
	oldMiddle, wantedMiddle := middlesOf(old, wanted, func(a, b T) bool { return a == b })
	before, after := firstByKey(oldMiddle, keyOf), firstByKey(wantedMiddle, keyOf)
	var touched []K
	for _, item := range slices.Concat(wantedMiddle, oldMiddle) {
		key := keyOf(item)
		was, wasThere := before[key]
		is, isThere := after[key]
		if (wasThere != isThere || was != is) && !slices.Contains(touched, key) {
			touched = append(touched, key)
		}
		if len(touched) > maxPatchItems {
			return d, false
		}
	}
	for _, key := range touched {
		hasKey := func(item T) bool { return keyOf(item) == key }
		switch was, is := slices.IndexFunc(old, hasKey), slices.IndexFunc(wanted, hasKey); {
		case is < 0:
			d.gone = append(d.gone, old[was])
		case was < 0 || old[was] != wanted[is]:
			d.come = append(d.come, wanted[is])
		}
	}
	return d, true
}

func firstByKey[T any, K comparable](items []T, keyOf func(T) K) map[K]T {
	first := make(map[K]T, len(items))
	for _, item := range slices.Backward(items) {
		first[keyOf(item)] = item
	}
	return first
}
