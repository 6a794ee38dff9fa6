package model

import (
	"net/netip"
	"slices"

	"netagent/pkg/neutron"
)

// Routes are those of option 121 or 249 in the order in which to send them when the option must be cut or shortened.
// Some clients read only an option's first piece, and some add routes one by one. So the default and metadata routes
// come first, then other routes with a next hop, then on-link ones; but each follows the on-link route to its next hop.
type Routes struct {
	list []neutron.Route
	// essential is the number of routes without which the option does harm: a client that is given it ignores the
	// router option (RFC 3442).
	essential int
}

func onLink(route neutron.Route) bool { return route.NextHop.IsUnspecified() }

func rankRoutes(routes []neutron.Route) *Routes {
	ranked, taken := new(Routes), make([]bool, len(routes))
	take := func(at int) {
		if at >= 0 && !taken[at] {
			taken[at] = true
			ranked.list = append(ranked.list, routes[at])
		}
	}
	takeWithNextHop := func(at int) {
		if at >= 0 && !onLink(routes[at]) {
			take(slices.IndexFunc(routes, func(other neutron.Route) bool { return onLink(other) && other.Destination.Contains(routes[at].NextHop) }))
		}
		take(at)
	}
	for _, destination := range []netip.Prefix{defaultRoute, metadataRoute} {
		takeWithNextHop(slices.IndexFunc(routes, func(route neutron.Route) bool { return route.Destination.Masked() == destination }))
	}
	ranked.essential = len(ranked.list)
	for at, route := range routes {
		if !onLink(route) {
			takeWithNextHop(at)
		}
	}
	for at := range routes {
		take(at)
	}
	return ranked
}

// Len is the number of routes.
func (r Routes) Len() int { return len(r.list) }

// EssentialSize is the length in bytes of the first routes, which must be sent if any are.
func (r Routes) EssentialSize() (size int) {
	for _, route := range r.list[:r.essential] {
		size += routeSize(route.Destination.Bits())
	}
	return size
}

// Cut returns as many whole routes as fit in room bytes, and the others.
func (r Routes) Cut(room int) (head, rest Routes) {
	count := 0
	for _, route := range r.list {
		room -= routeSize(route.Destination.Bits())
		if room < 0 {
			break
		}
		count++
	}
	return Routes{r.list[:count], min(r.essential, count)}, Routes{r.list[count:], max(r.essential-count, 0)}
}

// AppendWire appends the routes as RFC 3442 encodes them.
func (r Routes) AppendWire(wire []byte) []byte { return appendRoutes(wire, r.list) }

// Routes returns the routes of option 121 or 249, if its value is routes.
func (o *Option) Routes() (Routes, bool) {
	if o.value.routes == nil || !o.holdsRoutes() {
		return Routes{}, false
	}
	return *o.value.routes, true
}

func (o *Option) holdsRoutes() bool {
	return !o.IPv6 && (o.Code == CodeRoutes || o.Code == CodeRoutesMicrosoft)
}

// WithRoutes returns the option with another value.
func (o *Option) WithRoutes(routes Routes) Option {
	changed := *o
	changed.value = routesValue(routes.list)
	return changed
}

func routeSize(bits int) int { return 1 + (bits+7)/8 + 4 }

func appendRoutes(wire []byte, routes []neutron.Route) []byte {
	for _, route := range routes {
		bits := route.Destination.Bits()
		wire = append(wire, byte(bits))
		wire = append(wire, route.Destination.Masked().Addr().AsSlice()[:(bits+7)/8]...)
		wire = append(wire, route.NextHop.AsSlice()...)
	}
	return wire
}

// decodeRoutes returns nil for bytes that are not routes.
func decodeRoutes(wire []byte) *Routes {
	var routes []neutron.Route
	for len(wire) > 0 {
		bits := int(wire[0])
		size := routeSize(bits)
		if bits > 32 || size > len(wire) {
			return nil
		}
		var destination [4]byte
		copy(destination[:], wire[1:size-4])
		routes = append(routes, neutron.Route{
			Destination: netip.PrefixFrom(netip.AddrFrom4(destination), bits), NextHop: netip.AddrFrom4([4]byte(wire[size-4:])),
		})
		wire = wire[size:]
	}
	return rankRoutes(routes)
}
