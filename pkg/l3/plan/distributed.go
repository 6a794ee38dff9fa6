package plan

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"slices"

	"netagent/internal/addr"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// The stock agent's numbers, which a takeover and a hand-back rely on.
const (
	// FIPTable sends all that it routes to the fip- namespace.
	FIPTable = 16
	// FirstPriority and Priorities give the range of floating IPs' rules.
	FirstPriority, Priorities = 32768, 40000
	sameScopePriority         = 80000
)

// toSNATHostPriority lies between those of floating IPs and sameScopePriority.
const toSNATHostPriority = sameScopePriority - 1

// FIPLinkRange is where the /31 of each FIP link comes from.
var FIPLinkRange = netip.MustParsePrefix("169.254.64.0/18")

// FIPLink is the veth from a distributed router to the fip- namespace.
type FIPLink struct {
	// Port is this host's on the external network.
	Port *neutron.RouterPort
	// Subnet is a /31, whose lower address is the router's.
	Subnet         netip.Prefix
	RFPMAC, FPRMAC [6]byte
	// Priorities has a rule priority for each of LocalFloatingIPs.
	Priorities map[netip.Addr]uint32
}

// RFPDevice is the router's end of its FIP link.
func RFPDevice(router neutron.ID) string { return router.Device("rfp-") }

// FPRDevice is the other end, in the fip- namespace.
func FPRDevice(router neutron.ID) string { return router.Device(fprPrefix) }

// LocalFloatingIPs lists a distributed router's floating IPs whose machines are on a host, or on their way to it.
func LocalFloatingIPs(router *neutron.Router, host string) []neutron.FloatingIP {
	return router.FloatingIPsThat(func(floating *neutron.FloatingIP) bool {
		return !floating.SNATBound && (floating.Host == host || floating.DestHost == host)
	})
}

func (b *builder) distribute(interfaces []neutron.RouterPort) {
	router := b.router
	routerNS := b.plan.RouterNS
	// The way to the SNAT host leads back onto the guest's own subnet.
	routerNS.Sysctls = append(routerNS.Sysctls, deviceSysctl("ipv4", "all", "send_redirects", 0))
	for i := range interfaces {
		routerNS.Links[i].Sysctls = []spec.Sysctl{deviceSysctl("ipv4", routerNS.Links[i].Name, "send_redirects", 0)}
		// Every host has these addresses, on the same MAC.
		routerNS.Links[i].Announce = false
		b.neighbours(&interfaces[i], routerNS.Links[i].Name)
	}
	if router.GatewayPort != nil {
		if b.FIPLink != nil {
			b.fipLink()
		}
		for i := range interfaces {
			b.routeOut(&interfaces[i], &routerNS.Links[i])
		}
		for _, floating := range router.FloatingIPs {
			if floating.SNATBound {
				b.plan.SendToSNATHost(floating.FixedAddress)
			}
		}
	}

	elected := !router.HA && router.GatewayPort != nil && b.CentralSNAT && router.GatewayPortHost == b.HostName
	if elected || HANamespace(router, b.Settings) != "" {
		b.plan.SNATNS = b.namespace(SNATNamespace(router.ID), "sg-", router.SNATInterfaces)
		// It sees only one direction of some flows, which must not be picked up half-way and translated.
		b.plan.SNATNS.Sysctls = append(b.plan.SNATNS.Sysctls, spec.Sysctl{Path: "netfilter/nf_conntrack_tcp_loose", Value: 0})
		b.gateway(b.plan.SNATNS, router.FloatingIPsThat(func(floating *neutron.FloatingIP) bool { return floating.SNATBound }))
	}
}

