package health

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"netagent/pkg/inspect"
	"netagent/pkg/netutil/nud"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// maxRouters is how many routers ask, so that one whose port is not wired does not speak for all.
const maxRouters = 3

type gateway struct {
	network neutron.ID
	address netip.Addr
}

type gateways struct {
	// needed has each gateway that a router has needed, with the way by which it last answered or was needed.
	needed map[gateway]nud.Neighbour
}

// waysToGateways lists the devices from which each gateway can be asked.
func waysToGateways(layouts []inspect.Layout) map[gateway][]nud.Neighbour {
	ways := map[gateway][]nud.Neighbour{}
	listed := map[nud.Neighbour]bool{}
	for _, layout := range layouts {
		for _, device := range layout.Devices {
			for _, address := range device.Gateways {
				to := gateway{device.NetworkID, address}
				way := nud.Neighbour{Namespace: spec.Namespace(device.Namespace), Device: device.Name, Address: address}
				if !listed[way] {
					listed[way] = true
					ways[to] = append(ways[to], way)
				}
			}
		}
	}
	return ways
}

func (g *gateways) check(ctx context.Context, layouts []inspect.Layout) (checks []inspect.Check) {
	ways := waysToGateways(layouts)
	g.findNeeded(ways)
	asked := slices.SortedFunc(maps.Keys(g.needed), func(a, b gateway) int {
		return cmp.Or(cmp.Compare(a.network, b.network), a.address.Compare(b.address))
	})
	groups := make([][]nud.Neighbour, len(asked))
	for i, to := range asked {
		if at := slices.Index(ways[to], g.needed[to]); at >= 0 {
			ways[to][0], ways[to][at] = ways[to][at], ways[to][0]
		}
		groups[i] = ways[to][:min(len(ways[to]), maxRouters)]
	}
	for i, answer := range nud.Ask(ctx, groups) {
		to := asked[i]
		check := inspect.Check{Kind: inspect.CheckGateway, Subject: to.address.String(), NetworkID: to.network, OK: answer.From != nil}
		check.ProjectID = soleProject(layouts, to.network)
		protocol := "ARP"
		if to.address.Is6() {
			protocol = "neighbour solicitations"
		}
		switch {
		case answer.Asked == 0:
			continue
		case check.OK:
			g.needed[to] = *answer.From
			check.Text = fmt.Sprintf("the gateway %s answers %s", to.address, protocol)
		default:
			check.Text = fmt.Sprintf("the gateway %s of external network %s does not answer %s", to.address, to.network, protocol)
		}
		checks = append(checks, check)
	}
	return checks
}

// soleProject returns the one project whose routers are on a network, if other projects' are on other networks. A tenant can
// make an external network of its own, with a gateway that never answers.
func soleProject(layouts []inspect.Layout, network neutron.ID) string {
	there, all := map[string]bool{}, map[string]bool{}
	var project string
	for _, layout := range layouts {
		for _, device := range layout.Devices {
			if len(device.Gateways) == 0 {
				continue
			}
			all[layout.ProjectID] = true
			if device.NetworkID == network {
				project = layout.ProjectID
				there[project] = true
			}
		}
	}
	if len(there) == 1 && len(all) > 1 {
		return project
	}
	return ""
}

func (g *gateways) findNeeded(ways map[gateway][]nud.Neighbour) {
	needed := map[gateway]nud.Neighbour{}
	for to, all := range ways {
		if way, known := g.needed[to]; known {
			needed[to] = way
			continue
		}
		deadline := time.Now().Add(searchTimeout / time.Duration(len(ways)))
		for _, way := range all {
			if nud.Needed(way) {
				needed[to] = way
				break
			}
			if time.Now().After(deadline) {
				break
			}
		}
	}
	g.needed = needed
}

// ActivePeers says of each of these HA routers whether another host holds its primary VIP, be that host's agent
// netagent or the stock one. A router that cannot ask is left out.
func (m *Monitor) ActivePeers(routers []neutron.ID) map[neutron.ID]bool {
	if len(routers) == 0 {
		return nil
	}
	var asking []neutron.ID
	var groups [][]nud.Neighbour
	for _, layout := range m.options.Layouts() {
		for _, device := range layout.Devices {
			if device.PrimaryVIP.IsValid() && slices.Contains(routers, layout.ID) {
				asking = append(asking, layout.ID)
				groups = append(groups, []nud.Neighbour{{
					Namespace: spec.Namespace(device.Namespace), Device: device.Name, Address: device.PrimaryVIP, OwnMAC: true,
				}})
			}
		}
	}
	active := map[neutron.ID]bool{}
	for i, answer := range nud.Ask(context.Background(), groups) {
		if answer.Asked > 0 {
			active[asking[i]] = answer.From != nil
		}
	}
	return active
}
