package explain

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"netagent/pkg/inspect"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/netutil/trace"
)

// clientPort is the first of the dynamic ports (RFC 6335).
const clientPort = 49152

var protocolNames = map[uint8]string{unix.IPPROTO_TCP: "TCP", unix.IPPROTO_UDP: "UDP", unix.IPPROTO_SCTP: "SCTP", unix.IPPROTO_DCCP: "DCCP"}

func newPacket(source, destination netip.Addr, protocol uint8, port uint16) trace.Packet {
	packet := trace.Packet{Source: netip.AddrPortFrom(source, 0), Destination: netip.AddrPortFrom(destination, port), Protocol: protocol}
	if port != 0 {
		packet.Source = netip.AddrPortFrom(source, clientPort)
	}
	return packet
}

func (r *run) address(address netip.Addr) string {
	if address == r.outside {
		return "the outside"
	}
	return address.String()
}

func (r *run) endpoint(at netip.AddrPort) string {
	if at.Port() == 0 {
		return r.address(at.Addr())
	}
	return at.String()
}

// describe is such as "TCP to 192.0.2.7:443".
func (r *run) describe(packet trace.Packet) string {
	if packet.Answer {
		return "the answer from " + r.endpoint(packet.Source)
	}
	return cmp.Or(protocolNames[packet.Protocol], "a ping") + " to " + r.endpoint(packet.Destination)
}

// tell says what a namespace does with a flow's first packet, and reports whether that gets through.
func (r *report) tell(l leg) bool {
	t, walk := r.about(inspect.KindRouter, l.router.ID, inspect.HopFirewall), l.walk
	if arrived, routed := walk.Arrived.Destination, walk.Routed.Destination; routed.IsValid() && routed != arrived && walk.Fate != trace.Delivered {
		t.at(inspect.HopNAT).ok("the destination %s becomes %s", r.endpoint(arrived), r.endpoint(routed))
	}
	if walk.Route.Device != "" {
		if !t.at(inspect.HopRoute).tellKernelRoute(l) {
			return false
		}
		t.at(inspect.HopRoute).ok("%s takes %s", r.describe(walk.Routed), describeRoute(walk.Route))
	}
	if !t.tellForeign(l) || !t.at(inspect.HopVPN).tellTunnel(l) || !t.tellFate(l) {
		return false
	}
	t.tellFirewall(l)
	if walk.Left.SNATed {
		t.at(inspect.HopNAT).ok("the source %s becomes %s", r.address(walk.Arrived.Source.Addr()), walk.Left.Source.Addr())
	}
	return true
}

func describeRoute(route spec.Route) string {
	text := "the route " + route.Destination.String()
	if route.Destination.Bits() == 0 {
		text = "the default route"
	}
	if len(route.Via) > 0 {
		text += " via " + listOf(route.Via)
	}
	return text + " on " + route.Device
}

// tellKernelRoute reports whether the kernel routes the packet as the plan does.
func (t topic) tellKernelRoute(l leg) bool {
	packet, planned := l.walk.Routed, l.walk.Route
	// An IPsec daemon keeps routes of its own.
	if planned.Device == "" || l.walk.Left.IPsec != "" {
		return true
	}
	device, hop, err := netutil.KernelRoute(l.plan.Namespace, netutil.Arrival{
		Device: packet.In, Source: packet.Source.Addr(), Destination: packet.Destination.Addr(), Mark: packet.Mark,
	})
	advice := fmt.Sprintf("look at `ip rule`, `ip route show table all`, and the sysctls forwarding and rp_filter in %s", l.plan.Namespace)
	_, refused := errors.AsType[netutil.NotForwardedError](err)
	switch {
	case refused:
		t.problem("kernel-route", advice, "the kernel does not forward %s that comes in by %s: %v", t.describe(packet), packet.In, err)
	case err != nil:
		t.unchecked("", "the kernel's route for %s is unknown: %v", t.describe(packet), err)
		return true
	case slices.Contains(planned.Via, hop) || device == planned.Device && !hop.IsValid() && len(planned.Via) == 0:
		return true
	default:
		found := device
		if hop.IsValid() {
			found = fmt.Sprint(hop, " on ", device)
		}
		t.problem("kernel-route", advice, "the kernel sends %s to %s, and not by %s", t.describe(packet), found, describeRoute(planned))
	}
	return false
}

// tellForeign reports whether the packet may get past the rules that are not ours.
func (t topic) tellForeign(l leg) bool {
	ns, packet := l.plan.Namespace, l.walk.Arrived
	rules, err := t.kernel.foreignRules(t.ctx, ns, packet.Source.Addr().Is6())
	if err != nil {
		t.unchecked("", "the rules of others in %s cannot all be read: %v", ns, err)
	}
	for _, objection := range rules.Judge(l.walk) {
		if objection.Sure {
			t.problem("foreign-rule", fmt.Sprintf("remove it in %s, and find the program that wrote it", ns),
				"a rule that is not netagent's would %s %s: %s", objection.Effect, t.describe(packet), objection.Rule)
			return false
		}
		t.unchecked(fmt.Sprintf("read it in %s", ns), "a rule that is not netagent's may %s %s: %s", objection.Effect, t.describe(packet), objection.Rule)
	}
	return true
}

