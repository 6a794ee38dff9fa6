package l3

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/inspect"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Status tells how each router fares.
func (a *Agent) Status() inspect.RoleStatus {
	status := a.ledger.Status()
	status.QueueDepth = a.liveFetches.Len() + a.syncFetches.Len() + a.applies.Len()
	status.LagSeconds = max(a.liveFetches.Lag(), a.syncFetches.Lag(), a.applies.Lag()).Seconds()
	status.Outcomes = a.adverts.Outcomes()
	status.Stuck = slices.Concat(a.applies.Stuck(), a.externals.queue.Stuck())
	slices.Sort(status.Stuck)
	return status
}

// Show describes a router as it is planned.
func (a *Agent) Show(_ context.Context, id neutron.ID) (inspect.Detail, bool) {
	detail, known := a.ledger.Detail(id)
	r := a.find(id)
	if r == nil {
		return detail, known
	}
	v := a.view(r)
	if v.planned == nil {
		return detail, known
	}
	for _, namespace := range v.planned.Namespaces() {
		for _, link := range namespace.Links {
			shown := inspect.Interface{
				Namespace: string(namespace.Namespace), Name: link.Name, MAC: link.MAC, MTU: link.MTU,
				Addresses: append([]netip.Prefix{}, link.Addresses...),
			}
			if link.Port != nil {
				shown.PortID = neutron.ID(link.Port.ID)
			}
			detail.Interfaces = append(detail.Interfaces, shown)
		}
	}
	for _, floating := range v.planned.FloatingIPs {
		detail.FloatingIPs = append(detail.FloatingIPs, inspect.FloatingIP{
			ID: floating.ID, Address: floating.Address, FixedAddress: floating.FixedAddress, Status: v.statuses[floating.ID],
		})
	}
	return detail, known
}

// Diff lists where the host differs from what the server last said. It changes nothing.
func (a *Agent) Diff(ctx context.Context) (differences []inspect.Difference) {
	known := map[neutron.ID]bool{}
	for _, v := range a.views() {
		known[v.id] = true
		differences = append(differences, a.diff(ctx, v)...)
	}
	for _, id := range a.externals.all() {
		changes, err := a.externals.diff(ctx, id)
		differences = append(differences, asDifferences("network", id, plan.FIPNamespace(id), changes, err)...)
	}
	namespaces, _ := namespace.List()
	for _, id := range owners(namespaces, plan.RouterPrefix) {
		if !known[id] {
			differences = append(differences, inspect.Difference{
				Kind: "router", ID: id, Namespace: string(plan.RouterNamespace(id)), Change: "the server has not named this router for this host",
			})
		}
	}
	return differences
}

func (a *Agent) diff(ctx context.Context, v view) (differences []inspect.Difference) {
	say := func(text string) []inspect.Difference {
		return []inspect.Difference{{Kind: "router", ID: v.id, Namespace: string(plan.RouterNamespace(v.id)), Change: text}}
	}
	switch {
	case v.answer != nil && v.answer.router == nil:
		return say("remove the router")
	case v.planned == nil:
		return say("cannot be compared: the server has given no usable answer for it yet")
	}
	for _, namespace := range v.planned.Namespaces() {
		changes, err := a.options.Host.Diff(ctx, *namespace)
		if vrrp := v.planned.VRRP; vrrp != nil && vrrp.Namespace == namespace.Namespace && !a.staysOut(v.id) {
			daemonChanges, daemonErr := a.newDaemons(v.id).Differences(vrrp)
			changes, err = append(changes, daemonChanges...), errors.Join(err, daemonErr)
		}
		differences = append(differences, asDifferences("router", v.id, namespace.Namespace, changes, err)...)
	}
	return differences
}

func asDifferences(kind string, id neutron.ID, namespace spec.Namespace, changes []spec.Change, err error) (differences []inspect.Difference) {
	for _, change := range changes {
		differences = append(differences, inspect.Difference{Kind: kind, ID: id, Namespace: string(namespace), Change: change.String()})
	}
	if err != nil {
		differences = append(differences, inspect.Difference{Kind: kind, ID: id, Namespace: string(namespace), Change: "cannot be compared: " + err.Error()})
	}
	return differences
}

// Explain follows the way of a floating IP, or of a router's own port, through this host.
func (a *Agent) Explain(ctx context.Context, subject inspect.Subject) (findings []inspect.Finding) {
	for _, v := range a.views() {
		if v.answer == nil || v.answer.router == nil {
			continue
		}
		e := explanation{agent: a, view: v}
		router := v.answer.router
		for _, floating := range slices.Concat(router.FloatingIPs, router.PortForwardingIPs) {
			if isSubject(subject, floating.PortID, floating.Address, floating.FixedAddress) {
				e.floatingIP(ctx, floating)
			}
		}
		for _, port := range slices.Concat(router.Interfaces, router.SNATInterfaces) {
			e.ownPort(ctx, subject, &port)
		}
		if router.GatewayPort != nil {
			e.ownPort(ctx, subject, router.GatewayPort)
		}
		if len(e.findings) > 0 {
			e.router(ctx)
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
	agent *Agent
	view
	findings []inspect.Finding
}

func (e *explanation) say(ok bool, format string, values ...any) {
	e.findings = append(e.findings, inspect.Finding{Kind: "router", ID: e.id, OK: ok, Text: fmt.Sprintf(format, values...)})
}

func (e *explanation) floatingIP(ctx context.Context, floating neutron.FloatingIP) {
	router, target := e.answer.router, "its port forwardings"
	if floating.FixedAddress.IsValid() {
		target = floating.FixedAddress.String()
	}
	switch status := e.statuses[floating.ID]; {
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
	if e.planned == nil {
		return
	}
	for _, namespace := range e.planned.Namespaces() {
		for _, link := range namespace.Links {
			if link.Port != nil && link.Port.ID == string(port.ID) {
				e.device(ctx, namespace.Namespace, link.Name)
			}
		}
	}
	if attachment := e.planned.FIPShare; attachment != nil && port.NetworkID == attachment.Port.NetworkID {
		e.device(ctx, plan.FIPNamespace(port.NetworkID), plan.AgentGatewayLink(attachment.Port).Name)
	}
}

func (e *explanation) device(ctx context.Context, namespace spec.Namespace, name string) {
	switch state, err := e.agent.options.Host.PortState(ctx, namespace, name); {
	case err != nil:
		e.say(false, "the state of %s is unknown: %v", name, err)
	case state == netutil.PortUnwired:
		e.say(false, "%s is not wired: it waits for the L2 agent, on the dead VLAN 4095 or on no bridge", name)
	default:
		e.say(state == netutil.PortWired, "%s is %s", name, state)
	}
}

func (e *explanation) router(ctx context.Context) {
	detail, _ := e.agent.ledger.Detail(e.id)
	if detail.State == inspect.Failing {
		e.say(false, "the router is failing: %s", detail.LastError)
	}
	if detail.HAState != "" {
		e.say(true, "in this HA router, this host is %s", detail.HAState)
	}
	differences := e.agent.diff(ctx, e.view)
	for _, difference := range differences {
		e.say(false, "%s differs from the plan: %s", difference.Namespace, difference.Change)
	}
	if len(differences) == 0 {
		e.say(true, "the router's addresses, routes and rules are as planned")
	}
}
