package l3

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/directory"
	"netagent/pkg/explain"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/fwaas"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// scene is a router with a guest that has a floating IP, one that has none, and an upstream gateway. The server cannot
// be asked about ports.
type scene struct {
	*testing.T
	server              *cloud
	agent               *Agent
	router              neutron.Router
	web, plain, gateway nettest.Place
}

func newScene(t *testing.T, router neutron.Router, options func(*testing.T, *cloud) hostOptions) *scene {
	router.FloatingIPs = []neutron.FloatingIP{floating(11, "10.0.0.10")}
	s := &scene{T: t, server: newCloud(router), router: router}
	s.agent, _ = start(t, options(t, s.server))
	s.gateway = newGuest(t, outerNetwork, "203.0.113.7/24")
	s.gateway.Sh(t, "ip route flush default; ip address add 203.0.113.1/24 dev eth0; ip address add 198.51.100.7/32 dev lo")
	s.web, s.plain = newGuest(t, innerNetwork, "10.0.0.10/24"), newGuest(t, innerNetwork, "10.0.0.11/24")
	return s
}

// await asks until the cause, or else the verdict, is the wanted one, and the text has all the parts.
func (s *scene) await(line, want string, parts ...string) {
	s.Helper()
	explainer := explain.Explainer{
		HostName: thisHost, Host: s.agent.node.Host, Routers: s.agent, Serves: s.agent.node.Guests.Serves,
		AgentFaults: func() []inspect.Finding { return nil },
		Directory: directory.Directory{
			Roles: func() []inspect.Role { return []inspect.Role{s.agent} }, Label: s.agent.node.Names.Of,
			Server: func() neutron.DirectoryServer { return nil },
		},
	}
	guest, destination, _ := strings.Cut(line, " ")
	var text string
	defer func() {
		if s.Failed() {
			s.Logf("explain %s:\n%s", line, text)
		}
	}()
	nettest.Eventually(s, "explain "+line+" says "+want, func() bool {
		got, err := explainer.Explain(s.Context(), inspect.Question{Query: inspect.Query{Text: guest}, Destination: destination})
		text = fmt.Sprintln(got.Cause, got.Verdict, got.NextHost, got.Conclusion, err)
		for _, finding := range got.Findings {
			text += fmt.Sprintln(finding.OK, finding.Unchecked, finding.Hop, finding.Text)
		}
		for _, part := range parts {
			if !strings.Contains(text, part) {
				return false
			}
		}
		return strings.HasPrefix(strings.TrimSpace(text), want)
	})
}

// fault makes one, has it named, and undoes it.
func (s *scene) fault(place nettest.Place, script, undo, line, cause string, parts ...string) {
	s.Helper()
	place.Sh(s, "%s", script)
	s.await(line, cause, parts...)
	place.Sh(s, "%s", undo)
}

func (s *scene) with(change func(*neutron.Router)) {
	changed := s.router
	change(&changed)
	s.server.put(s.agent, changed)
}

const deaf, hearing = "echo 8 >/proc/sys/net/ipv4/conf/eth0/arp_ignore", "echo 0 >/proc/sys/net/ipv4/conf/eth0/arp_ignore"

