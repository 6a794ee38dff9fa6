// Package nud finds out whether a neighbour is there, by the kernel's neighbour unreachability detection. The kernel
// sends the ARP request or neighbour solicitation and reads the answer, so no packet reaches this process.
package nud

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"netagent/internal/addr"
	"netagent/internal/wait"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// patience covers the kernel's second request, which follows the first after a second.
const patience = 1100 * time.Millisecond

// known are the states in which the kernel has the neighbour's MAC, and may ask again.
const known = netlink.NUD_REACHABLE | netlink.NUD_STALE | netlink.NUD_DELAY | netlink.NUD_PROBE

// Neighbour is an address on the link of a device.
type Neighbour struct {
	Namespace spec.Namespace
	Device    string
	Address   netip.Addr
	// OwnMAC allows asking from a device that has no address. Otherwise that is taken for an HA standby's, which must
	// not speak with the MAC that it shares.
	OwnMAC bool
}

// entry is a neighbour with an open handle.
type entry struct {
	kernel  *netlink.Handle
	link    netlink.Link
	address netip.Addr
}

func open(n Neighbour) (entry, error) {
	kernel, err := namespace.Netlink(n.Namespace)
	if err != nil {
		return entry{}, err
	}
	link, err := kernel.LinkByName(n.Device)
	if err != nil {
		kernel.Close()
		return entry{}, fmt.Errorf("find %s in %s: %w", n.Device, n.Namespace, err)
	}
	return entry{kernel, link, n.Address}, nil
}

func (e entry) family() int {
	if e.address.Is4() {
		return netlink.FAMILY_V4
	}
	return netlink.FAMILY_V6
}

// state is NUD_NONE if the kernel has no entry, or cannot be asked.
func (e entry) state() int {
	listed, _ := namespace.WholeDump(func() ([]netlink.Neigh, error) { return e.kernel.NeighList(e.link.Attrs().Index, e.family()) })
	if at := slices.IndexFunc(listed, func(n netlink.Neigh) bool { return addr.FromIP(n.IP) == e.address }); at >= 0 {
		return listed[at].State
	}
	return netlink.NUD_NONE
}

// solicit leaves a known MAC in use, so traffic goes on meanwhile.
func (e entry) solicit(ownMAC bool) error {
	if !ownMAC {
		if held, _ := e.kernel.AddrList(e.link, e.family()); len(held) == 0 {
			return errors.New("the device has no address")
		}
	}
	request := &netlink.Neigh{LinkIndex: e.link.Attrs().Index, IP: e.address.AsSlice()}
	switch state := e.state(); {
	case state&(netlink.NUD_PERMANENT|netlink.NUD_NOARP) != 0:
		return errors.New("the entry is static")
	case state&known != 0:
		request.State = netlink.NUD_PROBE
	default:
		request.Flags = netlink.NTF_USE
	}
	return e.kernel.NeighSet(request)
}

// Needed reports whether the kernel has had a packet for the neighbour, or from it.
func Needed(n Neighbour) bool {
	e, err := open(n)
	if err != nil {
		return false
	}
	defer e.kernel.Close()
	return e.state() != netlink.NUD_NONE
}

// NextHop returns the neighbour to which a namespace's own packets for a destination go, and whether that is Needed.
func NextHop(ns spec.Namespace, destination netip.Addr) (_ Neighbour, needed bool, _ error) {
	kernel, err := namespace.Netlink(ns)
	if err != nil {
		return Neighbour{}, false, err
	}
	defer kernel.Close()
	routes, err := kernel.RouteGet(destination.AsSlice())
	if err != nil || len(routes) == 0 {
		return Neighbour{}, false, errors.Join(fmt.Errorf("%s has no route to %s", ns, destination), err)
	}
	link, err := kernel.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return Neighbour{}, false, err
	}
	hop := Neighbour{Namespace: ns, Device: link.Attrs().Name, Address: destination}
	if routes[0].Gw != nil {
		hop.Address = addr.FromIP(routes[0].Gw)
	}
	return hop, entry{kernel, link, hop.Address}.state() != netlink.NUD_NONE, nil
}

// Answer is what came of asking a group.
type Answer struct {
	// Asked counts the members that could be asked.
	Asked int
	// From is a member that answered, if one did.
	From *Neighbour
}

// Ask asks all members of all groups at once. It returns when one of each group has answered, or after about a second.
func Ask(ctx context.Context, groups [][]Neighbour) []Answer {
	type question struct {
		entry
		answer *Answer
		member *Neighbour
	}
	answers := make([]Answer, len(groups))
	var waiting []question
	for i, group := range groups {
		for j, member := range group {
			e, err := open(member)
			if err != nil {
				continue
			}
			defer e.kernel.Close()
			if e.solicit(member.OwnMAC) == nil {
				answers[i].Asked++
				waiting = append(waiting, question{e, &answers[i], &group[j]})
			}
		}
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	const firstInterval, longestInterval = 2 * time.Millisecond, 200 * time.Millisecond
	for interval := firstInterval; len(waiting) > 0 && ctx.Err() == nil; interval = min(2*interval, longestInterval) {
		wait.For(ctx, interval)
		for _, q := range waiting {
			if q.answer.From == nil && q.state() == netlink.NUD_REACHABLE {
				q.answer.From = q.member
			}
		}
		waiting = slices.DeleteFunc(waiting, func(q question) bool { return q.answer.From != nil })
	}
	return answers
}