// neighbours are permanent, since the answer to an ARP request from a shared address may stop at another host.
func (b *builder) neighbours(port *neutron.RouterPort, device string) {
	var known []spec.Neighbour
	for _, fixed := range port.FixedIPs {
		known = append(known, b.Neighbours[fixed.SubnetID]...)
	}
	if len(port.FixedIPs) > 1 {
		slices.SortFunc(known, func(a, b spec.Neighbour) int { return a.Address.Compare(b.Address) })
		known = slices.Compact(known)
	}
	for _, fixed := range port.FixedIPs {
		if snat, mac, ok := b.snatAddress(fixed.SubnetID); ok {
			known = SetNeighbour(known, snat, &mac)
		}
		known = SetNeighbour(known, fixed.Address, nil)
	}
	for i := range known {
		known[i].Device = device
	}
	if ns := b.plan.RouterNS; ns.Neighbours == nil {
		ns.Neighbours = known
	} else {
		ns.Neighbours = append(ns.Neighbours, known...)
	}
}

// SetNeighbour gives an address a MAC, or with nil removes it, in a list that is in the order of its addresses.
func SetNeighbour(sorted []spec.Neighbour, address netip.Addr, mac *neutron.MAC) []spec.Neighbour {
	i, found := slices.BinarySearchFunc(sorted, address, func(n spec.Neighbour, address netip.Addr) int { return n.Address.Compare(address) })
	if found {
		sorted = slices.Delete(sorted, i, i+1)
	}
	if mac == nil {
		return sorted
	}
	return slices.Insert(sorted, i, spec.Neighbour{Address: address, MAC: *mac})
}

// snatAddress is the SNAT namespace's address on a subnet.
func (b *builder) snatAddress(subnet neutron.ID) (netip.Addr, neutron.MAC, bool) {
	for _, port := range b.router.SNATInterfaces {
		for _, fixed := range port.FixedIPs {
			if fixed.SubnetID == subnet && !awaitsDelegation(addr.Single(fixed.Address)) {
				return fixed.Address, port.MAC, true
			}
		}
	}
	return netip.Addr{}, neutron.MAC{}, false
}

// routeOut sends an interface's subnets to the SNAT host or, if they need no translation, out by the FIP link.
func (b *builder) routeOut(port *neutron.RouterPort, link *spec.Link) {
	routerNS := b.plan.RouterNS
	scope := port.AddressScopes.IPv4
	direct := b.FIPLink != nil && scope != "" && scope == b.router.GatewayPort.AddressScopes.IPv4
	for _, fixed := range port.FixedIPs {
		own := netip.PrefixFrom(fixed.Address, fixed.PrefixLen)
		snat, _, hasSNAT := b.snatAddress(fixed.SubnetID)
		toSNAT := spec.Route{Destination: defaultPrefix(snat), Via: []netip.Addr{snat}, Device: link.Name, Table: tableOf(own)}
		switch {
		case direct && fixed.Address.Is4():
			routerNS.Rules = append(routerNS.Rules, spec.Rule{Priority: sameScopePriority, Source: own.Masked(), Table: FIPTable})
			b.routeBack(own.Masked())
			if hasSNAT {
				b.plan.direct = append(b.plan.direct, directSubnet{own.Masked(), toSNAT})
			}
		case hasSNAT:
			routerNS.Rules = append(routerNS.Rules, spec.Rule{Priority: toSNAT.Table, Source: own, IPv6: own.Addr().Is6(), Table: toSNAT.Table})
			routerNS.Routes = append(routerNS.Routes, toSNAT)
		}
	}
}

// directSubnet leaves by the FIP link, and has a route to the SNAT host only for the machines that need one.
type directSubnet struct {
	prefix netip.Prefix
	toSNAT spec.Route
}

// SendToSNATHost keeps a machine's traffic from leaving by the FIP link, because the SNAT host must translate its answers.
func (r *Router) SendToSNATHost(machine netip.Addr) {
	for _, subnet := range r.direct {
		rule := spec.Rule{Priority: toSNATHostPriority, Source: addr.Single(machine), Table: subnet.toSNAT.Table}
		if !subnet.prefix.Contains(machine) || slices.Contains(r.RouterNS.Rules, rule) {
			continue
		}
		r.RouterNS.Rules = append(r.RouterNS.Rules, rule)
		if !slices.ContainsFunc(r.RouterNS.Routes, func(route spec.Route) bool { return route.Table == rule.Table }) {
			r.RouterNS.Routes = append(r.RouterNS.Routes, subnet.toSNAT)
		}
	}
}

