package explain

import (
	"fmt"
	"net/netip"
	"slices"

	"netagent/pkg/inspect"
	"netagent/pkg/netutil/probe"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// vantage is a device from which its link can be asked. The zero value is none.
type vantage struct {
	namespace spec.Namespace
	device    string
	// shared is set if other hosts use its MAC too.
	shared bool
}

// neighbour is an address that should have one holder, with what to say if it has none.
type neighbour struct {
	address netip.Addr
	// title is such as "the gateway 203.0.113.1".
	title         string
	cause, advice string
	// silence, if set, replaces the usual words for one that does not answer.
	silence string
	// macs, if any are known, are those that may answer.
	macs []neutron.MAC
	// heard, if set, is called when it has answered.
	heard func()
}

func method(address netip.Addr) string {
	if address.Is4() {
		return "ARP"
	}
	return "neighbour solicitation"
}

func (t topic) holdersOf(from vantage, address netip.Addr) (holders []neutron.MAC, asked bool) {
	question := probe.Question{Namespace: from.namespace, Device: from.device, Address: address}
	if from.shared {
		question.SharedWithHosts = t.HostName
	}
	holders, err := t.kernel.ask(t.ctx, question)
	if err != nil {
		t.unchecked("", "nobody could be asked for %s on %s: %v", address, from.device, err)
	}
	return holders, err == nil
}

const duplicateAdvice = "find each MAC with `openstack port list --mac-address`, or on your switches, and take the address from the wrong one"

// ask finds out whether a neighbour is there, and is the only one.
func (t topic) ask(from vantage, n neighbour) {
	if from == (vantage{}) {
		t.unchecked("run this on the host of its network's router or DHCP agent", "%s was not asked, as this host has no working port on its link", n.title)
		return
	}
	t.later("asking "+n.title, func(t topic) {
		holders, asked := t.holdersOf(from, n.address)
		switch {
		case !asked:
		case len(holders) == 0 && n.silence != "":
			t.problem(n.cause, n.advice, "%s", n.silence)
		case len(holders) == 0:
			t.problem(n.cause, n.advice, "%s does not answer %s on %s", n.title, method(n.address), from.device)
		case len(holders) > 1:
			t.problem("duplicate-address", duplicateAdvice, "%s is a duplicate address: %s answer for it", n.address, listOf(holders))
		case len(n.macs) > 0 && !slices.Contains(n.macs, holders[0]):
			t.problem("wrong-holder", duplicateAdvice, "%s answers for %s, and not the port's %s", holders[0], n.address, n.macs[0])
		default:
			t.ok("%s answers %s on %s, from %s alone", n.title, method(n.address), from.device, holders[0])
			if n.heard != nil {
				n.heard()
			}
		}
	})
}

// askForRivals finds out whether another machine claims one of a router's addresses.
func (t topic) askForRivals(from vantage, address netip.Addr, what string) {
	t.later(fmt.Sprint("looking for a duplicate of ", address), func(t topic) {
		observed, _ := t.kernel.observe(from.namespace)
		link, _ := observed.Link(from.device)
		switch rivals, asked := t.holdersOf(from, address); {
		case !asked:
		case slices.Contains(rivals, link.MAC):
			t.problem("split-brain", "mend the router's HA network between its hosts, which "+agentsOfRouter(t.id)+" lists",
				"another host is active too: it answers for %s %s with the router's own MAC", what, address)
		case len(rivals) > 0:
			t.problem("duplicate-address", duplicateAdvice, "%s %s is a duplicate address: %s answers for it too", what, address, listOf(rivals))
		default:
			t.ok("nobody else answers for %s %s", what, address)
		}
	})
}

func agentsOfRouter(id neutron.ID) string {
	return "`" + listRouterAgents(id) + "`"
}

func listRouterAgents(id neutron.ID) string {
	return "openstack network agent list --long --router " + string(id)
}

func upstreamGateway(address netip.Addr) neighbour {
	return neighbour{
		address: address, title: fmt.Sprint("the upstream gateway ", address), cause: "gateway-down",
		advice: "check that device, and this host's uplink to the external network",
	}
}

// machineAt is whoever has an address on a tenant's network.
func (r *run) machineAt(network neutron.ID, address netip.Addr, role string) neighbour {
	n := neighbour{address: address, title: fmt.Sprint(role, " ", address), cause: "next-hop-down", advice: "check the machine that should have that address"}
	for _, port := range r.known.Ports(network) {
		if port.HasAddress(address) {
			n.title = fmt.Sprintf("%s %s (%s)", role, address, inspect.TargetOf(port))
			n.advice = "run `netagent explain " + string(port.ID) + "`"
		}
	}
	return n
}