func TestExplainFollowsALegacyRouter(t *testing.T) {
	router := plainRouter(1)
	router.Interfaces = append(router.Interfaces, port(250, innerNetwork+1, "10.0.1.1/24"))
	router.PortForwardingIPs = []neutron.FloatingIP{floating(12, "10.0.0.11")}
	router.PortForwardingIPs[0].FixedAddress = netip.Addr{}
	s := newScene(t, router, func(t *testing.T, server *cloud) hostOptions {
		server.forwardings = []neutron.PortForwarding{{
			ID: id(600), FloatingIPID: id(512), FloatingAddress: ip("203.0.113.12"), Protocol: 6, InternalAddress: ip("10.0.0.11"),
			ExternalPorts: neutron.PortRange{First: 2222, Last: 2222}, InternalPorts: neutron.PortRange{First: 22, Last: 22},
		}}
		options := newOptions(t, server)
		options.servesMetadata = true
		return options
	})
	newGuest(t, innerNetwork+1, "10.0.1.10/24")
	inside := nettest.Place(plan.RouterNamespace(id(1)))
	nettest.Eventually(t, "the outside answers", pings(s.plain, "198.51.100.7"))

	s.await("10.0.0.11", "healthy", "becomes 203.0.113.101", "reach the listener", "not checked: the port's status, the lease, DNS, metadata")
	s.await("10.0.0.10 198.51.100.7:443", "healthy", "the source 10.0.0.10 becomes 203.0.113.11")
	s.await("10.0.0.11 203.0.113.11", "healthy", "the destination 203.0.113.11 becomes 10.0.0.10", "the source 10.0.0.11 becomes 203.0.113.101")
	s.await("10.0.0.11 10.0.1.10", "healthy", "the destination 10.0.1.10 answers")
	s.await("203.0.113.11:22", "healthy", "reaches 10.0.0.10:22")
	s.await("203.0.113.12", "healthy", "reaches 10.0.0.11:22")
	s.await(string(id(1)), "healthy", "the upstream gateway 203.0.113.1 answers")
	s.await("203.0.113.12:80", "no-forwarding", "only 2222/TCP")
	s.await("10.0.0.11 10.0.1.99", "next-hop-down")
	s.plain.Sh(t, "ip address add 2001:db8:1::11/64 dev eth0 nodad")
	s.await("2001:db8:1::11", "no-route", "answers neighbour solicitation")

	s.fault(s.web, deaf, hearing, "203.0.113.11", "guest-down")
	s.fault(s.gateway, deaf, hearing, "10.0.0.11", "gateway-down")
	s.fault(s.web, "ip address add 10.0.0.1/32 dev eth0", "ip address delete 10.0.0.1/32 dev eth0", "10.0.0.11", "duplicate-address", "the router's 10.0.0.1")
	s.fault(inside, "iptables -I INPUT -p tcp -j DROP", "iptables -D INPUT 1", "10.0.0.11", "foreign-rule", "metadata")
	s.fault(inside, "iptables -t nat -I POSTROUTING -j ACCEPT", "iptables -t nat -D POSTROUTING 1", "10.0.0.11", "foreign-rule", "keep NAT from")
	s.fault(inside, "iptables -A FORWARD -m limit --limit 1/s -j DROP", "iptables -D FORWARD -m limit --limit 1/s -j DROP", "10.0.0.11", "incomplete", "may drop")
	s.fault(inside, "echo 0 | tee /proc/sys/net/ipv4/conf/qg-*/forwarding", "echo 1 | tee /proc/sys/net/ipv4/conf/qg-*/forwarding", "10.0.0.11", "kernel-route", "the answer")

	s.with(func(r *neutron.Router) { r.EnableSNAT = false })
	s.await("10.0.0.11", "snat-off")
	s.await("10.0.0.10", "healthy")
	s.with(func(r *neutron.Router) { r.GatewayPort = nil })
	s.await("10.0.0.11", "no-gateway")
	s.with(func(r *neutron.Router) {
		r.Interfaces = []neutron.RouterPort{r.Interfaces[0], r.Interfaces[1]}
		r.Interfaces[1].AddressScopes.IPv4 = id(800)
	})
	s.await("10.0.0.11 10.0.1.10", "address-scope")
	if pings(s.plain, "10.0.1.10")() {
		t.Error("the other scope answers")
	}
}

func TestExplainFollowsADistributedRouter(t *testing.T) {
	s := newScene(t, distributedRouter(1), newOptions)
	external, central := nettest.Place(plan.FIPNamespace(id(outerNetwork))), nettest.Place(plan.SNATNamespace(id(1)))
	nettest.Eventually(t, "the outside answers", pings(s.plain, "198.51.100.7"))

	s.await("10.0.0.10", "healthy", "on rfp-", "on fg-", "becomes 203.0.113.11")
	s.await("203.0.113.11", "healthy", "on fpr-")
	s.await("10.0.0.11", "incomplete", "is taken to be this one", "becomes 203.0.113.101")
	s.fault(external, "iptables -A FORWARD -j DROP", "iptables -D FORWARD -j DROP", "203.0.113.11", "foreign-rule", string(external))
	s.fault(central, "iptables -A FORWARD -j DROP", "iptables -D FORWARD -j DROP", "10.0.0.11", "foreign-rule", string(central))
	s.fault(s.gateway, "ip address add 203.0.113.11/32 dev eth0", "ip address delete 203.0.113.11/32 dev eth0", "203.0.113.11", "duplicate-address")

	s.with(func(r *neutron.Router) {
		r.GatewayPortHost = "central"
		r.FloatingIPs = []neutron.FloatingIP{r.FloatingIPs[0]}
		r.FloatingIPs[0].Host = "compute"
	})
	s.await("10.0.0.11", "incomplete central")
	s.await("10.0.0.10", "incomplete compute")
	s.await("203.0.113.11", "incomplete compute")
}

func TestExplainKeepsAStandbySilent(t *testing.T) {
	router := haPeer(1)
	router.HAInterface.Status = "DOWN"
	router.GatewayPort.BindingHost = "peer"
	s := newScene(t, router, haOptions)
	const sent = "cat /sys/class/net/q[rg]-*/statistics/tx_packets"
	before := peerPlace(1).Sh(t, sent)
	for _, subject := range []string{"10.0.0.11", "203.0.113.11", string(id(1))} {
		s.await(subject, "incomplete peer", "this host is standby")
	}
	if after := peerPlace(1).Sh(t, sent); after != before {
		t.Errorf("the standby had sent %q, and now %q", before, after)
	}

	s.with(func(r *neutron.Router) { r.HAInterface = haPeer(1).HAInterface })
	s.await("10.0.0.11", "healthy", "this host is active")
	twin := fmt.Sprintf("ip link set eth0 address %s; ip address add 10.0.0.1/32 dev eth0", router.Interfaces[0].MAC)
	s.fault(s.web, twin, "ip link set eth0 down", "10.0.0.11", "split-brain", "another host is active too")
}

