package l3

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/inspect"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Explain follows the way of a floating IP, or of a router's own port, through this host.
func (a *Agent) Explain(ctx context.Context, subject inspect.Subject) (findings []inspect.Finding) {
	for _, r := range a.routers.sorted() {
		router := r.wanted()
		if router == nil {
			continue
		}
		e := explanation{router: r}
		for _, floating := range slices.Concat(router.FloatingIPs, router.PortForwardingIPs) {
			if isSubject(subject, floating.PortID, floating.Address, floating.FixedAddress) {
				e.floatingIP(ctx, router, floating)
			}
		}
		for _, port := range slices.Concat(router.Interfaces, router.SNATInterfaces) {
			e.ownPort(ctx, subject, &port)
		}
		if router.GatewayPort != nil {
			e.ownPort(ctx, subject, router.GatewayPort)
		}
		if len(e.findings) > 0 {
			e.health(ctx)
		}
		findings = append(findings, e.findings...)
	}
	return findings
}

func isSubject(subject inspect.Subject, port neutron.ID, addresses ...netip.Addr) bool {
	return subject.Port != "" && strings.HasPrefix(string(port), subject.Port) ||
		subject.Address.IsValid() && slices.Contains(addresses, subject.Address)
}

type explanation struct {
	*router
	findings []inspect.Finding
}

func (e *explanation) say(ok bool, format string, values ...any) {
	e.findings = append(e.findings, inspect.Finding{Kind: "router", ID: e.id, OK: ok, Text: fmt.Sprintf(format, values...)})
}

func (e *explanation) floatingIP(ctx context.Context, router *neutron.Router, floating neutron.FloatingIP) {
	target := "its port forwardings"
	if floating.FixedAddress.IsValid() {
		target = floating.FixedAddress.String()
	}
	switch status := e.lastStatuses()[floating.ID]; {
	case status != "":
		e.say(status == neutron.FloatingIPActive, "floating IP %s leads to %s, and is %s here", floating.Address, target, status)
	case router.GatewayPort == nil:
		e.say(false, "floating IP %s is not served: the router has no gateway", floating.Address)
	case router.Distributed:
		e.say(true, "floating IP %s leads to %s, and another host serves it", floating.Address, target)
		return
	default:
		e.say(false, "floating IP %s leads to %s, and is not set up", floating.Address, target)
	}
	if router.GatewayPort != nil {
		e.port(ctx, router.GatewayPort)
	}
	for _, port := range router.Interfaces {
		if slices.ContainsFunc(port.Subnets, func(subnet neutron.Subnet) bool { return subnet.CIDR.Contains(floating.FixedAddress) }) {
			e.port(ctx, &port)
		}
	}
}

func (e *explanation) ownPort(ctx context.Context, subject inspect.Subject, port *neutron.RouterPort) {
	matches := subject.MAC == port.MAC || isSubject(subject, port.ID)
	for _, fixed := range port.FixedIPs {
		matches = matches || isSubject(subject, "", fixed.Address)
	}
	if matches {
		e.say(true, "port %s is the router's own", port.ID)
		e.port(ctx, port)
	}
}

func (e *explanation) port(ctx context.Context, port *neutron.RouterPort) {
	if !port.AdminStateUp {
		e.say(false, "the router's port %s is administratively down", port.ID)
	}
	planned := e.planned.Load()
	if planned == nil {
		return
	}
	for _, ns := range planned.Namespaces() {
		for _, link := range ns.Links {
			if link.Port != nil && link.Port.ID == string(port.ID) {
				e.device(ctx, ns.Namespace, link.Name)
			}
		}
	}
	if share := planned.FIPShare; share != nil && port.NetworkID == share.Port.NetworkID {
		e.device(ctx, plan.FIPNamespace(port.NetworkID), plan.AgentGatewayLink(share.Port).Name)
	}
}

func (e *explanation) device(ctx context.Context, ns spec.Namespace, name string) {
	switch state, err := e.node.Host.PortState(ctx, ns, name); {
	case err != nil:
		e.say(false, "the state of %s is unknown: %v", name, err)
	case state == netutil.PortUnwired:
		e.say(false, "%s is not wired: it waits for the L2 agent, on the dead VLAN 4095 or on no bridge", name)
	default:
		e.say(state == netutil.PortWired, "%s is %s", name, state)
	}
}

func (e *explanation) health(ctx context.Context) {
	detail, _ := e.node.loop.Detail(e.id)
	if detail.State == inspect.Failing {
		e.say(false, "the router is failing: %s", detail.LastError)
	}
	if detail.HAState != "" {
		e.say(true, "in this HA router, this host is %s", detail.HAState)
	}
	for _, service := range e.services() {
		e.say(service.Fault == "", "%s %s is %s: %s", service.Kind, service.ID, service.Status, cmp.Or(service.Fault, service.Summary))
	}
	differences := e.diff(ctx)
	for _, difference := range differences {
		e.say(false, "%s differs from the plan: %s", difference.Namespace, difference.Change)
	}
	if len(differences) == 0 {
		e.say(true, "the router's addresses, routes and rules are as planned")
	}
}
