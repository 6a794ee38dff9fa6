package netutil

import (
	"errors"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Observe reads the namespace. The error matches fs.ErrNotExist if it is missing.
func Observe(ns spec.Namespace) (observed spec.Observed, err error) {
	var kernel *netlink.Handle
	err = namespace.Do(ns, func() error {
		usage, err := conntrack.HostUsage()
		if err != nil {
			return err
		}
		observed.Flows, observed.MaxFlows = usage.Entries, usage.Limit
		kernel, err = namespace.NewHandle()
		return err
	})
	if err != nil {
		return spec.Observed{}, err
	}
	defer kernel.Close()
	links, linksErr := namespace.Links(kernel)
	addresses, addressesErr := namespace.Addresses(kernel)
	byName := make(map[string]netlink.Link, len(links))
	for _, link := range links {
		byName[link.Attrs().Name] = link
		if link.Attrs().Name != "lo" {
			observed.Links = append(observed.Links, observeLink(link, addresses))
		}
	}
	routes, routesErr := readRoutes(kernel, byName)
	for _, route := range routes {
		if route.raw.Type == unix.RTN_UNICAST {
			observed.Routes = append(observed.Routes, route.exported())
		}
	}
	rules, rulesErr := namespace.Rules(kernel)
	for _, raw := range rules {
		if rule, _ := ruleOf(raw); isIPFamily(raw.Family) && !slices.Contains(builtinRules, rule) {
			observed.Rules = append(observed.Rules, rule)
		}
	}
	observed.Neighbours, err = readNeighbours(kernel, byName)
	if err := errors.Join(linksErr, addressesErr, routesErr, rulesErr, err); err != nil {
		return spec.Observed{}, err
	}
	return observed, nil
}

// LinkMAC reads one device's MAC, however many the namespace has. It is zero if the device or the namespace is missing.
func LinkMAC(ns spec.Namespace, device string) (mac [6]byte, err error) {
	link, err := findLink(ns, device)
	if link == nil {
		return mac, err
	}
	return addr.MAC(link.Attrs().HardwareAddr), nil
}

func observeLink(link netlink.Link, addresses []netlink.Addr) spec.ObservedLink {
	actual := link.Attrs()
	observed := spec.ObservedLink{Name: actual.Name, MAC: addr.MAC(actual.HardwareAddr), MTU: actual.MTU, Up: namespace.IsUp(link)}
	if counters := actual.Statistics; counters != nil {
		observed.RxBytes, observed.TxBytes = counters.RxBytes, counters.TxBytes
		observed.RxPackets, observed.TxPackets = counters.RxPackets, counters.TxPackets
	}
	for _, address := range addresses {
		if address.LinkIndex == actual.Index {
			observed.Addresses = append(observed.Addresses, addr.FromIPNet(address.IPNet))
		}
	}
	return observed
}

func (r routeEntry) exported() spec.Route {
	route := spec.Route{Destination: r.destination, Device: r.hops[0].device}
	if r.table != unix.RT_TABLE_MAIN {
		route.Table = r.table
	}
	for _, hop := range r.hops {
		if hop.gateway.IsValid() {
			route.Via = append(route.Via, hop.gateway)
		}
		if hop.device != route.Device {
			route.Device = ""
		}
	}
	return route
}
