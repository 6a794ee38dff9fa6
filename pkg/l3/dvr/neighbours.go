package dvr

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"netagent/internal/queue"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// subnetNeighbours are the ports on one subnet of a distributed router. They are fetched once a sync, and kept
// current by notices.
type subnetNeighbours struct {
	// claims is nil until the first fetch.
	claims claims
	// entries are what claims come to, in the order of their addresses. They are nil after a change to more than one
	// claim, and are replaced rather than changed.
	entries []spec.Neighbour
	// stale has the next fetch of the router fetch the ports too.
	stale   bool
	fetches int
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

// NeighbourChanged takes a notice about one of the router's subnets.
func (r *Router) NeighbourChanged(notice neutron.NeighbourChanged) {
	r.mu.Lock()
	defer r.mu.Unlock()
	subnet := r.subnets[notice.SubnetID]
	if subnet == nil {
		return
	}
	subnet.forgetOldNotices()
	subnet.recent = slices.DeleteFunc(subnet.recent, func(old timedNotice) bool { return old.Address == notice.Address && old.MAC == notice.MAC })
	subnet.recent = append(subnet.recent, timedNotice{notice, time.Now()})
	if subnet.claims == nil {
		return
	}
	if ambiguous := subnet.claims.follow(notice); ambiguous {
		subnet.stale = true
		r.node.Loop.Fetch(r.id, queue.Live)
	}
	subnet.refreshEntry(notice.Address)
	r.node.Loop.Apply(r.id, queue.Live)
}

// refreshEntry follows a change to one claim.
func (s *subnetNeighbours) refreshEntry(address netip.Addr) {
	if s.entries == nil {
		return
	}
	var mac *neutron.MAC
	if claim, claimed := s.claims[address]; claimed {
		mac = new(claim.mac())
	}
	s.entries = plan.SetNeighbour(slices.Clone(s.entries), address, mac)
}

func subnetsOf(router *neutron.Router) (subnets []neutron.Subnet) {
	if router != nil {
		for _, port := range router.Interfaces {
			subnets = append(subnets, port.Subnets...)
		}
	}
	return subnets
}

// BeginFetch and EndFetch enclose FetchNeighbours and Fetched.
func (r *Router) BeginFetch() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fetches++
}

// EndFetch forgets the subnets that the router has left, once no fetch is in flight.
func (r *Router) EndFetch() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fetches--
	if r.fetches > 0 || len(r.subnets) == 0 {
		return
	}
	var subnets []neutron.Subnet
	if wanted := r.wanted.Load(); wanted != nil {
		subnets = subnetsOf(wanted.router)
	}
	maps.DeleteFunc(r.subnets, func(id neutron.ID, _ *subnetNeighbours) bool {
		return !slices.ContainsFunc(subnets, func(subnet neutron.Subnet) bool { return subnet.ID == id })
	})
}

// FetchNeighbours fetches the ports of the subnets that are new or stale or, afresh, of all.
func (r *Router) FetchNeighbours(ctx context.Context, router *neutron.Router, afresh bool) error {
	subnets := subnetsOf(router)
	due := r.subnetsDue(subnets, afresh)
	for _, subnet := range subnets {
		if due[subnet.ID] == nil {
			continue
		}
		if err := r.fetchSubnet(ctx, subnet, due[subnet.ID]); err != nil {
			return fmt.Errorf("list the ports of subnet %s: %w", subnet.ID, err)
		}
	}
	return nil
}

func (r *Router) subnetsDue(subnets []neutron.Subnet, afresh bool) map[neutron.ID]*subnetNeighbours {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.subnets == nil {
		r.subnets = map[neutron.ID]*subnetNeighbours{}
	}
	due := map[neutron.ID]*subnetNeighbours{}
	for _, subnet := range subnets {
		if r.subnets[subnet.ID] == nil {
			r.subnets[subnet.ID] = &subnetNeighbours{}
		}
		if known := r.subnets[subnet.ID]; afresh || known.claims == nil || known.stale {
			due[subnet.ID] = known
		}
	}
	return due
}

func (r *Router) fetchSubnet(ctx context.Context, subnet neutron.Subnet, into *subnetNeighbours) error {
	var fetched claims
	askedAt := time.Now()
	r.beginSubnetFetch(into)
	defer func() { r.endSubnetFetch(into, fetched, askedAt) }()
	ports, err := r.node.Server.SubnetPorts(ctx, subnet.ID)
	if err == nil {
		fetched = claimsOn(subnet, ports)
	}
	return err
}

func (r *Router) beginSubnetFetch(subnet *subnetNeighbours) {
	r.mu.Lock()
	defer r.mu.Unlock()
	subnet.forgetOldNotices()
	subnet.fetches++
	subnet.stale = false
}

// endSubnetFetch takes nil for a fetch that failed.
func (r *Router) endSubnetFetch(subnet *subnetNeighbours, fetched claims, askedAt time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	subnet.fetches--
	if fetched == nil {
		subnet.stale = true
		return
	}
	for _, notice := range subnet.recent {
		if !notice.Removed || notice.at.After(askedAt) {
			fetched.follow(notice.NeighbourChanged)
		}
	}
	fetched.continueFrom(subnet.claims)
	subnet.claims = fetched
	subnet.entries = nil
}

// Neighbours gives the MAC of each address, by subnet. The lists must not be changed.
func (r *Router) Neighbours() map[neutron.ID][]spec.Neighbour {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := make(map[neutron.ID][]spec.Neighbour, len(r.subnets))
	for id, subnet := range r.subnets {
		if subnet.entries == nil {
			for _, address := range slices.SortedFunc(maps.Keys(subnet.claims), netip.Addr.Compare) {
				subnet.entries = append(subnet.entries, spec.Neighbour{Address: address, MAC: subnet.claims[address].mac()})
			}
		}
		all[id] = subnet.entries
	}
	return all
}
