package standalone

import (
	"net/netip"

	"go.yaml.in/yaml/v3"

	"netagent/pkg/neutron"
)

// file is a topology as it was written: every value is well-formed, and nothing is yet checked against another.
type file struct {
	networks    []networkEntry
	subnets     []subnetEntry
	ports       []portEntry
	routers     []routerEntry
	floatingIPs []floatingIPEntry

	qosPolicies      []qosPolicyEntry
	firewallPolicies []firewallPolicyEntry
	firewallGroups   []firewallGroupEntry
}

type entry struct {
	line int
	name located[string]
	id   located[neutron.ID]
}

type networkEntry struct {
	entry
	project      located[string]
	up, external located[bool]
	mtu          located[int]
	host         hostEntry
}

type subnetEntry struct {
	entry
	network             located[string]
	cidr                located[netip.Prefix]
	version             located[int]
	dhcp                located[bool]
	gateway             located[netip.Addr]
	noGateway           bool
	pools               []located[addressRange]
	dynamic             poolEntry
	nameservers         []located[netip.Addr]
	routes              []located[neutron.Route]
	raMode, addressMode located[neutron.IPv6Mode]
}

type addressRange struct{ first, last netip.Addr }

type fixedIPEntry struct {
	line    int
	subnet  located[string]
	address located[netip.Addr]
}

// fixedIPList tells an empty list, which asks for no address, from a missing one.
type fixedIPList = located[[]fixedIPEntry]

type portEntry struct {
	entry
	network, project, dnsName, deviceID, owner located[string]
	mac                                        located[neutron.MAC]
	fixedIPs                                   fixedIPList
	options                                    []located[neutron.DHCPOption]
	login                                      loginEntry
}

type routerEntry struct {
	entry
	up, snat        located[bool]
	externalNetwork located[string]
	externalIPs     fixedIPList
	interfaces      []fixedIPEntry
	routes          []located[neutron.Route]
	qosPolicy       located[string]
	forwardings     []forwardingEntry
}

type floatingIPEntry struct {
	entry
	network, port, router located[string]
	address, fixedAddress located[netip.Addr]
	qosPolicy             located[string]
	forwardings           []forwardingEntry
}

func (c *checker) readFile(root *yaml.Node) file {
	top := c.object(root, "a topology", []string{
		"networks", "subnets", "ports", "routers", "floatingips", "qos_policies", "firewall_policies", "firewall_groups",
	})
	return file{
		networks: objects(top, "networks", "a network",
			"name id description project_id admin_state_up mtu router:external bridge uplink", readNetwork),
		subnets: objects(top, "subnets", "a subnet",
			"name id description network cidr ip_version enable_dhcp gateway_ip allocation_pools dns_nameservers "+
				"host_routes ipv6_ra_mode ipv6_address_mode dynamic_pool", readSubnet),
		ports: objects(top, "ports", "a port",
			"name id description network project_id mac_address fixed_ips dns_name extra_dhcp_opts device_id device_owner "+loginKeys, readPort),
		routers: objects(top, "routers", "a router",
			"name id description admin_state_up external_gateway_info interfaces routes", readRouter),
		floatingIPs: objects(top, "floatingips", "a floating IP",
			"name id description floating_network floating_ip_address port fixed_ip_address router qos_policy port_forwardings", readFloatingIP),
		qosPolicies:      objects(top, "qos_policies", "a QoS policy", "name id description bandwidth_limit_rules", readQoSPolicy),
		firewallPolicies: objects(top, "firewall_policies", "a firewall policy", "name id description firewall_rules", readFirewallPolicy),
		firewallGroups: objects(top, "firewall_groups", "a firewall group",
			"name id description admin_state_up ingress_firewall_policy egress_firewall_policy ports", readFirewallGroup),
	}
}

func readEntry(o object) entry {
	optional(o, "description", parseText)
	return entry{line: o.line, name: optional(o, "name", parseName), id: optional(o, "id", neutron.ParseID)}
}

func readNetwork(o object) networkEntry {
	return networkEntry{
		entry:    readEntry(o),
		project:  optional(o, "project_id", parseName),
		up:       optional(o, "admin_state_up", parseBool),
		external: optional(o, "router:external", parseBool),
		mtu:      optional(o, "mtu", parseMTU),
		host:     readHostEntry(o),
	}
}

