// Package trace walks a packet through a spec.Plan as the kernel would: netfilter's hooks, NAT and routing. It is pure.
package trace

import (
	"net/netip"
	"slices"

	"netagent/pkg/netutil/spec"
)

// Packet is what rules and routes can see of one. A flow's first packet is a TCP SYN, a datagram or an echo request.
type Packet struct {
	// Source and Destination have the port 0 in a protocol without ports.
	Source, Destination netip.AddrPort
	Protocol            uint8
	// Out is empty until the packet is routed.
	In, Out        string
	Mark, ConnMark uint32
	// Answer marks the reply to a flow's first packet.
	Answer bool
	// DNATed and SNATed are the flow's, and so hold for its answers too.
	DNATed, SNATed, Untracked bool
	// IPsec is set if the packet was decrypted, or will be encrypted.
	IPsec spec.IPsecDirection
}

// State is empty for a packet that is not tracked.
func (p Packet) State() spec.FlowStates {
	switch {
	case p.Untracked:
		return 0
	case p.Answer:
		return spec.StateEstablished
	}
	return spec.StateNew
}

// Hook is one of netfilter's, under the name of its built-in chain.
type Hook string

// The hooks that a packet from outside can pass.
const (
	Prerouting  Hook = "PREROUTING"
	Input       Hook = "INPUT"
	Forward     Hook = "FORWARD"
	Postrouting Hook = "POSTROUTING"
)

// Fate is how a walk ends.
type Fate int

// The fates.
const (
	Forwarded Fate = iota
	// Delivered means that the packet is for the namespace itself.
	Delivered
	Dropped
	Rejected
	NoRoute
)

// Crossing is a packet's way through one table at one hook.
type Crossing struct {
	Hook          Hook
	Table         spec.Table
	Before, After Packet
	// EndedIn is the plan's chain that the hook jumped to, if a rule in or below it gave a verdict.
	EndedIn string
}

// Walk is a packet's way through one namespace.
type Walk struct {
	// Routed is the packet as routing saw it, and Left as it was at the end.
	Arrived, Routed, Left Packet
	Fate                  Fate
	// Route is set for a packet that was routed onward. Its Device is never empty.
	Route     spec.Route
	Crossings []Crossing
	// Matched are the rules that the packet met, in order. The last one has dropped or rejected it, if any has.
	Matched []spec.FirewallRule
}

// NextHops are the neighbours to one of which a forwarded packet goes.
func (w Walk) NextHops() []netip.Addr {
	if len(w.Route.Via) > 0 {
		return w.Route.Via
	}
	return []netip.Addr{w.Left.Destination.Addr()}
}

// Namespace is a plan, with what the kernel adds to it.
type Namespace struct {
	Plan *spec.Plan
	// Learned are routes that no plan has, such as an advertised default route.
	Learned []spec.Route
	// Tunnelled, if set, reports whether an IPsec policy covers the traffic between two addresses.
	Tunnelled func(local, peer netip.Addr) bool
}

// Receive walks the first packet of a flow, which has come in by the device that it names.
func (n Namespace) Receive(packet Packet) Walk {
	arrived := Packet{Source: packet.Source, Destination: packet.Destination, Protocol: packet.Protocol, In: packet.In}
	return n.walk(arrived, nil)
}

// Answer walks the reply to a packet that was forwarded.
func (n Namespace) Answer(first Walk) Walk {
	left := first.Left
	return n.walk(Packet{
		Source: left.Destination, Destination: left.Source, Protocol: left.Protocol, In: left.Out,
		Answer: true, ConnMark: left.ConnMark, DNATed: left.DNATed, SNATed: left.SNATed,
	}, &first.Arrived)
}

// walker is one walk under way.
type walker struct {
	Walk
	plan   *spec.Plan
	packet Packet
	chains map[spec.ChainKey][]spec.FirewallRule
	// first is the packet that this one answers, as it arrived.
	first *Packet
}

func (n Namespace) walk(packet Packet, first *Packet) Walk {
	if n.Tunnelled != nil && n.Tunnelled(packet.Destination.Addr(), packet.Source.Addr()) {
		packet.IPsec = spec.IPsecIn
	}
	w := &walker{Walk: Walk{Arrived: packet}, plan: n.Plan, packet: packet, first: first}
	w.chains = chainsOf(n.Plan.Firewall, packet.Source.Addr().Is6())
	w.run(n)
	w.Left = w.packet
	return w.Walk
}

func (w *walker) run(n Namespace) {
	if !w.pass(Prerouting, spec.Raw, spec.Mangle, spec.NAT) {
		return
	}
	w.Routed = w.packet
	if w.Fate == Delivered || Holds(n.Plan, w.packet.Destination.Addr()) {
		w.Fate = Delivered
		w.pass(Input, spec.Mangle, spec.Filter)
		return
	}
	route, found := n.route(w.packet)
	if !found {
		w.Fate = NoRoute
		return
	}
	w.Route = route
	w.packet.Out = route.Device
	if n.Tunnelled != nil && n.Tunnelled(w.packet.Source.Addr(), w.packet.Destination.Addr()) {
		w.packet.IPsec = spec.IPsecOut
	}
	if w.pass(Forward, spec.Mangle, spec.Filter) {
		w.pass(Postrouting, spec.Mangle, spec.NAT)
	}
}

// pass reports whether the packet goes on after a hook.
func (w *walker) pass(hook Hook, tables ...spec.Table) bool {
	for _, table := range tables {
		crossing := Crossing{Hook: hook, Table: table, Before: w.packet}
		switch {
		case table != spec.NAT || !w.packet.Answer && !w.packet.Untracked:
			crossing.EndedIn = w.cross(hook, table)
		case w.packet.Untracked:
		case hook == Prerouting:
			w.packet.Destination = w.first.Source
		default:
			w.packet.Source = w.first.Destination
		}
		crossing.After = w.packet
		w.Crossings = append(w.Crossings, crossing)
		if w.Fate == Dropped || w.Fate == Rejected {
			return false
		}
	}
	return true
}

// Holds reports whether an address is one of a plan's own.
func Holds(plan *spec.Plan, address netip.Addr) bool {
	return slices.ContainsFunc(plan.Links, func(link spec.Link) bool {
		return slices.ContainsFunc(link.Addresses, func(held netip.Prefix) bool { return held.Addr() == address })
	})
}
