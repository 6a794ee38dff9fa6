package dhcp

import (
	"maps"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

const (
	// relayMemory is how long the kernel keeps a neighbour entry that is not used.
	relayMemory = time.Minute
	// A remembered relay keeps its entry alive at no cost, so these stay well below the kernel's 1,024 entries.
	maxRelaysOfNetwork, maxRelaysOfHost = 32, 256
)

// neighbour is a relay, or a client that is reached like one: by an entry that the kernel makes for its address.
type neighbour struct {
	network neutron.ID
	device  string
	address netip.Addr
}

// recentRelays holds when each was last sent to. It stands in for the neighbour table, which takes netlink to read.
type recentRelays map[neighbour]time.Time

// renew reports whether a relay is remembered, and if so keeps it for longer.
func (r recentRelays) renew(relay neighbour, now time.Time) bool {
	last, known := r[relay]
	if !known || now.Sub(last) >= relayMemory {
		return false
	}
	r[relay] = now
	return true
}

// add remembers a relay if there is room. None gives way, so that made-up relays cannot push out one that is in use.
func (r recentRelays) add(relay neighbour, now time.Time) {
	maps.DeleteFunc(r, func(_ neighbour, last time.Time) bool { return now.Sub(last) >= relayMemory })
	ofNetwork := 0
	for other := range r {
		if other.network == relay.network {
			ofNetwork++
		}
	}
	if ofNetwork < maxRelaysOfNetwork && len(r) < maxRelaysOfHost {
		r[relay] = now
	}
}

// sendByRouting leaves it to the kernel to find the way. It returns the reason if the reply was not sent.
func (s *Server) sendByRouting(endpoint *Endpoint, d *datagram, reply udpPacket) result {
	if to := reply.to.Addr(); endpoint.resolves(to) && !s.allowNeighbour(d.fd, neighbour{endpoint.Network.ID, endpoint.Device, to}) {
		return rateLimited
	}
	return failureOf(d.sendUDP(reply))
}

func (s *Server) allowNeighbour(fd int, relay neighbour) bool {
	now := time.Now()
	if s.service.relays.renew(relay, now) {
		return !isBackedUp(fd) || s.backedUp.AllowGuest(relay.address)
	}
	if !s.newRelays.Allow() || !s.service.allNewRelays.Allow() {
		return false
	}
	s.service.relays.add(relay, now)
	return true
}

// isBackedUp reports whether unsent packets take a quarter of a socket's buffer. Those for a neighbour that does not
// answer wait there, and would leave no room for the replies to real relays.
func isBackedUp(fd int) bool {
	var memory [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(memory))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&memory)), uintptr(unsafe.Pointer(&size)), 0)
	return errno == 0 && memory[unix.SK_MEMINFO_WMEM_ALLOC] > memory[unix.SK_MEMINFO_SNDBUF]/4
}

// resolves reports whether a packet to an address makes a neighbour entry for that address, rather than use a
// gateway's. Without a route, the kernel takes every IPv4 address to be on the link of a bound socket.
func (e *Endpoint) resolves(to netip.Addr) bool {
	if subnet := e.Network.SubnetContaining(to); subnet != nil && subnet.Local {
		return true
	}
	if to.Is6() {
		return to.IsLinkLocalUnicast()
	}
	return !slices.ContainsFunc(e.Network.Subnets, func(s model.Subnet) bool { return s.Self.Is4() && s.GatewayIP.IsValid() })
}
