package top

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"netagent/pkg/inspect"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// onNetwork is a guest's address.
type onNetwork struct {
	network neutron.ID
	address netip.Addr
}

// connections has, for each router that was gone through, each guest's number of them.
type connections map[neutron.ID]map[onNetwork]int

// countConnections begins with the routers that have the most, and begins no more once ctx has ended: for each, the kernel
// goes through the whole host's table.
func countConnections(ctx context.Context, layouts []inspect.Layout, counters []routerCounters) connections {
	var order []int
	counted := connections{}
	for i, layout := range layouts {
		if counters[i].connections > 0 {
			order = append(order, i)
		} else {
			counted[layout.ID] = nil
		}
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(counters[b].connections, counters[a].connections) })
	for _, i := range order {
		if byGuest, err := connectionsOf(layouts[i]); err == nil {
			counted[layouts[i].ID] = byGuest
		}
		if ctx.Err() != nil {
			break
		}
	}
	return counted
}

// connectionsOf takes the larger of two namespaces' counts, since both of a distributed router's may track a connection.
func connectionsOf(router inspect.Layout) (map[onNetwork]int, error) {
	most := map[onNetwork]int{}
	for _, ns := range router.Namespaces() {
		here := map[onNetwork]int{}
		err := conntrack.Walk(spec.Namespace(ns), func(flow conntrack.Flow) {
			// The guest has opened the connection, or else answers it.
			for _, end := range [...]netip.Addr{flow.Source.Addr(), flow.ReplySource.Addr()} {
				if guest, found := guestAt(router, end); found {
					here[guest]++
					return
				}
			}
		})
		if err != nil {
			return nil, err
		}
		for guest, count := range here {
			most[guest] = max(most[guest], count)
		}
	}
	return most, nil
}

func guestAt(router inspect.Layout, address netip.Addr) (_ onNetwork, found bool) {
	for _, device := range router.Devices {
		if slices.ContainsFunc(device.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(address) }) {
			return onNetwork{device.NetworkID, address}, true
		}
	}
	return onNetwork{}, false
}
