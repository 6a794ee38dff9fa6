package standalone

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"netagent/internal/addr"
	"netagent/pkg/neutron"
)

// choices are the addresses that were chosen for ports, by their requests' keys.
type choices map[string]netip.Addr

// request is an address that the file leaves out.
type request struct {
	key    string
	port   *port
	index  int
	subnet *subnet
	line   int
}

// newRequest is for the port's next address. Its key names the prefix and not the subnet, so that renaming a subnet
// renumbers nothing.
func newRequest(p *port, s *subnet, line int) request {
	var alike int
	for i, other := range p.subnets {
		if other == s && !p.FixedIPs[i].Address.IsValid() {
			alike++
		}
	}
	return request{key: fmt.Sprintf("%s %s %d", p.id, s.CIDR, alike), port: p, index: len(p.FixedIPs), subnet: s, line: line}
}

// chooseAddresses keeps each former choice that is still possible. For the rest, a DHCP port gets the last free
// address, which few files name, and any other port a place that follows from its id. So even without the former
// choices, one port's coming or going seldom moves another.
func (b *builder) chooseAddresses(former choices) choices {
	chosen := make(choices, len(b.requests))
	grant := func(r request, address netip.Addr) {
		r.port.FixedIPs[r.index].Address = address
		r.subnet.taken[address] = r.line
		chosen[r.key] = address
	}
	rank := map[bool]int{true: 0, false: 1}
	slices.SortFunc(b.requests, func(a, b request) int {
		return cmp.Or(rank[a.forDHCP()]-rank[b.forDHCP()], cmp.Compare(a.key, b.key))
	})
	open := slices.DeleteFunc(b.requests, func(r request) bool {
		address, s := former[r.key], r.subnet
		kept := s.free(address) && slices.ContainsFunc(s.pools, func(pool addressRange) bool { return pool.contains(address) })
		if kept {
			grant(r, address)
		}
		return kept
	})
	searches := map[*subnet]*search{}
	each(b.checker, open, func(r request) {
		if searches[r.subnet] == nil {
			searches[r.subnet] = newSearch(r.subnet)
		}
		search, start := searches[r.subnet], uint64(0)
		if !r.forDHCP() {
			sum := digest("address", r.key)
			start = binary.BigEndian.Uint64(sum[:]) % search.size
		}
		if address, found := search.firstFree(start); found {
			grant(r, address)
		} else if r.subnet.DynamicPool {
			b.fail(r.line, "the allocation pools of %s have no address left outside the dynamic_pool", r.subnet.CIDR)
		} else {
			b.fail(r.line, "the allocation pools of %s have no address left", r.subnet.CIDR)
		}
	})
	return chosen
}

func (r request) forDHCP() bool { return r.port.DeviceOwner == neutron.OwnerDHCP }

func (s *subnet) free(address netip.Addr) bool {
	_, taken := s.taken[address]
	return !taken && address != s.GatewayIP && !s.held[heldAddress{s.network.id, address}]
}

// search numbers the addresses of a subnet's pools, from the last one down.
type search struct {
	subnet *subnet
	// pools are cut to a size that keeps IPv6 addresses short.
	pools []countedPool
	size  uint64
	// skip leads from a place that is known to be taken to a later one, which keeps a full subnet cheap.
	skip map[uint64]uint64
}

type countedPool struct {
	first netip.Addr
	size  uint64
}

func newSearch(s *subnet) *search {
	result := &search{subnet: s, skip: map[uint64]uint64{}}
	for _, pool := range slices.Backward(s.pools) {
		const maxIPv6Pool = 1<<16 - 1
		size := low(pool.last) - low(pool.first) + 1
		if pool.first.Is6() && !pool.last.Less(addr.After(pool.first, maxIPv6Pool)) {
			size = maxIPv6Pool
		}
		result.pools = append(result.pools, countedPool{pool.first, size})
		result.size = result.size + size
	}
	return result
}

func low(address netip.Addr) uint64 {
	bytes := address.As16()
	return binary.BigEndian.Uint64(bytes[8:])
}

func (s *search) address(place uint64) netip.Addr {
	for _, pool := range s.pools {
		if place < pool.size {
			return addr.After(pool.first, pool.size-1-place)
		}
		place -= pool.size
	}
	return netip.Addr{}
}

func (s *search) firstFree(place uint64) (netip.Addr, bool) {
	var passed []uint64
	for uint64(len(s.skip)) < s.size {
		next, known := s.skip[place]
		if !known {
			if address := s.address(place); s.subnet.free(address) && !s.subnet.dynamic.contains(address) {
				for _, taken := range passed {
					s.skip[taken] = place
				}
				return address, true
			}
			next = (place + 1) % s.size
			s.skip[place] = next
		}
		passed = append(passed, place)
		place = next
	}
	return netip.Addr{}, false
}
