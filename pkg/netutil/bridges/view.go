package bridges

import (
	"errors"
	"io/fs"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
)

// Aliases mark the devices that were made here. No other is ever removed.
const (
	ownAlias = "netagent"
	// gatewayAlias marks a bridge whose addresses are ours too.
	gatewayAlias = "netagent uplink"
)

func isBridge(link netlink.Link) bool { return link != nil && link.Type() == "bridge" }

func isOwnBridge(link netlink.Link) bool {
	return isBridge(link) && (link.Attrs().Alias == ownAlias || link.Attrs().Alias == gatewayAlias)
}

func isOwnPort(link netlink.Link) bool {
	return link.Type() == "veth" && link.Attrs().Alias == ownAlias
}

// isNIC is true of what leads to other machines, as opposed to guests.
func isNIC(link netlink.Link) bool {
	return link.Attrs().EncapType == "ether" && slices.Contains([]string{"device", "bond", "team", "vlan", "macvlan"}, link.Type())
}

func isGone(err error) bool {
	return errors.Is(err, unix.ENODEV) || errors.Is(err, fs.ErrNotExist) || errors.As(err, new(netlink.LinkNotFoundError))
}

// view is the host's own namespace at one moment.
type view struct {
	links  []netlink.Link
	byName map[string]netlink.Link
	// These are keyed by a device's index. uppers are the VLANs and the like on top of it, and addresses leaves out
	// the link-local ones and those of loopback.
	byIndex       map[int]netlink.Link
	ports, uppers map[int][]netlink.Link
	addresses     map[int][]netlink.Addr
	routes        map[int][]netlink.Route
}

func readView() (*view, error) {
	kernel := new(netlink.Handle)
	links, linksErr := namespace.Links(kernel)
	addresses, addressesErr := namespace.Addresses(kernel)
	routes, routesErr := namespace.Routes(kernel)
	v := &view{
		links: links, byName: map[string]netlink.Link{}, byIndex: map[int]netlink.Link{}, ports: map[int][]netlink.Link{},
		uppers: map[int][]netlink.Link{}, addresses: map[int][]netlink.Addr{}, routes: map[int][]netlink.Route{},
	}
	for _, link := range links {
		device := link.Attrs()
		v.byName[device.Name] = link
		v.byIndex[device.Index] = link
		v.ports[device.MasterIndex] = append(v.ports[device.MasterIndex], link)
		// Otherwise the parent's index is one of another namespace.
		if device.NetNsID < 0 && link.Type() != "veth" {
			v.uppers[device.ParentIndex] = append(v.uppers[device.ParentIndex], link)
		}
	}
	for _, address := range addresses {
		if addr.FromIP(address.IP).IsGlobalUnicast() || v.isGateway(address.LinkIndex) {
			v.addresses[address.LinkIndex] = append(v.addresses[address.LinkIndex], address)
		}
	}
	for _, route := range routes {
		v.routes[route.LinkIndex] = append(v.routes[route.LinkIndex], route)
	}
	return v, errors.Join(linksErr, addressesErr, routesErr)
}

func (v *view) isGateway(index int) bool {
	link := v.byIndex[index]
	return isBridge(link) && link.Attrs().Alias == gatewayAlias
}

// ipv4 returns a device's IPv4 addresses.
func (v *view) ipv4(device netlink.Link) (prefixes []netip.Prefix) {
	for _, address := range v.addresses[device.Attrs().Index] {
		if prefix := addr.FromIPNet(address.IPNet); prefix.Addr().Is4() {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}

// isLearned is true of an address that the host has from a router's advertisement or from DHCPv6.
func isLearned(address netlink.Addr) bool {
	return addr.FromIP(address.IP).Is6() && address.Flags&unix.IFA_F_PERMANENT == 0
}

// configuredUse names what an operator has given the host on a bridge, if anything.
func (v *view) configuredUse(bridge netlink.Link) string {
	index := bridge.Attrs().Index
	for _, address := range v.addresses[index] {
		if !isLearned(address) && !v.isGateway(index) {
			return "the host's own address " + addr.FromIP(address.IP).String()
		}
	}
	if uppers := v.uppers[index]; len(uppers) > 0 {
		return "the host's own device " + uppers[0].Attrs().Name
	}
	for _, route := range v.routes[index] {
		if route.Gw != nil && route.Protocol != unix.RTPROT_RA {
			return "the host's own route by " + route.Gw.String()
		}
	}
	return ""
}

// learnedUse names what the host has learned on a bridge from others than the network's own routers, if anything.
func (v *view) learnedUse(bridge netlink.Link, network Network) string {
	index := bridge.Attrs().Index
	for _, address := range v.addresses[index] {
		held := addr.FromIP(address.IP)
		if isLearned(address) && !slices.ContainsFunc(network.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(held) }) {
			return "the host's own address " + held.String()
		}
	}
	for _, route := range v.routes[index] {
		router, derived := addr.MACOfLinkLocal(addr.FromIP(route.Gw))
		if route.Gw != nil && (!derived || !slices.Contains(network.Routers, router)) {
			return "the host's own route by " + route.Gw.String()
		}
	}
	return ""
}

// soleNIC names a bridge's NIC if the host has an address by no other. The host may still be waiting for its lease.
func (v *view) soleNIC(bridge netlink.Link) string {
	var use string
	for _, link := range v.links {
		device := link.Attrs()
		switch {
		case !isNIC(link):
		case device.MasterIndex == bridge.Attrs().Index:
			use = "the host's only way out, " + device.Name
		case len(v.addresses[device.Index]) > 0 || device.MasterIndex != 0 && len(v.addresses[device.MasterIndex]) > 0:
			return ""
		}
	}
	return use
}
