package plan

import (
	"net/netip"
	"slices"

	"netagent/internal/addr"
	"netagent/pkg/guest"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// State is this host's state in an HA router.
type State int

// The states.
const (
	// Stopped means that no keepalived runs, so that no shared address may stay.
	Stopped State = iota
	// Standby leaves the shared addresses to keepalived, which may raise them at any moment.
	Standby
	// Demoted is Standby just after Active: what keepalived had not yet been told of must go too.
	Demoted
	// Active adds what keepalived lacks, so that a change does not wait for a reload, and damage heals.
	Active
)

// VRRP is what keepalived raises on the active host.
type VRRP struct {
	Namespace spec.Namespace
	Device    string
	// Self is this host's address on Device.
	Self netip.Addr
	ID   int
	// PrimaryVIP is the one address that adverts name. The host that holds it is active.
	PrimaryVIP netip.Prefix
	Addresses  []VIP
	Routes     []spec.Route
	// Gateways are what the health check pings.
	Gateways []netip.Addr
}

// VIP is an address that moves with the active host.
type VIP struct {
	Prefix netip.Prefix
	Device string
}

// Devices lists each device that v names once.
func (v *VRRP) Devices() []string {
	names := []string{v.Device}
	for _, vip := range v.Addresses {
		names = append(names, vip.Device)
	}
	for _, route := range v.Routes {
		if route.Device != "" {
			names = append(names, route.Device)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Only returns v without the addresses and routes of devices that do not exist.
func (v *VRRP) Only(exists func(device string) bool) *VRRP {
	only := *v
	only.Addresses = slices.DeleteFunc(slices.Clone(v.Addresses), func(vip VIP) bool { return !exists(vip.Device) })
	only.Routes = slices.DeleteFunc(slices.Clone(v.Routes), func(route spec.Route) bool { return route.Device != "" && !exists(route.Device) })
	return &only
}

// HANamespace is where keepalived runs for a router, or empty if it does not on this host.
func HANamespace(router *neutron.Router, settings Settings) spec.Namespace {
	switch {
	case !router.HA || router.HAInterface == nil || router.Distributed && !settings.CentralSNAT:
		return ""
	case router.Distributed:
		return SNATNamespace(router.ID)
	}
	return RouterNamespace(router.ID)
}

// PrimaryVIP takes the first /24 of 169.254.0.0/16 that nothing else uses. Every peer, stock or not, must find the same.
func PrimaryVIP(router *neutron.Router) netip.Prefix {
	taken := []netip.Prefix{addr.Single(guest.MetadataIPv4), FIPLinkRange}
	for _, subnet := range router.HAInterface.Subnets {
		taken = append(taken, subnet.CIDR)
	}
	for third := range 256 {
		vip := netip.PrefixFrom(netip.AddrFrom4([4]byte{169, 254, byte(third), byte(router.VRID)}), 24)
		if !slices.ContainsFunc(taken, vip.Overlaps) {
			return vip
		}
	}
	return netip.Prefix{}
}

// vrrp hands a namespace's addresses and routes to keepalived.
func (b *builder) vrrp(name spec.Namespace) {
	ns := b.plan.RouterNS
	if name != ns.Namespace {
		ns = b.plan.SNATNS
	}
	own := portLink("ha-", b.router.HAInterface)
	vrrp := &VRRP{Namespace: name, Device: own.Name, ID: b.router.VRID, PrimaryVIP: PrimaryVIP(b.router), Routes: ns.Routes}
	b.plan.VRRP = vrrp
	if len(own.Addresses) > 0 {
		vrrp.Self = own.Addresses[0].Addr()
	}
	if b.plan.GatewayNS != nil {
		for _, route := range b.defaultRoutes(b.router.GatewayPort, b.plan.GatewayDevice) {
			vrrp.Gateways = append(vrrp.Gateways, route.Via[0].WithZone(linkLocalZone(route)))
		}
	}

	for i := range ns.Links {
		link := &ns.Links[i]
		linkLocal := netip.PrefixFrom(addr.LinkLocal(link.MAC), 64)
		for _, address := range append(slices.Clone(link.Addresses), linkLocal) {
			vrrp.Addresses = append(vrrp.Addresses, VIP{address, link.Name})
		}
		b.vrrpLink(link, linkLocal)
		// All hosts use this MAC, and a switch follows whichever spoke last. Without an address, the kernel still
		// reports multicast groups, from the unspecified address.
		silent := spec.Match{Source: addr.Single(netip.IPv6Unspecified()), Out: link.Name}
		ns.Firewall.IPv6 = append(ns.Firewall.IPv6, Rule(spec.Filter, "OUTPUT", silent, spec.Drop{}))
	}
	if b.State != Active {
		ns.Routes = nil
		ns.ForeignRoutes = b.State == Standby
		ns.Neighbours = nil
	}

	own.Announce = false
	if b.State != Stopped {
		own.KeptAddresses = []netip.Prefix{vrrp.PrimaryVIP}
	} else if b.Drained {
		// Without its address, a drained host does not pass for a peer that could take over.
		own.Addresses = nil
	}
	ns.Links = append(ns.Links, own)
	ns.Sysctls = append(ns.Sysctls,
		spec.Sysctl{Path: "ipv4/ip_nonlocal_bind", Value: 1},
		spec.Sysctl{Path: "ipv6/conf/default/addr_gen_mode", Value: noLinkLocal},
		// Otherwise the flows that began before conntrackd started would never reach it.
		spec.Sysctl{Path: "netfilter/nf_conntrack_events", Value: 1})
}

const noLinkLocal = 1

func (b *builder) vrrpLink(link *spec.Link, linkLocal netip.Prefix) {
	link.Sysctls = append(link.Sysctls, deviceSysctl("ipv6", link.Name, "addr_gen_mode", noLinkLocal),
		// A stock agent turns it off on a standby, where it would stay off after a failover without the agent.
		deviceSysctl("ipv6", link.Name, "forwarding", 1))
	link.KeptAddresses = []netip.Prefix{linkLocal}
	if b.State == Active {
		return
	}
	if b.State == Standby {
		link.KeptAddresses = append(link.KeptAddresses, link.Addresses...)
	}
	link.Addresses = nil
	link.Proxied = nil
	link.Announce = false
	// A standby that learned a default route could answer what a switch floods to it.
	SetIPv6Sysctl(link, "accept_ra", 0)
}

func linkLocalZone(route spec.Route) string {
	if route.Via[0].IsLinkLocalUnicast() {
		return route.Device
	}
	return ""
}
