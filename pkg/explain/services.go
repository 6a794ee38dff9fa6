package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"netagent/pkg/guest"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/netutil/trace"
)

const dnsPort, metadataPort = 53, 80

// upstreamMemory is how long what was learned of an upstream server counts.
const upstreamMemory = 5 * time.Minute

// summarise follows another packet, and says only what stops it or what was not checked, or else the text.
func (t topic) summarise(what string, follow func(*report) (text string)) {
	t.later(what, func(t topic) {
		aside := &report{run: t.run}
		text := follow(aside)
		findings := aside.findings()
		failed := first(findings, func(f inspect.Finding) bool { return !f.OK })
		open := first(findings, func(f inspect.Finding) bool { return f.Unchecked })
		switch {
		case failed != nil:
			failed.Hop = t.hop
			t.add(*failed)
			// The same finding may have been made on the main way, and is then listed only there.
			t.unchecked("", "%s got no further", what)
		case open != nil:
			t.unchecked(open.Advice, "%s is not complete: %s", what, open.Text)
		default:
			t.ok("%s", text)
		}
	})
}

// deliverToDHCP follows a packet to the DHCP namespace's own address, where only others' rules could stop it.
func (t topic) deliverToDHCP(iface inspect.DHCPInterface, packet trace.Packet) {
	found := t.kernel.asPlan(spec.Namespace(iface.Namespace))
	if found == nil || !trace.Holds(found, packet.Destination.Addr()) {
		t.problem("lease", "see `netagent show "+string(t.id)+"`", "%s does not have the address %s", iface.Namespace, packet.Destination.Addr())
		return
	}
	packet.In = iface.Device
	t.tellForeign(leg{place{plan: found, device: iface.Device}, trace.Namespace{Plan: found}.Receive(packet)})
}

func (r *report) checkDNS(m *machine) {
	t := r.about(inspect.KindNetwork, m.NetworkID, inspect.HopDNS)
	query := func(server netip.Addr) trace.Packet { return newPacket(m.address, server, unix.IPPROTO_UDP, dnsPort) }
	iface, served := r.dhcpInterface(m)
	switch servers := m.subnet.DNSNameservers; {
	case m.hasOwnOption("dns-server", "6", "23"):
		t.unchecked("", "its port has resolvers of its own in extra_dhcp_opts")
	case len(servers) > 0 && servers[0].IsUnspecified():
		t.ok("its subnet names no resolver, on purpose")
	case len(servers) > 0:
		t.summarise(fmt.Sprint("the way to its resolver ", servers[0]), func(aside *report) string {
			aside.send(m, query(servers[0]))
			return fmt.Sprintf("nothing on this host stops queries to its resolver %s", servers[0])
		})
		t.unchecked("", "its resolver %s is not netagent's, and was sent no query", servers[0])
	case !served || !iface.Address.IsValid():
		t.leaseElsewhere(m, "its DNS comes from")
	default:
		t.summarise("the way to its resolver", func(aside *report) string {
			aside.about(t.kind, t.id, t.hop).deliverToDHCP(iface, query(iface.Address))
			return fmt.Sprintf("no rule stops queries to its resolver %s, on this host", iface.Address)
		})
		if iface.Forwards {
			t.sayUpstreams(m, inspect.HopDNS, "dns-upstream", "check the servers in dnsmasq_dns_servers or the host's resolvers, and the way to them",
				"nothing is known of the upstream servers: `netagent status` tries those that guests have needed")
		} else {
			t.ok("that resolver knows only the network's own names, as dnsmasq_dns_servers is empty")
		}
	}
}

// sayUpstreams tells what the daemon last learned of the servers behind a service. One that works is enough.
func (t topic) sayUpstreams(m *machine, service inspect.Hop, cause, advice, ifUnknown string) {
	var known []Upstream
	if t.Upstreams != nil {
		known = t.Upstreams(service, m.ProjectID)
	}
	if len(known) == 0 {
		t.unchecked("", "%s", ifUnknown)
		return
	}
	best := known[max(0, slices.IndexFunc(known, func(upstream Upstream) bool { return upstream.OK }))]
	age := time.Since(best.At).Round(time.Second)
	switch text := fmt.Sprintf("%s (as of %s ago)", best.Text, age); {
	case age > upstreamMemory:
		t.unchecked("run `netagent status`", "%s", text)
	case best.OK:
		t.ok("%s", text)
	default:
		t.problem(cause, advice, "%s", text)
	}
}

// checkMetadata calls it a fault that no metadata is served only if needed is set: a cloud may use config drives.
func (r *report) checkMetadata(m *machine, needed bool) {
	t := r.about(inspect.KindNetwork, m.NetworkID, inspect.HopMetadata)
	if needed {
		t.hop = inspect.HopRoute
	}
	if m.address.Is6() {
		t.unchecked("", "metadata is followed only over IPv4")
		return
	}
	request := newPacket(m.address, guest.MetadataIPv4, unix.IPPROTO_TCP, metadataPort)
	iface, served := r.dhcpInterface(m)
	e, routed := r.routerAt(m, m.subnet.GatewayIP)
	switch {
	case served && iface.Metadata:
		t.summarise("the way to the metadata listener", func(aside *report) string {
			here := aside.about(t.kind, t.id, t.hop)
			here.deliverToDHCP(iface, request)
			return here.checkListener(spec.Namespace(iface.Namespace))
		})
	case routed && redirectsMetadata(e, request):
		t.summarise("the way to the metadata listener", func(aside *report) string {
			if at, entered := aside.enterFrom(m, e, guest.MetadataIPv4); entered {
				aside.follow(at, request, m.hosts)
			}
			return aside.about(inspect.KindRouter, e.router.ID, t.hop).checkListener(e.plan.Namespace)
		})
	case !served || routed && e.router.unplanned || !routed && m.routerPortAt(m.subnet.GatewayIP) != nil:
		t.unchecked("run this on the hosts of its router and its DHCP agent", "its metadata is not known to be served by this host")
		return
	case needed:
		t.problem("metadata", "set enable_metadata_proxy for routers, or enable_isolated_metadata for a subnet without one", "no listener serves metadata to the guest")
		return
	default:
		t.unchecked("", "no listener serves metadata to it, so it needs a config drive")
		return
	}
	t.sayUpstreams(m, inspect.HopMetadata, "metadata", "run `netagent check`, which tries Nova", "nothing is known of Nova: `netagent check` tries it")
}

// redirectsMetadata goes by the plan, which is the same on a standby.
func redirectsMetadata(e entry, request trace.Packet) bool {
	request.In = e.device
	return trace.Namespace{Plan: e.plan}.Receive(request).Fate == trace.Delivered
}

// checkListener returns what to say if all is well.
func (t topic) checkListener(ns spec.Namespace) string {
	if !t.Serves(guest.Key{Service: guest.Metadata, Namespace: string(ns)}) {
		t.problem("metadata", "see `netagent status`", "nothing listens for metadata requests in %s", ns)
	}
	return fmt.Sprintf("its requests reach the listener in %.16s", ns)
}