func readSubnet(o object) subnetEntry {
	return subnetEntry{
		entry:     readEntry(o),
		network:   required(o, "network", parseName),
		cidr:      required(o, "cidr", parsePrefix),
		version:   optional(o, "ip_version", parseIPVersion),
		dhcp:      optional(o, "enable_dhcp", parseBool),
		gateway:   optional(o, "gateway_ip", parseAddress),
		noGateway: o.values["gateway_ip"] != nil && !o.has("gateway_ip"),
		pools:     objects(o, "allocation_pools", "an allocation pool", "start end", readRange),
		dynamic:   readPool(o),
		nameservers: list(o, "dns_nameservers", func(item *yaml.Node) located[netip.Addr] {
			return scalar(o.checker, item, "dns_nameservers", parseAddress)
		}),
		routes:      readRoutes(o, "host_routes"),
		raMode:      optional(o, "ipv6_ra_mode", parseIPv6Mode),
		addressMode: optional(o, "ipv6_address_mode", parseIPv6Mode),
	}
}

func readRange(o object) located[addressRange] {
	return located[addressRange]{addressRange{required(o, "start", parseAddress).value, required(o, "end", parseAddress).value}, o.line}
}

func readRoutes(o object, key string) []located[neutron.Route] {
	return objects(o, key, "a route", "destination nexthop", func(o object) located[neutron.Route] {
		route := neutron.Route{Destination: required(o, "destination", parsePrefix).value, NextHop: required(o, "nexthop", parseAddress).value}
		if route.Destination.Addr().Is4() != route.NextHop.Is4() {
			o.fail(o.line, "the destination %s and the nexthop %s are of different IP versions", route.Destination, route.NextHop)
		}
		return located[neutron.Route]{route, o.line}
	})
}

func readFixedIPs(o object, key, kind string) fixedIPList {
	if !o.has(key) {
		return fixedIPList{}
	}
	entries := objects(o, key, kind, "subnet ip_address", func(o object) fixedIPEntry {
		fixed := fixedIPEntry{o.line, optional(o, "subnet", parseName), optional(o, "ip_address", parseAddress)}
		if !fixed.subnet.set() && !fixed.address.set() {
			o.fail(o.line, "%s needs subnet or ip_address", kind)
		}
		return fixed
	})
	return fixedIPList{entries, o.values[key].Line}
}

func readPort(o object) portEntry {
	return portEntry{
		entry:    readEntry(o),
		network:  required(o, "network", parseName),
		project:  optional(o, "project_id", parseName),
		dnsName:  optional(o, "dns_name", parseDNSName),
		deviceID: optional(o, "device_id", parseName),
		owner:    optional(o, "device_owner", parseOwner),
		mac:      optional(o, "mac_address", parseMAC),
		fixedIPs: readFixedIPs(o, "fixed_ips", "a fixed IP"),
		login:    readLogin(o),
		options: objects(o, "extra_dhcp_opts", "a DHCP option", "opt_name opt_value ip_version", func(o object) located[neutron.DHCPOption] {
			return located[neutron.DHCPOption]{neutron.DHCPOption{
				Name:      required(o, "opt_name", parseName).value,
				Value:     required(o, "opt_value", parseText).value,
				IPVersion: optional(o, "ip_version", parseIPVersion).or(4),
			}, o.line}
		}),
	}
}

func readRouter(o object) routerEntry {
	router := routerEntry{
		entry:      readEntry(o),
		up:         optional(o, "admin_state_up", parseBool),
		interfaces: readFixedIPs(o, "interfaces", "an interface").value,
		routes:     readRoutes(o, "routes"),
	}
	if key := "external_gateway_info"; o.has(key) {
		gateway := o.object(o.values[key], key, []string{"network", "enable_snat", "external_fixed_ips", "qos_policy", "port_forwardings"})
		router.qosPolicy = optional(gateway, "qos_policy", parseName)
		router.forwardings = readForwardings(gateway)
		router.externalNetwork = required(gateway, "network", parseName)
		router.snat = optional(gateway, "enable_snat", parseBool)
		router.externalIPs = readFixedIPs(gateway, "external_fixed_ips", "a fixed IP")
	}
	return router
}

func readFloatingIP(o object) floatingIPEntry {
	floating := floatingIPEntry{
		entry:        readEntry(o),
		network:      required(o, "floating_network", parseName),
		address:      optional(o, "floating_ip_address", parseAddress),
		port:         optional(o, "port", parseName),
		fixedAddress: optional(o, "fixed_ip_address", parseAddress),
		router:       optional(o, "router", parseName),
		qosPolicy:    optional(o, "qos_policy", parseName),
		forwardings:  readForwardings(o),
	}
	if floating.port.set() && len(floating.forwardings) > 0 {
		o.fail(o.line, "a floating IP has a port or port_forwardings, not both")
	}
	if !floating.port.set() && (floating.fixedAddress.set() || floating.router.set() && len(floating.forwardings) == 0) {
		o.fail(o.line, "a floating IP with fixed_ip_address or router needs port")
	}
	return floating
}