// tableOf numbers the routing table, and the rule, that go with an address.
func tableOf(address netip.Prefix) uint32 {
	if address.Addr().Is4() {
		return binary.BigEndian.Uint32(address.Addr().AsSlice())
	}
	const low30 = 1<<30 - 1
	sum := crc32.ChecksumIEEE([]byte(address.String()))
	table := sum>>30 ^ sum&low30
	if table < FirstPriority {
		table += low30
	}
	return table
}

// fipLink joins the router to the fip- namespace, and serves the local floating IPs through it.
func (b *builder) fipLink() {
	router := b.router
	routerNS := b.plan.RouterNS
	fipLink := b.FIPLink
	rfp, fpr := fipLink.Subnet.Addr(), fipLink.Subnet.Addr().Next()
	device := RFPDevice(router.ID)
	fprDevice := FPRDevice(router.ID)
	b.plan.RFPDevice = device

	routerNS.Links = append(routerNS.Links, spec.Link{
		Name: device, MAC: fipLink.RFPMAC, MTU: router.GatewayPort.MTU, Addresses: []netip.Prefix{fipLink.Subnet},
		Peer: &spec.Peer{Namespace: FIPNamespace(fipLink.Port.NetworkID), Name: fprDevice, MAC: fipLink.FPRMAC},
	})
	routerNS.Neighbours = append(routerNS.Neighbours, spec.Neighbour{Device: device, Address: fpr, MAC: fipLink.FPRMAC})
	routerNS.Routes = append(routerNS.Routes, spec.Route{Destination: defaultPrefix(fpr), Via: []netip.Addr{fpr}, Device: device, Table: FIPTable})
	b.outerScope(routerNS, device)

	fprAddress := netip.PrefixFrom(fpr, fipLink.Subnet.Bits())
	table := tableOf(fprAddress)
	outer := AgentGatewayLink(fipLink.Port)
	share := &FIPShare{
		Port:       fipLink.Port,
		Link:       spec.Link{Name: fprDevice, MTU: router.GatewayPort.MTU, Addresses: []netip.Prefix{fprAddress}},
		Neighbours: []spec.Neighbour{{Device: fprDevice, Address: rfp, MAC: fipLink.RFPMAC}},
		Rules:      []spec.Rule{{Priority: table, InputDevice: fprDevice, Table: table}},
	}
	b.plan.FIPShare = share
	for _, route := range withExtraRoutes(b.defaultRoutes(fipLink.Port, outer.Name), []spec.Link{outer}, router.Routes) {
		route.Table = table
		share.Routes = append(share.Routes, route)
		if route.Destination == defaultPrefix(netip.IPv6Unspecified()) {
			share.Rules = append(share.Rules, spec.Rule{Priority: table, InputDevice: fprDevice, IPv6: true, Table: table})
			routerNS.Routes = append(routerNS.Routes,
				spec.Route{Destination: route.Destination, Via: []netip.Addr{addr.LinkLocal(fipLink.FPRMAC)}, Device: device})
		}
	}

	local := LocalFloatingIPs(router, b.HostName)
	routerNS.Firewall.IPv4 = append(routerNS.Firewall.IPv4, untranslated(device))
	b.floatingIPs(routerNS, local, device)
	routerNS.Rules = slices.Grow(routerNS.Rules, len(local)+spareRules)
	share.Routes = slices.Grow(share.Routes, len(local))
	share.FloatingIPs = slices.Grow(share.FloatingIPs, len(local))
	for _, floating := range local {
		routerNS.Rules = append(routerNS.Rules,
			spec.Rule{Priority: fipLink.Priorities[floating.Address], Source: addr.Single(floating.FixedAddress), Table: FIPTable})
		b.routeBack(addr.Single(floating.Address))
		share.FloatingIPs = append(share.FloatingIPs, floating.Address)
	}
}

// routeBack leads from the fip- namespace to the router.
func (b *builder) routeBack(destination netip.Prefix) {
	share := b.plan.FIPShare
	share.Routes = append(share.Routes,
		spec.Route{Destination: destination, Via: []netip.Addr{b.FIPLink.Subnet.Addr()}, Device: share.Link.Name})
}
