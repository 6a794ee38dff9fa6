package l3

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"netagent/internal/queue"
	"netagent/pkg/neutron"
)

// subnetNeighbours are the ports on one subnet of a distributed router. They are fetched once a sync, and kept
// current by notices.
type subnetNeighbours struct {
	// entries is nil until the first fetch.
	entries map[netip.Addr]neutron.MAC
	fetches int
	// late are the notices that came during a fetch, to replay over its answer.
	late []neutron.NeighbourChanged
}

func (s *subnetNeighbours) follow(notice neutron.NeighbourChanged) {
	if !notice.Removed {
		s.entries[notice.Address] = notice.MAC
	} else if s.entries[notice.Address] == notice.MAC {
		delete(s.entries, notice.Address)
	}
}

func (a *Agent) neighbourChanged(notice neutron.NeighbourChanged) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	r := a.routers[notice.RouterID]
	if r == nil || r.neighbours[notice.SubnetID] == nil {
		return
	}
	subnet := r.neighbours[notice.SubnetID]
	if subnet.fetches > 0 {
		subnet.late = append(subnet.late, notice)
	}
	if subnet.entries != nil {
		subnet.follow(notice)
		a.applies.Add(r.id, queue.Live)
	}
}

func subnetsOf(router *neutron.Router) (subnets []neutron.Subnet) {
	if router != nil {
		for _, port := range router.Interfaces {
			subnets = append(subnets, port.Subnets...)
		}
	}
	return subnets
}

func hasSubnet(router *neutron.Router, id neutron.ID) bool {
	return slices.ContainsFunc(subnetsOf(router), func(subnet neutron.Subnet) bool { return subnet.ID == id })
}

// pruneNeighbours needs Agent.mutex, and no fetch in flight.
func (r *router) pruneNeighbours() {
	maps.DeleteFunc(r.neighbours, func(id neutron.ID, _ *subnetNeighbours) bool { return !hasSubnet(r.wanted(), id) })
}

// fetchNeighbours fetches the subnets that are new to a router or, afresh, all of them.
func (a *Agent) fetchNeighbours(ctx context.Context, router *neutron.Router, afresh bool) error {
	subnets := subnetsOf(router)
	a.mutex.Lock()
	r := a.routers[router.ID]
	if r.neighbours == nil {
		r.neighbours = map[neutron.ID]*subnetNeighbours{}
	}
	for _, subnet := range subnets {
		if r.neighbours[subnet.ID] == nil {
			r.neighbours[subnet.ID] = &subnetNeighbours{}
		}
	}
	known := maps.Clone(r.neighbours)
	subnets = slices.DeleteFunc(subnets, func(subnet neutron.Subnet) bool { return !afresh && known[subnet.ID].entries != nil })
	a.mutex.Unlock()

	for _, subnet := range subnets {
		if err := a.fetchSubnet(ctx, subnet, known[subnet.ID]); err != nil {
			return fmt.Errorf("list the ports of subnet %s: %w", subnet.ID, err)
		}
	}
	return nil
}

func (a *Agent) fetchSubnet(ctx context.Context, subnet neutron.Subnet, into *subnetNeighbours) error {
	a.mutex.Lock()
	into.fetches++
	a.mutex.Unlock()
	ports, err := a.options.Server.SubnetPorts(ctx, subnet.ID)

	a.mutex.Lock()
	defer a.mutex.Unlock()
	if err == nil {
		into.entries = neighboursOn(subnet, ports)
		for _, notice := range into.late {
			into.follow(notice)
		}
	}
	if into.fetches--; into.fetches == 0 {
		into.late = nil
	}
	return err
}

// neighboursOn lets no allowed address pair take an address that is another bound port's own.
func neighboursOn(subnet neutron.Subnet, ports []neutron.Port) map[netip.Addr]neutron.MAC {
	entries := map[netip.Addr]neutron.MAC{}
	for _, port := range ports {
		for _, pair := range port.AllowedAddressPairs {
			if address := pair.Prefix.Addr(); pair.Prefix.IsSingleIP() && subnet.CIDR.Contains(address) {
				entries[address] = pair.MAC
			}
		}
	}
	for _, port := range ports {
		for _, fixed := range port.FixedIPs {
			switch {
			case fixed.SubnetID != subnet.ID:
			case port.IsRouterInterface():
				delete(entries, fixed.Address)
			case port.DeviceOwner != ownerLoadBalancer:
				entries[fixed.Address] = port.MAC
			}
		}
	}
	return entries
}

// ownerLoadBalancer holds an address that another port answers for.
const ownerLoadBalancer = "neutron:LOADBALANCERV2"

func (a *Agent) neighboursOf(r *router) map[neutron.ID]map[netip.Addr]neutron.MAC {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	all := make(map[neutron.ID]map[netip.Addr]neutron.MAC, len(r.neighbours))
	for id, subnet := range r.neighbours {
		all[id] = maps.Clone(subnet.entries)
	}
	return all
}
