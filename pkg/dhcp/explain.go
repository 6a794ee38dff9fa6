package dhcp

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"netagent/pkg/dhcp/dnsmasq"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/guest/model"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// explanation gathers the findings on one network.
type explanation struct {
	network  neutron.ID
	findings []inspect.Finding
}

func (e *explanation) add(ok bool, format string, args ...any) {
	e.findings = append(e.findings, inspect.Finding{Kind: inspect.KindNetwork, ID: e.network, OK: ok, Text: fmt.Sprintf(format, args...)})
}

// addUnchecked is for what is no fault, and no proof that the guest gets its lease.
func (e *explanation) addUnchecked(format string, args ...any) {
	e.add(true, format, args...)
	e.findings[len(e.findings)-1].Unchecked = true
}

// checkWiring adds a finding only for a fault.
func (e *explanation) checkWiring(ctx context.Context, host *netutil.Host, namespace spec.Namespace, device string) (wired bool) {
	switch state, err := host.PortState(ctx, namespace, device); {
	case err != nil:
		e.add(false, "the wiring of %s cannot be read: %v", device, err)
		e.advise("wiring-unknown", "check Open vSwitch on this host")
	case state == netutil.PortMissing:
		e.add(false, "%s", wiringFault(state, device))
		e.advise("port-missing", "see `netagent show "+string(e.network)+"`")
	case state == netutil.PortUnwired:
		e.add(false, "%s", wiringFault(state, device))
		e.advise("port-unwired", "see the log of this host's L2 agent")
	default:
		return true
	}
	return false
}

// advise goes with the last finding.
func (e *explanation) advise(cause, advice string) {
	last := &e.findings[len(e.findings)-1]
	last.Cause, last.Advice = cause, advice
}

func (e *explanation) addUnknownMAC(mac neutron.MAC) {
	e.add(false, "unknown MAC: %s has asked on this network, and no port of the network has it", mac)
}

func isSubject(subject inspect.Subject, p *neutron.Port) bool {
	switch {
	case subject.Port != "":
		return strings.HasPrefix(string(p.ID), strings.ToLower(subject.Port))
	case subject.Address.IsValid():
		return slices.ContainsFunc(p.FixedIPs, func(ip neutron.FixedIP) bool { return ip.Address == subject.Address })
	}
	return p.MAC == subject.MAC
}

// Explain tells why a guest does or does not get its lease, on each network here that it may belong to.
func (a *Agent) Explain(ctx context.Context, subject inspect.Subject) []inspect.Finding {
	var known, unknown []inspect.Finding
	matched := false
	for _, n := range a.all() {
		v := a.store.View(n.id)
		if v.Network == nil {
			continue
		}
		e := &explanation{network: n.id}
		matches := slices.DeleteFunc(a.store.Ports(n.id), func(p *neutron.Port) bool { return !isSubject(subject, p) })
		if len(matches) == 0 {
			a.explainUnknown(ctx, e, n, v, subject)
			unknown = append(unknown, e.findings...)
			continue
		}
		for _, p := range matches {
			if isGuest(p) {
				a.explainPort(ctx, e, n, v, p)
			}
		}
		known = append(known, e.findings...)
		matched = true
	}
	// Tenants reuse addresses, so that another's subnet holds this one says nothing.
	if subject.Address.IsValid() && matched {
		return known
	}
	return append(known, unknown...)
}

// InterfaceFor tells where this host serves a subnet's guests, and reports false if it does not serve the network.
func (a *Agent) InterfaceFor(network, subnet neutron.ID) (found inspect.DHCPInterface, _ bool) {
	n := a.find(network)
	if n == nil {
		return found, false
	}
	now := n.served.Load()
	if now == nil {
		return found, false
	}
	iface := now.interfaces[max(0, slices.IndexFunc(now.interfaces, func(iface dhcpInterface) bool { return iface.reaches(subnet) }))]
	resolver := a.options.Dnsmasq
	found = inspect.DHCPInterface{
		Namespace: string(iface.namespace), Device: iface.device,
		Forwards: resolver.LocalResolver || len(resolver.DNSServers) > 0 || a.options.Driver == Dnsmasq && resolver.ConfigFile != "",
	}
	for _, described := range iface.model.Subnets {
		if described.ID == subnet {
			found.Address = described.Self
			found.Metadata = iface.model.ServesMetadata() && (a.options.ForceMetadata || described.Isolated)
		}
	}
	return found, true
}

func (a *Agent) explainUnknown(ctx context.Context, e *explanation, n *network, v store.View, subject inspect.Subject) {
	for _, subnet := range slices.Concat(v.Network.Subnets, v.Network.NonLocalSubnets) {
		if subnet.EnableDHCP && subnet.CIDR.Contains(subject.Address) {
			e.add(false, "unknown address: %s lies in the subnet %s, and no port has it", subject.Address, subnet.CIDR)
		}
	}
	if now := n.served.Load(); now != nil && subject.MAC != (neutron.MAC{}) {
		for _, iface := range now.interfaces {
			if heard, findings := a.backend.Explain(ctx, iface, subject.MAC); heard {
				e.addUnknownMAC(subject.MAC)
				e.findings = append(e.findings, findings...)
			}
		}
	}
}

