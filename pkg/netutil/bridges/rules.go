package bridges

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/vishvananda/netlink"

	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/spec"
)

const uplinkPrefix = "netagent-up"

// DeviceName is stricter than the kernel, because the names go into sysctl paths and firewall rules.
var DeviceName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,14}$`)

// linkLocal also holds the metadata address of the cloud that the host itself may run in.
var linkLocal = netip.MustParsePrefix("169.254.0.0/16")

type ruleList struct {
	ipv6  bool
	rules []firewall.HostRule
}

func (l *ruleList) add(table spec.Table, chain, format string, args ...any) {
	l.rules = append(l.rules, firewall.HostRule{IPv6: l.ipv6, Table: table, Chain: chain, Text: fmt.Sprintf(format, args...)})
}

// bridgeRules let the networks' own packets pass where br_netfilter shows them to the host's FORWARD chain, whose policy
// Docker and ufw set to DROP.
func (p *pass) bridgeRules() []firewall.HostRule {
	var list ruleList
	for _, family := range []struct{ name, program string }{{"ipv4", "iptables"}, {"ipv6", "ip6tables"}} {
		if _, err := p.sysctls.Read(family.name + "/conf/all/forwarding"); err != nil {
			continue
		}
		list.ipv6 = family.name == "ipv6"
		filtered, _ := p.sysctls.Read("bridge/bridge-nf-call-" + family.program)
		for _, s := range p.sites {
			if s.stance != refused && s.bridge != nil {
				list.addBridge(s, p.host.ports[s.bridge.Attrs().Index], filtered != 0)
			}
		}
	}
	return list.rules
}

func (l *ruleList) addBridge(s *site, ports []netlink.Link, filtered bool) {
	whole := s.stance != shared || isOwnBridge(s.bridge)
	if filtered && whole {
		l.add(spec.Filter, "FORWARD", "-i %[1]s -o %[1]s -m physdev --physdev-is-bridged -j ACCEPT", s.Bridge)
	}
	for _, port := range ports {
		switch name := port.Attrs().Name; {
		case !DeviceName.MatchString(name):
		case isOwnPort(port) && filtered && !whole:
			// What else passes over the operator's uplink is the operator's to allow.
			l.add(spec.Filter, "FORWARD", "-m physdev --physdev-in %s --physdev-is-bridged -j ACCEPT", name)
			l.add(spec.Filter, "FORWARD", "-m physdev --physdev-out %s --physdev-is-bridged -j ACCEPT", name)
		case !isOwnPort(port) && (s.stance == sealed || s.stance == routed):
			// A frame for a MAC such as LLDP's passes by the bridge, and reaches the host on the port itself.
			l.add(spec.Mangle, "INPUT", "-i %s -m pkttype --pkt-type multicast -j DROP", name)
		}
	}
}

// uplinkRules forbid in the mangle table, where no rule of the host's filter can allow it after all.
func (p *pass) uplinkRules(sites []*site) []firewall.HostRule {
	var list ruleList
	for _, s := range sites {
		bridge, device, subnet := s.Bridge, s.Uplink.Device, s.Uplink.Gateway.Masked()
		list.add(spec.Mangle, "INPUT", "-i %s -m conntrack ! --ctstate RELATED,ESTABLISHED -j DROP", bridge)
		list.add(spec.Mangle, "FORWARD", "-d %s -i %s ! -o %[2]s -m conntrack --ctstate NEW -j DROP", linkLocal, bridge)
		for _, allowed := range []string{
			fmt.Sprintf("-i %[1]s -o %[1]s", bridge),
			fmt.Sprintf("-s %s -i %s -o %s -m conntrack --ctstate NEW,RELATED,ESTABLISHED", subnet, bridge, device),
			fmt.Sprintf("-i %s -o %s -m conntrack --ctstate RELATED,ESTABLISHED,DNAT", device, bridge),
		} {
			list.add(spec.Mangle, "FORWARD", "%s -j RETURN", allowed)
			list.add(spec.Filter, "FORWARD", "%s -j ACCEPT", allowed)
		}
		list.add(spec.NAT, "POSTROUTING", "-s %s -o %s -j MASQUERADE", subnet, device)
		list.addForwards(s, p.host)
	}
	var guarded []string
	for _, s := range sites {
		list.add(spec.Mangle, "FORWARD", "-i %s -j DROP", s.Bridge)
		list.add(spec.Mangle, "FORWARD", "-o %s -j DROP", s.Bridge)
		if device := s.Uplink.Device; p.readForwarding(device) != 1 && !slices.Contains(guarded, device) {
			guarded = append(guarded, device)
		}
	}
	// A device that forwards only for our sake forwards nothing else.
	for _, device := range guarded {
		if isBridge(p.host.byName[device]) {
			list.add(spec.Mangle, "FORWARD", "-i %[1]s ! -o %[1]s -j DROP", device) // br_netfilter sends its ports' packets here
		} else {
			list.add(spec.Mangle, "FORWARD", "-i %s -j DROP", device)
		}
	}
	return list.rules
}

// addForwards names no address for what comes from outside, so that a new lease needs no daemon.
func (l *ruleList) addForwards(s *site, host *view) {
	if len(s.Uplink.Forwards) == 0 {
		return
	}
	chain := s.Bridge
	jump := "-j " + uplinkPrefix + "-" + chain
	// The host's own listeners win, also those that have started since the last look.
	l.add(spec.NAT, "PREROUTING", "-i %s -m socket --nowildcard -j RETURN", s.Uplink.Device)
	l.add(spec.NAT, "PREROUTING", "-i %s -m addrtype --dst-type LOCAL --limit-iface-in %s", s.Uplink.Device, jump)
	if device := host.byName[s.Uplink.Device]; device != nil {
		for _, own := range host.ipv4(device) {
			l.add(spec.NAT, "PREROUTING", "-d %s/32 -i %s %s", own.Addr(), s.Bridge, jump)
			l.add(spec.NAT, "OUTPUT", "-d %s/32 %s", own.Addr(), jump)
		}
	}
	l.add(spec.NAT, "POSTROUTING", "-s %s -o %s -m conntrack --ctstate DNAT -j MASQUERADE", s.Uplink.Gateway.Masked(), s.Bridge)
	for _, own := range s.hostPorts {
		l.add(spec.NAT, chain, "%s -j RETURN", matchPorts(own.protocol, spec.Ports{First: own.port}))
	}
	for _, forward := range s.Uplink.Forwards {
		l.add(spec.NAT, chain, "%s -j DNAT --to-destination %s", matchPorts(forward.Protocol, forward.Ports), forward.To)
	}
}

func matchPorts(protocol uint8, ports spec.Ports) string {
	return fmt.Sprintf("-p %[1]s -m %[1]s --dport %s", firewall.ProtocolName(protocol), ports.Text(":"))
}