// tellFate reports whether the plan lets the packet through.
func (t topic) tellFate(l leg) bool {
	walk, of := l.walk, l.router
	name, show := t.call(t.kind, t.id), "`netagent show "+string(t.id)+"`"
	switch walk.Fate {
	case trace.Forwarded, trace.Delivered:
		return true
	case trace.NoRoute:
		t = t.at(inspect.HopRoute)
		if of.GatewayPort == nil && of.Plan.GatewayDevice == "" && (!of.unplanned || len(l.plan.Rules) == 0) {
			t.problem("no-gateway", "run `openstack router set --external-gateway NETWORK "+string(t.id)+"`",
				"%s has no gateway, and no other route to %s", name, t.address(walk.Routed.Destination.Addr()))
		} else {
			t.problem("no-route", "give the external network a subnet of this IP version with a gateway_ip, or the router an extra route",
				"%s has no route to %s", name, t.address(walk.Routed.Destination.Addr()))
		}
		return false
	}
	verb := "dropped"
	if walk.Fate == trace.Rejected {
		verb = "rejected"
	}
	packet, reasons := t.describe(walk.Left), t.reasons(l)
	switch rule := walk.Matched[len(walk.Matched)-1]; {
	case rule.Chain == "scope":
		t.problem("address-scope", "put both subnets in one address scope, or use a floating IP",
			"%s is %s, since %s and %s are in different address scopes", packet, verb, walk.Left.In, walk.Left.Out)
	case strings.HasPrefix(rule.Chain, "vpn"):
		t.problem("vpn-down", "see the router's connections with "+show, "%s is %s, since %s", packet, verb, rule.Reason)
	case len(reasons) > 0:
		t.problem("firewall", "change the group's policy, which "+show+" lists, or follow another packet with DESTINATION:PORT",
			"%s is %s by %s", packet, verb, reasons[len(reasons)-1])
	default:
		t.problem("firewall", "use another port", "%s is %s by netagent's own chain %s in the table %s", packet, verb, rule.Chain, rule.Table)
	}
	return false
}

// reasons say which rules of firewall groups the packet met, with the groups' names.
func (t topic) reasons(l leg) (reasons []string) {
	for _, rule := range l.walk.Matched {
		if !strings.HasPrefix(rule.Reason, "firewall group") {
			continue
		}
		reason := rule.Reason
		for _, service := range t.servicesOf(l.router) {
			if service.Name != "" {
				reason = strings.Replace(reason, string(service.ID), fmt.Sprintf("%q (%.8s)", inspect.Text(service.Name), service.ID), 1)
			}
		}
		reasons = append(reasons, reason)
	}
	return reasons
}

func (t topic) tellFirewall(l leg) {
	reasons := t.reasons(l)
	for _, reason := range reasons {
		t.ok("%s is allowed by %s", t.describe(l.walk.Routed), reason)
	}
	if kind, _, _ := strings.Cut(string(l.plan.Namespace), "-"); len(reasons) == 0 && !l.router.unplanned && !t.doubts(l) {
		t.ok("no firewall group and no foreign rule stops it in the %s namespace", kind)
	}
}

// doubts reports whether tellForeign has left something open.
func (t topic) doubts(l leg) bool {
	rules, err := t.kernel.foreignRules(t.ctx, l.plan.Namespace, l.walk.Arrived.Source.Addr().Is6())
	return err != nil || len(rules.Judge(l.walk)) > 0
}

// tellTunnel reports false if the packet's tunnel is not up.
func (t topic) tellTunnel(l leg) bool {
	packet := l.walk.Routed
	if l.walk.Left.IPsec != spec.IPsecOut {
		return true
	}
	tunnel := t.tunnelFor(l.router, packet.Source.Addr(), packet.Destination.Addr())
	if tunnel == nil {
		t.unchecked("run this again", "the tunnel for %s has just been removed", t.describe(packet))
		return true
	}
	service := tunnel.Service
	if service.Fault != "" || service.Status != "ACTIVE" {
		t.problem("vpn-down", "compare both ends' settings, and see `netagent show "+string(t.id)+"`",
			"%s belongs in %s, which is %s", t.describe(packet), nameOf(service), strings.TrimSuffix(service.Status+": "+service.Fault, ": "))
		return false
	}
	t.ok("%s goes through %s, which is %s", t.describe(packet), nameOf(service), service.Status)
	return true
}
