package l3

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"netagent/internal/queue"
	"netagent/pkg/guest/holder"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
)

// subnetNeighbours are the ports on one subnet of a distributed router. They are fetched once a sync, and kept
// current by notices.
type subnetNeighbours struct {
	// claims is nil until the first fetch.
	claims claims
	// doubtful has the next fetch of the router fetch the ports too.
	doubtful bool
	fetches  int
	// recent are replayed over an answer. It may be older, or leave out a port whose binding is not finished.
	recent []timedNotice
}

type timedNotice struct {
	neutron.NeighbourChanged
	at time.Time
}

// bindingTime is ample for the server to bind a port of which it has told.
const bindingTime = 10 * time.Second

func (s *subnetNeighbours) forgetOldNotices() {
	for s.fetches == 0 && len(s.recent) > 0 && time.Since(s.recent[0].at) > bindingTime {
		s.recent = s.recent[1:]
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
	subnet.forgetOldNotices()
	subnet.recent = slices.DeleteFunc(subnet.recent, func(old timedNotice) bool { return old.Address == notice.Address && old.MAC == notice.MAC })
	subnet.recent = append(subnet.recent, timedNotice{notice, time.Now()})
	if subnet.claims == nil {
		return
	}
	if subnet.claims.follow(notice) {
		subnet.doubtful = true
		a.liveFetches.Add(r.id, queue.Live)
	}
	a.applies.Add(r.id, queue.Live)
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

// fetchNeighbours fetches the subnets that are new to a router or doubtful or, afresh, all of them.
func (a *Agent) fetchNeighbours(ctx context.Context, router *neutron.Router, afresh bool) error {
	due := a.neighboursDue(router, afresh)
	for _, subnet := range subnetsOf(router) {
		if due[subnet.ID] == nil {
			continue
		}
		if err := a.fetchSubnet(ctx, subnet, due[subnet.ID]); err != nil {
			return fmt.Errorf("list the ports of subnet %s: %w", subnet.ID, err)
		}
	}
	return nil
}

func (a *Agent) neighboursDue(router *neutron.Router, afresh bool) map[neutron.ID]*subnetNeighbours {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	r, due := a.routers[router.ID], map[neutron.ID]*subnetNeighbours{}
	if r.neighbours == nil {
		r.neighbours = map[neutron.ID]*subnetNeighbours{}
	}
	for _, subnet := range subnetsOf(router) {
		if r.neighbours[subnet.ID] == nil {
			r.neighbours[subnet.ID] = &subnetNeighbours{}
		}
		if known := r.neighbours[subnet.ID]; afresh || known.claims == nil || known.doubtful {
			due[subnet.ID] = known
		}
	}
	return due
}

func (a *Agent) fetchSubnet(ctx context.Context, subnet neutron.Subnet, into *subnetNeighbours) error {
	var fetched claims
	askedAt := time.Now()
	a.beginSubnetFetch(into)
	defer func() { a.endSubnetFetch(into, fetched, askedAt) }()
	ports, err := a.options.Server.SubnetPorts(ctx, subnet.ID)
	if err == nil {
		fetched = claimsOn(subnet, ports)
	}
	return err
}

func (a *Agent) beginSubnetFetch(subnet *subnetNeighbours) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	subnet.forgetOldNotices()
	subnet.fetches++
	subnet.doubtful = false
}

// endSubnetFetch takes nil for a fetch that failed.
func (a *Agent) endSubnetFetch(subnet *subnetNeighbours, fetched claims, askedAt time.Time) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	subnet.fetches--
	if fetched == nil {
		subnet.doubtful = true
		return
	}
	for _, notice := range subnet.recent {
		if !notice.Removed || notice.at.After(askedAt) {
			fetched.follow(notice.NeighbourChanged)
		}
	}
	fetched.continueFrom(subnet.claims)
	subnet.claims = fetched
}

func (a *Agent) neighboursOf(r *router) map[neutron.ID]map[netip.Addr]neutron.MAC {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	all := make(map[neutron.ID]map[netip.Addr]neutron.MAC, len(r.neighbours))
	for id, subnet := range r.neighbours {
		all[id] = make(map[netip.Addr]neutron.MAC, len(subnet.claims))
		for address, claim := range subnet.claims {
			all[id][address] = claim.mac()
		}
	}
	return all
}

// sharedAddresses lists a router's interfaces behind which several ports may use one address.
func (a *Agent) sharedAddresses(r *router, router *neutron.Router) (interfaces []holder.Interface) {
	if !router.Distributed {
		return nil
	}
	a.mutex.Lock()
	defer a.mutex.Unlock()
	for _, port := range plan.Interfaces(router) {
		shared := map[netip.Addr][]neutron.MAC{}
		for _, subnet := range port.Subnets {
			if known := r.neighbours[subnet.ID]; known != nil {
				known.claims.addShared(shared)
			}
		}
		if len(shared) > 0 {
			interfaces = append(interfaces, holder.Interface{Device: port.ID.Device("qr-"), MAC: port.MAC, Claims: shared})
		}
	}
	return interfaces
}

// followSharedAddresses has each shared address's entry follow the machine that holds it.
func (a *Agent) followSharedAddresses(r *router, router *neutron.Router) error {
	found := func(address netip.Addr, holders []neutron.MAC) bool {
		changed := a.noteHolders(r, address, holders)
		if changed {
			a.applies.Add(r.id, queue.Live)
		}
		return changed
	}
	return unlessMissing(a.holders.Watch(monitor.Namespace(plan.RouterNamespace(r.id)), a.sharedAddresses(r, router), found))
}

func (a *Agent) noteHolders(r *router, address netip.Addr, holders []neutron.MAC) (changed bool) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	for _, subnet := range r.neighbours {
		if before := subnet.claims[address]; before.shared() {
			after := before.heldBy(holders)
			subnet.claims[address] = after
			changed = changed || after.mac() != before.mac()
		}
	}
	return changed
}

// adoptHolders leaves each shared address where the agent before had it, until its machines have been asked.
func (a *Agent) adoptHolders(r *router, router *neutron.Router) error {
	if len(a.sharedAddresses(r, router)) == 0 {
		return nil
	}
	observed, err := netutil.Observe(plan.RouterNamespace(r.id))
	for _, neighbour := range observed.Neighbours {
		a.noteHolders(r, neighbour.Address, []neutron.MAC{neighbour.MAC})
	}
	return unlessMissing(err)
}