// guardedCloud has a firewall group that lets only HTTPS out.
type guardedCloud struct{ *cloud }

func (guardedCloud) FirewallGroups(context.Context) ([]*neutron.FirewallGroup, error) {
	rule := func(n int, action neutron.FirewallAction, port uint16) neutron.FirewallRule {
		return neutron.FirewallRule{ID: id(n), Action: action, Protocol: 6, DestinationPorts: neutron.PortRange{First: port, Last: port}}
	}
	return []*neutron.FirewallGroup{{
		ID: id(700), Name: "web only", AdminStateUp: true, Status: neutron.FirewallActive, Ports: []neutron.ID{id(201)},
		Egress: []neutron.FirewallRule{rule(701, neutron.FirewallAllow, 443), rule(702, neutron.FirewallReject, 25)},
	}}, nil
}

func (guardedCloud) SetFirewallGroupStatus(context.Context, neutron.ID, neutron.FirewallStatus) error {
	return nil
}

// toyTunnels has one that is up and one that is down, and adds nothing to a plan.
type toyTunnels struct{}

func (toyTunnels) Fetch(context.Context, []*neutron.Router, map[neutron.ID]ext.Objects) error {
	return nil
}

func (toyTunnels) AddTo(*plan.Router, *neutron.Router, ext.Objects) {}

func (toyTunnels) Tunnels(ext.Router) []ext.Tunnel {
	tunnel := func(name, status, peer string) ext.Tunnel {
		service := inspect.Service{Kind: "ipsec_site_connection", Name: name, Status: status}
		return ext.Tunnel{Service: service, Local: []netip.Prefix{prefix("10.0.0.0/24")}, Peer: []netip.Prefix{prefix(peer)}}
	}
	return []ext.Tunnel{tunnel("office", "ACTIVE", "172.16.1.0/24"), tunnel("branch", "DOWN", "172.16.2.0/24")}
}

func TestExplainNamesTheFirewallRuleAndTheTunnel(t *testing.T) {
	s := newScene(t, plainRouter(1), func(t *testing.T, server *cloud) hostOptions {
		options := newOptions(t, server)
		list := ext.List{ext.Named("fwaas_v2", fwaas.Settings{Enabled: true}.New), ext.Named("tunnels", func(any) ext.Extension { return toyTunnels{} })}
		options.Extensions = enable(t, list, list.Names(), guardedCloud{server})
		return options
	})
	s.await("10.0.0.11 198.51.100.7:443", "healthy", `allowed by firewall group "web only"`, "egress: rule "+string(id(701)))
	s.await("10.0.0.11 198.51.100.7:25", "firewall", `rejected by firewall group "web only"`, "egress: rule "+string(id(702)))
	s.await("10.0.0.11", "firewall", "dropped by", "egress: no rule matches")
	s.await("203.0.113.11:22", "firewall", "ingress: no rule matches")
	s.await("10.0.0.11 172.16.1.5:443", "healthy", `goes through ipsec site connection "office"`)
	s.await("10.0.0.11 172.16.2.5:443", "vpn-down", `"branch", which is DOWN`)
	if pings(s.plain, "198.51.100.7")() {
		t.Error("a ping gets through")
	}
}

func TestExplainCallsNothingHealthyThatItDidNotFollow(t *testing.T) {
	s := newScene(t, plainRouter(1), newOptions)
	other := plainRouter(2)
	other.Interfaces = []neutron.RouterPort{port(202, innerNetwork+1, "10.0.2.1/24")}
	other.FloatingIPs = []neutron.FloatingIP{floating(12, "10.0.2.10")}
	s.server.put(s.agent, other)
	s.await("10.0.0.11 203.0.113.12:22", "incomplete", "run `netagent explain 203.0.113.12:22`")
	s.await("10.0.0.11 203.0.113.7", "healthy", "gets as far as 203.0.113.7", "all beyond 203.0.113.7")

	s.fault(peerPlace(1), "iptables -P FORWARD DROP", "iptables -P FORWARD ACCEPT", string(id(1)), "foreign-rule", "-P FORWARD DROP")
	s.await(string(id(1)), "healthy")
	s.with(func(r *neutron.Router) {
		r.GatewayPort = plainRouter(1).GatewayPort
		r.GatewayPort.Subnets[0].GatewayIP = netip.Addr{}
	})
	s.await(string(id(1)), "no-route", "has no default route")
}
