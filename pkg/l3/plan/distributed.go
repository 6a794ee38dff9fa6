package plan

import (
	"encoding/binary"
	"hash/crc32"
	"maps"
	"net/netip"
	"slices"

	"netagent/internal/addr"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// The stock agent's numbers, which a takeover and a hand-back rely on.
const (
	// UplinkTable sends all that it routes to the namespace of the external network.
	UplinkTable = 16
	// FirstPriority and Priorities give the range of floating IPs' rules.
	FirstPriority, Priorities = 32768, 40000
	sameScopePriority         = 80000
)

// toSNATHostPriority lies between those of floating IPs and sameScopePriority.
const toSNATHostPriority = sameScopePriority - 1

// UplinkRange is where the /31 of each uplink comes from.
var UplinkRange = netip.MustParsePrefix("169.254.64.0/18")

// Uplink is the veth from a distributed router to the namespace of its external network.
type Uplink struct {
	// Port is this host's on the external network.
	Port *neutron.RouterPort
	// Subnet is a /31, whose lower address is the router's.
	Subnet          netip.Prefix
	NearMAC, FarMAC [6]byte
	// Priorities has a rule priority for each of LocalFloatingIPs.
	Priorities map[netip.Addr]uint32
}

// UplinkDevice is the router's end of its uplink.
func UplinkDevice(router neutron.ID) string { return router.Device("rfp-") }

// AttachedDevice is the far end of a router's uplink.
func AttachedDevice(router neutron.ID) string { return router.Device(attachedPrefix) }

// LocalFloatingIPs lists a distributed router's floating IPs whose machines are on a host, or on their way to it.
func LocalFloatingIPs(router *neutron.Router, host string) []neutron.FloatingIP {
	return slices.DeleteFunc(slices.Clone(router.FloatingIPs), func(floating neutron.FloatingIP) bool {
		return floating.SNATBound || floating.Host != host && floating.DestHost != host
	})
}

func (b *builder) distribute(interfaces []neutron.RouterPort) {
	router, main := b.router, b.plan.Main
	// The way to the SNAT host leads back onto the guest's own subnet.
	main.Sysctls = append(main.Sysctls, deviceSysctl("ipv4", "all", "send_redirects", 0))
	for i := range interfaces {
		main.Links[i].Sysctls = []spec.Sysctl{deviceSysctl("ipv4", main.Links[i].Name, "send_redirects", 0)}
		// Every host has these addresses, on the same MAC.
		main.Links[i].Announce = false
		b.neighbours(&interfaces[i], main.Links[i].Name)
	}
	if router.GatewayPort != nil {
		if b.Uplink != nil {
			b.uplink()
		}
		for i := range interfaces {
			b.wayOut(&interfaces[i], &main.Links[i])
		}
		for _, floating := range router.FloatingIPs {
			if floating.SNATBound {
				b.plan.SendToSNATHost(floating.FixedAddress)
			}
		}
	}

	elected := !router.HA && router.GatewayPort != nil && b.CentralSNAT && router.GatewayPortHost == b.HostName
	if elected || HANamespace(router, b.Settings) != "" {
		b.plan.SNAT = b.namespace(SNATNamespace(router.ID), "sg-", router.SNATInterfaces)
		// It sees only one direction of some flows, which must not be picked up half-way and translated.
		b.plan.SNAT.Sysctls = append(b.plan.SNAT.Sysctls, spec.Sysctl{Path: "netfilter/nf_conntrack_tcp_loose", Value: 0})
		b.gateway(b.plan.SNAT, slices.DeleteFunc(slices.Clone(router.FloatingIPs), func(floating neutron.FloatingIP) bool {
			return !floating.SNATBound
		}))
	}
}

// neighbours are permanent, since the answer to an ARP request from a shared address may stop at another host.
func (b *builder) neighbours(port *neutron.RouterPort, device string) {
	known := map[netip.Addr]neutron.MAC{}
	for _, fixed := range port.FixedIPs {
		maps.Copy(known, b.Neighbours[fixed.SubnetID])
		if central, mac, ok := b.centralAddress(fixed.SubnetID); ok {
			known[central] = mac
		}
		delete(known, fixed.Address)
	}
	for _, address := range slices.SortedFunc(maps.Keys(known), netip.Addr.Compare) {
		b.plan.Main.Neighbours = append(b.plan.Main.Neighbours, spec.Neighbour{Device: device, Address: address, MAC: known[address]})
	}
}

// centralAddress is the SNAT namespace's address on a subnet.
func (b *builder) centralAddress(subnet neutron.ID) (netip.Addr, neutron.MAC, bool) {
	for _, port := range b.router.SNATInterfaces {
		for _, fixed := range port.FixedIPs {
			if fixed.SubnetID == subnet && !awaitsDelegation(Single(fixed.Address)) {
				return fixed.Address, port.MAC, true
			}
		}
	}
	return netip.Addr{}, neutron.MAC{}, false
}

// wayOut sends an interface's subnets to the SNAT host or, if they need no translation, out by the uplink.
func (b *builder) wayOut(port *neutron.RouterPort, link *spec.Link) {
	main, scope := b.plan.Main, port.AddressScopes.IPv4
	direct := b.Uplink != nil && scope != "" && scope == b.router.GatewayPort.AddressScopes.IPv4
	for _, fixed := range port.FixedIPs {
		own := netip.PrefixFrom(fixed.Address, fixed.PrefixLen)
		central, _, hasCentral := b.centralAddress(fixed.SubnetID)
		toCentral := spec.Route{Destination: everywhere(central), Via: []netip.Addr{central}, Device: link.Name, Table: tableOf(own)}
		switch {
		case direct && fixed.Address.Is4():
			main.Rules = append(main.Rules, spec.Rule{Priority: sameScopePriority, Source: own.Masked(), Table: UplinkTable})
			b.routeBack(own.Masked())
			if hasCentral {
				b.plan.direct = append(b.plan.direct, directSubnet{own.Masked(), toCentral})
			}
		case hasCentral:
			main.Rules = append(main.Rules, spec.Rule{Priority: toCentral.Table, Source: own, IPv6: own.Addr().Is6(), Table: toCentral.Table})
			main.Routes = append(main.Routes, toCentral)
		}
	}
}

// directSubnet leaves by the uplink, and has a route to the SNAT host only for the machines that need one.
type directSubnet struct {
	prefix    netip.Prefix
	toCentral spec.Route
}

// SendToSNATHost keeps a machine's traffic from leaving by the uplink, because the SNAT host must translate its answers.
func (r *Router) SendToSNATHost(machine netip.Addr) {
	for _, subnet := range r.direct {
		rule := spec.Rule{Priority: toSNATHostPriority, Source: Single(machine), Table: subnet.toCentral.Table}
		if !subnet.prefix.Contains(machine) || slices.Contains(r.Main.Rules, rule) {
			continue
		}
		r.Main.Rules = append(r.Main.Rules, rule)
		if !slices.ContainsFunc(r.Main.Routes, func(route spec.Route) bool { return route.Table == rule.Table }) {
			r.Main.Routes = append(r.Main.Routes, subnet.toCentral)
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

// uplink joins the router to the namespace of its external network, and serves the local floating IPs through it.
func (b *builder) uplink() {
	router, main, uplink := b.router, b.plan.Main, b.Uplink
	near, far := uplink.Subnet.Addr(), uplink.Subnet.Addr().Next()
	device, farDevice := UplinkDevice(router.ID), AttachedDevice(router.ID)
	b.plan.UplinkDevice = device

	main.Links = append(main.Links, spec.Link{
		Name: device, MAC: uplink.NearMAC, MTU: router.GatewayPort.MTU, Addresses: []netip.Prefix{uplink.Subnet},
		Peer: &spec.Peer{Namespace: ExternalNamespace(uplink.Port.NetworkID), Name: farDevice, MAC: uplink.FarMAC},
	})
	main.Neighbours = append(main.Neighbours, spec.Neighbour{Device: device, Address: far, MAC: uplink.FarMAC})
	main.Routes = append(main.Routes, spec.Route{Destination: everywhere(far), Via: []netip.Addr{far}, Device: device, Table: UplinkTable})
	b.outerScope(main, device)

	farAddress := netip.PrefixFrom(far, uplink.Subnet.Bits())
	table, outer := tableOf(farAddress), ExternalLink(uplink.Port)
	attachment := &Attachment{
		Port:       uplink.Port,
		Link:       spec.Link{Name: farDevice, MTU: router.GatewayPort.MTU, Addresses: []netip.Prefix{farAddress}},
		Neighbours: []spec.Neighbour{{Device: farDevice, Address: near, MAC: uplink.NearMAC}},
		Rules:      []spec.Rule{{Priority: table, InputDevice: farDevice, Table: table}},
	}
	b.plan.Attachment = attachment
	for _, route := range withExtraRoutes(b.defaultRoutes(uplink.Port, outer.Name), []spec.Link{outer}, router.Routes) {
		route.Table = table
		attachment.Routes = append(attachment.Routes, route)
		if route.Destination == everywhere(netip.IPv6Unspecified()) {
			attachment.Rules = append(attachment.Rules, spec.Rule{Priority: table, InputDevice: farDevice, IPv6: true, Table: table})
			main.Routes = append(main.Routes,
				spec.Route{Destination: route.Destination, Via: []netip.Addr{addr.LinkLocal(uplink.FarMAC)}, Device: device})
		}
	}

	local := LocalFloatingIPs(router, b.HostName)
	main.Firewall.IPv4 = append(main.Firewall.IPv4, untranslated(device))
	b.floatingIPs(main, local, device)
	for _, floating := range local {
		main.Rules = append(main.Rules,
			spec.Rule{Priority: uplink.Priorities[floating.Address], Source: Single(floating.FixedAddress), Table: UplinkTable})
		b.routeBack(Single(floating.Address))
		attachment.FloatingIPs = append(attachment.FloatingIPs, floating.Address)
	}
}

// routeBack leads from the namespace of the external network to the router.
func (b *builder) routeBack(destination netip.Prefix) {
	attachment := b.plan.Attachment
	attachment.Routes = append(attachment.Routes,
		spec.Route{Destination: destination, Via: []netip.Addr{b.Uplink.Subnet.Addr()}, Device: attachment.Link.Name})
}
