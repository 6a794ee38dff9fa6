package dhcp

import (
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv6"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/guest"
	"netagent/pkg/guest/model"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// ChainPrefix starts the names of the firewall's chains.
const ChainPrefix = "neutron-dhcp-age"

func namespaceOf(network neutron.ID) spec.Namespace {
	return spec.Namespace(spec.DHCPPrefix + network)
}

func (a *Agent) deviceOf(port neutron.ID) string {
	if a.options.Host.UsesVeth() {
		return port.Device("ns-")
	}
	return port.Device("tap")
}

// folderOf is the stock agent's folder for a segment. It spells a missing segmentation id as Python does.
func (s Settings) folderOf(network neutron.ID, at segment) string {
	switch {
	case !at.suffixed:
		return filepath.Join(s.ConfDir, string(network))
	case at.segmentationID == 0:
		return filepath.Join(s.ConfDir, "None", string(network))
	}
	return filepath.Join(s.ConfDir, strconv.Itoa(at.segmentationID), string(network))
}

func hasIPv6(network *neutron.Network) bool {
	return slices.ContainsFunc(network.Subnets, func(s neutron.Subnet) bool { return s.CIDR.Addr().Is6() })
}

// planNamespace is all that a network's namespace should hold.
func (s Settings) planNamespace(network *neutron.Network, interfaces []dhcpInterface) spec.Plan {
	plan := spec.Plan{
		Namespace: namespaceOf(network.ID),
		Sysctls:   []spec.Sysctl{{Path: "ipv4/ip_nonlocal_bind", Value: 1}, {Path: "ipv6/conf/default/accept_ra", Value: 0}},
		Firewall:  spec.Firewall{Prefix: ChainPrefix, IPv4: fillChecksums(dhcpv4.ClientPort), IPv6: fillChecksums(dhcpv6.DefaultClientPort)},
	}
	for _, iface := range interfaces {
		link := spec.Link{
			Name: iface.device, MAC: iface.port.MAC, MTU: network.MTU, Addresses: iface.addresses(),
			Port: &spec.Port{ID: string(iface.port.ID), NetworkID: string(network.ID)},
		}
		// Whether a router serves metadata or not, so that a router's coming and going changes no address.
		if s.ForceMetadata || s.IsolatedMetadata {
			if !slices.ContainsFunc(link.Addresses, func(p netip.Prefix) bool { return p.Addr() == guest.MetadataIPv4 }) {
				link.Addresses = append(link.Addresses, addr.Single(guest.MetadataIPv4))
			}
			if hasIPv6(network) {
				link.Addresses = append(link.Addresses, addr.Single(guest.MetadataIPv6))
			}
		}
		plan.Links = append(plan.Links, link)
	}
	plan.Routes = append(defaultRoute(interfaces, netip.IPv4Unspecified()), defaultRoute(interfaces, netip.IPv6Unspecified())...)
	return plan
}

// fillChecksums is for DHCP clients that read raw packets, and drop those whose checksum was left to the device.
func fillChecksums(port uint16) []spec.FirewallRule {
	return []spec.FirewallRule{{
		Table: spec.Mangle, Chain: "POSTROUTING", Target: spec.FillChecksum{},
		Match: spec.Match{Protocol: unix.IPPROTO_UDP, Ports: spec.Ports{First: port, Last: port}},
	}}
}

// defaultRoute leads DNS forwarding and replies to relays through the first gateway of a family.
func defaultRoute(interfaces []dhcpInterface, anywhere netip.Addr) (routes []spec.Route) {
	for _, iface := range interfaces {
		for _, subnet := range iface.subnets {
			gateway := subnet.GatewayIP
			if gateway.BitLen() != anywhere.BitLen() || subnet.Delegated() || !iface.reaches(subnet.ID) ||
				gateway.Is6() && subnet.CIDR.Bits() > 126 ||
				slices.ContainsFunc(iface.port.FixedIPs, func(ip neutron.FixedIP) bool { return ip.Address == gateway }) {
				continue
			}
			if !subnet.CIDR.Contains(gateway) && (gateway.Is4() || !gateway.IsLinkLocalUnicast()) {
				routes = append(routes, spec.Route{Destination: addr.Single(gateway), Device: iface.device})
			}
			return append(routes, spec.Route{Destination: netip.PrefixFrom(anywhere, 0), Via: []netip.Addr{gateway}, Device: iface.device})
		}
	}
	return nil
}

// metadataEndpoint names a metadata network's router, for whose guests the listener then answers.
func (s Settings) metadataEndpoint(v store.View, interfaces []dhcpInterface) guest.MetadataEndpoint {
	network := v.Network
	endpoint := guest.MetadataEndpoint{
		NetworkID: network.ID, IPv6: hasIPv6(network), RateLimit: s.MetadataRateLimit,
		Timeouts: s.MetadataTimeouts,
	}
	for _, iface := range interfaces {
		endpoint.Devices = append(endpoint.Devices, iface.device)
	}
	if s.MetadataNetwork && slices.ContainsFunc(slices.Concat(network.Subnets, network.NonLocalSubnets), model.IsMetadataSubnet) {
		for _, p := range v.ServicePorts {
			if router, err := neutron.ParseID(p.DeviceID); err == nil && p.IsRouterInterface() {
				endpoint.NetworkID = ""
				endpoint.RouterID = router
				break
			}
		}
	}
	return endpoint
}