func (a *Agent) explainPort(ctx context.Context, e *explanation, n *network, v store.View, p *neutron.Port) {
	e.add(true, "port %s is known, with the MAC %s", p.ID, p.MAC)
	if !v.Confirmed() {
		e.addUnchecked("this is saved state, which the server has not confirmed yet")
	}
	if detail, _ := a.loop.Detail(n.id); detail.State == inspect.Failing {
		e.add(false, "the network's last update failed: %s", detail.LastError)
	}
	if !explainSubnets(e, v.Network, p) || !store.WantsDHCP(v.Network) {
		return
	}
	_, interfaces := a.wanted(v)
	if len(interfaces) == 0 {
		e.add(false, "our port is missing: the server has given this host no DHCP port on the network")
		return
	}
	// A guest of another segment may be relayed to any of them.
	at := max(0, slices.IndexFunc(interfaces, func(iface dhcpInterface) bool { return slices.ContainsFunc(p.FixedIPs, iface.holds) }))
	iface := interfaces[at]
	if e.checkWiring(ctx, a.options.Host, iface.namespace, iface.device) {
		e.add(true, "our port %s is wired", iface.device)
	}
	wanted := a.options.planServed(v, interfaces, a.store.Ports(n.id))
	if !wanted.answers(p) {
		e.add(false, "our port has no address in the guest's subnet")
	}
	iface = wanted.interfaces[at]
	for _, problem := range iface.model.PortProblems(p.ID) {
		e.add(false, "skipped: %v", problem.Err)
	}
	// A dnsmasq that runs holds the sockets, whatever the back end.
	pid, err := a.dnsmasq.Process(interfaces[0].folder, n.id).Find()
	switch {
	case err != nil:
		e.add(false, "whether dnsmasq runs cannot be told: %v", err)
	case pid == 0:
		_, findings := a.backend.Explain(ctx, iface, p.MAC)
		e.findings = append(e.findings, findings...)
	case !dnsmasq.Responsive(ctx, iface.namespace, pid):
		e.add(false, "dnsmasq (pid %d) does not answer: it is hung, or still reading its files", pid)
	default:
		a.explainDnsmasq(e, interfaces[0].folder, iface, p)
	}
	if entry := a.store.Port(n.id, p.ID); entry.Reported {
		e.add(true, "the port has been declared ready")
	} else if p.DeviceOwner != "" {
		e.add(false, "the port has not been declared ready yet, so the server may keep it DOWN")
	}
}

// explainSubnets reports whether DHCP has anything for a port.
func explainSubnets(e *explanation, network *neutron.Network, p *neutron.Port) (served bool) {
	if !network.AdminStateUp {
		e.add(false, "the network is administratively down")
		e.advise("lease", "run `openstack network set --enable "+string(network.ID)+"`")
		return false
	}
	if len(p.FixedIPs) == 0 {
		e.add(false, "the port has no address")
	}
	for _, ip := range p.FixedIPs {
		switch subnet := store.SubnetOf(network, ip.SubnetID); {
		case subnet == nil:
			e.add(false, "%s is in the subnet %s, which the server has not described", ip.Address, ip.SubnetID)
		case !subnet.EnableDHCP:
			e.add(false, "%s is in the subnet %s (%s), which has DHCP off (enable_dhcp is false)", ip.Address, subnet.CIDR, subnet.ID)
			e.advise("dhcp-off", "run `openstack subnet set --dhcp "+string(subnet.ID)+"`, unless its guests get their addresses by other means")
		case autoAddressed(subnet):
			served = true
			e.add(true, "%s comes from the router's advertisements, not from DHCP", ip.Address)
		default:
			served = true
			e.add(true, "%s is in the subnet %s, which has DHCP on", ip.Address, subnet.CIDR)
		}
	}
	if served && !store.WantsDHCP(network) {
		e.add(false, "no segment that this host reaches has a subnet with DHCP")
	}
	return served
}

func (a *Agent) explainDnsmasq(e *explanation, folder string, iface dhcpInterface, p *neutron.Port) {
	host := iface.model.Host(p.ID)
	if host == nil || !host.Guest() {
		e.add(true, "DHCP does not answer a port that %s owns", p.DeviceOwner)
		return
	}
	for _, address := range slices.DeleteFunc(slices.Clone(host.Addresses), func(held model.Address) bool { return !iface.model.SubnetOf(held).Leases() }) {
		lease := "it holds no lease of it, so the guest has not asked lately"
		if expiry, found := a.dnsmasq.LeaseExpiry(folder, address.IP); found && expiry.IsZero() {
			lease = "its lease has no end: leases are infinite, or the guest has not asked since dnsmasq started"
		} else if found {
			lease = "its lease dates from " + expiry.Add(-iface.model.Settings.LeaseDuration).Format(time.RFC3339) + ", the guest's last request"
		}
		e.add(true, "dnsmasq would answer with %s and the name %s; %s", address.IP, iface.model.NameOf(address).FQDN, lease)
	}
}
