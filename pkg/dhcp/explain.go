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
	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// account gathers the findings on one network.
type account struct {
	network  neutron.ID
	findings []inspect.Finding
}

func (a *account) say(ok bool, format string, args ...any) {
	a.findings = append(a.findings, inspect.Finding{Kind: kindNetwork, ID: a.network, OK: ok, Text: fmt.Sprintf(format, args...)})
}

func (a *account) sayUnknown(mac neutron.MAC) {
	a.say(false, "unknown MAC: %s has asked on this network, and no port of the network has it", mac)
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
		story := &account{network: n.id}
		matches := slices.DeleteFunc(a.store.Ports(n.id), func(p *neutron.Port) bool { return !isSubject(subject, p) })
		if len(matches) == 0 {
			a.explainStranger(story, n, v, subject)
			unknown = append(unknown, story.findings...)
			continue
		}
		for _, p := range matches {
			if isGuest(p) {
				a.explainPort(ctx, story, n, v, p)
			}
		}
		known, matched = append(known, story.findings...), true
	}
	// Tenants reuse addresses, so that another's subnet holds this one says nothing.
	if subject.Address.IsValid() && matched {
		return known
	}
	return append(known, unknown...)
}

func (a *Agent) explainStranger(story *account, n *network, v store.View, subject inspect.Subject) {
	for _, subnet := range slices.Concat(v.Network.Subnets, v.Network.NonLocalSubnets) {
		if subnet.EnableDHCP && subnet.CIDR.Contains(subject.Address) {
			story.say(false, "unknown address: %s lies in the subnet %s, and no port has it", subject.Address, subnet.CIDR)
		}
	}
	if now := n.serving.Load(); now != nil && a.native != nil && subject.MAC != (neutron.MAC{}) {
		for _, o := range now.interfaces {
			if a.native.dhcp.Heard(monitor.Namespace(o.namespace), o.device, subject.MAC) {
				story.sayUnknown(subject.MAC)
				story.findings = append(story.findings, a.native.dhcp.Explain(monitor.Namespace(o.namespace), o.device, subject.MAC)...)
			}
		}
	}
}

func (a *Agent) explainPort(ctx context.Context, story *account, n *network, v store.View, p *neutron.Port) {
	story.say(true, "port %s is known, with the MAC %s", p.ID, p.MAC)
	if !v.Confirmed() {
		story.say(true, "this is saved state, which the server has not confirmed yet")
	}
	if detail, _ := a.ledger.Detail(n.id); detail.State == inspect.Failing {
		story.say(false, "the network's last update failed: %s", detail.LastError)
	}
	if !explainSubnets(story, v.Network, p) || !store.WantsDHCP(v.Network) {
		return
	}
	_, interfaces := a.wanted(v)
	if len(interfaces) == 0 {
		story.say(false, "our port is missing: the server has given this host no DHCP port on the network")
		return
	}
	// A guest of another segment may be relayed to any of them.
	at := max(0, slices.IndexFunc(interfaces, func(o dhcpInterface) bool { return slices.ContainsFunc(p.FixedIPs, o.holds) }))
	o := interfaces[at]
	if fault := wiringFault(ctx, a.options.Host, o.namespace, o.device); fault != "" {
		story.say(false, "%s", fault)
	} else {
		story.say(true, "our port %s is wired", o.device)
	}
	wanted := a.options.describe(v, interfaces, a.store.Ports(n.id))
	if !wanted.answers(p) {
		story.say(false, "our port has no address in the guest's subnet")
	}
	o = wanted.interfaces[at]
	for _, problem := range o.model.PortProblems(p.ID) {
		story.say(false, "skipped: %v", problem.Err)
	}
	if pid, err := a.dnsmasq.Process(interfaces[0].folder, n.id).Find(); err != nil {
		story.say(false, "whether dnsmasq runs cannot be told: %v", err)
	} else if pid != 0 && !dnsmasq.Responsive(ctx, o.namespace, pid) {
		story.say(false, "dnsmasq (pid %d) does not answer: it is hung, or still reading its files", pid)
	} else if pid != 0 {
		a.explainDnsmasq(story, interfaces[0].folder, o, p)
	} else if a.native == nil {
		story.say(false, "dnsmasq is not running")
	} else {
		story.findings = append(story.findings, a.native.dhcp.Explain(monitor.Namespace(o.namespace), o.device, p.MAC)...)
	}
	if entry := a.store.Port(n.id, p.ID); entry.Reported {
		story.say(true, "the port has been declared ready")
	} else if p.DeviceOwner != "" {
		story.say(false, "the port has not been declared ready yet, so the server may keep it DOWN")
	}
}

// explainSubnets reports whether DHCP has anything for a port.
func explainSubnets(story *account, network *neutron.Network, p *neutron.Port) (served bool) {
	if !network.AdminStateUp {
		story.say(false, "the network is administratively down")
		return false
	}
	if len(p.FixedIPs) == 0 {
		story.say(false, "the port has no address")
	}
	for _, ip := range p.FixedIPs {
		switch subnet := store.SubnetOf(network, ip.SubnetID); {
		case subnet == nil:
			story.say(false, "%s is in the subnet %s, which the server has not described", ip.Address, ip.SubnetID)
		case !subnet.EnableDHCP:
			story.say(false, "%s is in the subnet %s (%s), which has DHCP off (enable_dhcp is false)", ip.Address, subnet.CIDR, subnet.ID)
		case automatic(subnet):
			served = true
			story.say(true, "%s comes from the router's advertisements, not from DHCP", ip.Address)
		default:
			served = true
			story.say(true, "%s is in the subnet %s, which has DHCP on", ip.Address, subnet.CIDR)
		}
	}
	if served && !store.WantsDHCP(network) {
		story.say(false, "no segment that this host reaches has a subnet with DHCP")
	}
	return served
}

func (a *Agent) explainDnsmasq(story *account, folder string, o dhcpInterface, p *neutron.Port) {
	host := o.model.Host(p.ID)
	if host == nil || !host.Guest() {
		story.say(true, "DHCP does not answer a port that %s owns", p.DeviceOwner)
		return
	}
	for _, address := range slices.DeleteFunc(slices.Clone(host.Addresses), func(held model.Address) bool { return !o.model.SubnetOf(held).Leases() }) {
		lease := "it holds no lease of it, so the guest has not asked lately"
		if expiry, found := a.dnsmasq.LeaseExpiry(folder, address.IP); found && expiry.IsZero() {
			lease = "its lease has no end: leases are infinite, or the guest has not asked since dnsmasq started"
		} else if found {
			lease = "its lease dates from " + expiry.Add(-o.model.Settings.LeaseDuration).Format(time.RFC3339) + ", the guest's last request"
		}
		story.say(true, "dnsmasq would answer with %s and the name %s; %s", address.IP, o.model.NameOf(address).FQDN, lease)
	}
}
