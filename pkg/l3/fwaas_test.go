package l3

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/l3/ext/fwaas"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// firewallCloud is a server with the FWaaS plugin.
type firewallCloud struct {
	*cloud
	groups map[neutron.ID]neutron.FirewallGroup
	// away fails the listings, and counts them.
	away    atomic.Bool
	refused atomic.Int64
}

func (c *firewallCloud) FirewallGroups(context.Context) (groups []*neutron.FirewallGroup, err error) {
	if c.away.Load() {
		c.refused.Add(1)
		return nil, neutron.ErrTimeout
	}
	c.change(func() {
		for _, group := range c.groups {
			groups = append(groups, &group)
		}
	})
	return groups, nil
}

func (c *firewallCloud) SetFirewallGroupStatus(_ context.Context, id neutron.ID, status neutron.FirewallStatus) error {
	c.change(func() {
		group := c.groups[id]
		group.Status = status
		c.groups[id] = group
	})
	return nil
}

func (*firewallCloud) FirewallGroupDeleted(context.Context, neutron.ID) error { return nil }

// set returns when the group has the status.
func (c *firewallCloud) set(t *testing.T, agent *Agent, group neutron.FirewallGroup, want neutron.FirewallStatus) {
	t.Helper()
	c.change(func() { c.groups[group.ID] = group })
	agent.Notify(neutron.FirewallGroupChanged{Group: &group})
	c.await(t, group.ID, want)
}

func (c *firewallCloud) await(t *testing.T, group neutron.ID, want neutron.FirewallStatus) {
	t.Helper()
	nettest.Eventually(t, "the group is "+string(want), func() bool { return locked(c.cloud, func() bool { return c.groups[group].Status == want }) })
}

func withFirewall(t *testing.T, server *cloud) (*firewallCloud, hostOptions) {
	c := &firewallCloud{cloud: server, groups: map[neutron.ID]neutron.FirewallGroup{}}
	return c, c.afresh(t, newOptions(t, server))
}

// afresh gives an extension that remembers nothing, as a new process has.
func (c *firewallCloud) afresh(t *testing.T, options hostOptions) hostOptions {
	options.Extensions = enable(t, all.Extensions(all.Settings{FWaaS: fwaas.Settings{Enabled: true}}), []string{"port_forwarding", "fwaas_v2"}, c)
	return options
}

// groupOn does the same with every flow of a direction. With no action, it has no rule there.
func groupOn(port int, ingress, egress neutron.FirewallAction) neutron.FirewallGroup {
	rules := func(action neutron.FirewallAction) []neutron.FirewallRule {
		if action == "" {
			return nil
		}
		return []neutron.FirewallRule{{Action: action}, {Action: action, IPv6: true}}
	}
	return neutron.FirewallGroup{
		ID: id(port + 600), AdminStateUp: true, Status: "PENDING_UPDATE", Ports: []neutron.ID{id(port)}, Ingress: rules(ingress), Egress: rules(egress),
	}
}

// cut reports whether neither end hears the other.
func (c *connection) cut() bool {
	_, _ = c.client.Write([]byte{1})
	_, _ = c.server.Write([]byte{1})
	deadline := time.Now().Add(100 * time.Millisecond)
	return !slices.ContainsFunc([]net.Conn{c.client, c.server}, func(end net.Conn) bool {
		_ = end.SetReadDeadline(deadline)
		deadline = deadline.Add(10 * time.Millisecond)
		n, _ := end.Read([]byte{0})
		return n > 0
	})
}

type passage struct {
	from    nettest.Place
	address string
	to      nettest.Place
}

func (r passage) open(t *testing.T) (made *connection) {
	t.Helper()
	nettest.Eventually(t, r.address+" is reached", func() bool {
		made = tryConnection(t, r.from, r.address, r.to)
		return made != nil
	})
	return made
}

func (r passage) wantClosed(t *testing.T) {
	t.Helper()
	if tryConnection(t, r.from, r.address, r.to) != nil {
		t.Errorf("%s is reached", r.address)
	}
}

// twoSubnets has on each a machine 10 with a floating IP and a machine 11 with a port forwarding.
func twoSubnets(distributed bool) *cloud {
	server := scopedRouter(distributed, true)
	router := server.routers[id(1)]
	for _, port := range plan.ScopedPorts(&router) {
		port.AddressScopes = neutron.AddressScopes{}
	}
	router.FloatingIPs[0].FixedScope = ""
	return server
}

func TestEveryWayThroughAFirewall(t *testing.T) {
	for name, distributed := range map[string]bool{"legacy": false, "distributed": true} {
		t.Run(name, func(t *testing.T) {
			server, options := withFirewall(t, twoSubnets(distributed))
			agent, _ := start(t, options)
			outside := alsoIPv6(t, newGuest(t, outerNetwork, "203.0.113.7/24"), "2001:db8:ffff::7/64")
			outside.Sh(t, "ip address add 203.0.113.1/32 dev eth0; ip route add 2001:db8::/40 via 2001:db8:ffff::101")
			floating, free := newGuest(t, innerNetwork, "10.0.0.10/24"), newGuest(t, innerNetwork+1, "10.0.1.10/24")
			plain := alsoIPv6(t, newGuest(t, innerNetwork, "10.0.0.11/24"), "2001:db8:0::11/64")
			inbound := []passage{{outside, "203.0.113.20", floating}, {outside, "203.0.113.30", plain}, {outside, "2001:db8::11", plain}}
			outbound := []passage{{floating, "203.0.113.7", outside}, {plain, "203.0.113.7", outside}, {plain, "2001:db8:ffff::7", outside}}
			bystander := passage{outside, "203.0.113.21", free}.open(t)

			// Each direction's connections are cut while the other direction allows all.
			for _, step := range []struct {
				ingress, egress neutron.FirewallAction
				closed, opened  []passage
			}{{"", "allow", inbound, outbound}, {"allow", "deny", outbound, inbound}} {
				server.set(t, agent, groupOn(201, "allow", "allow"), neutron.FirewallActive)
				var cut, kept []*connection
				for i := range step.closed {
					cut, kept = append(cut, step.closed[i].open(t)), append(kept, step.opened[i].open(t))
				}
				server.set(t, agent, groupOn(201, step.ingress, step.egress), neutron.FirewallActive)
				for i, closed := range step.closed {
					closed.wantClosed(t)
					if !cut[i].cut() || !kept[i].alive() {
						t.Errorf("the connection to %s goes on, or that to %s does not", closed.address, step.opened[i].address)
					}
				}
			}

			server.set(t, agent, groupOn(201, "reject", "reject"), neutron.FirewallActive)
			for _, r := range []passage{inbound[0], inbound[1], outbound[0], outbound[1]} {
				nettest.Eventually(t, r.address+" rejects", func() bool { return isRejected(t, r) })
			}
			if differences := agent.Diff(t.Context()); !bystander.alive() || len(differences) > 0 {
				t.Errorf("the other subnet's connection is cut, or the host differs: %v", differences)
			}
		})
	}
}

func isRejected(t *testing.T, r passage) bool {
	listener := listenIn(t, r.to)
	defer listener.Close()
	err := namespace.Do(spec.Namespace(r.from), func() error {
		_, err := net.DialTimeout("tcp", netip.AddrPortFrom(ip(r.address), servedPort).String(), 200*time.Millisecond)
		return err
	})
	return err != nil && strings.Contains(err.Error(), unix.ECONNREFUSED.Error())
}

func listenIn(t *testing.T, place nettest.Place) (listener net.Listener) {
	err := namespace.Do(spec.Namespace(place), func() (err error) {
		listener, err = net.Listen("tcp4", fmt.Sprint(":", servedPort))
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return listener
}

// floatingPassages lead from the outside to each subnet's floating IP.
func floatingPassages(t *testing.T) (first, second passage) {
	outside := newGuest(t, outerNetwork, "203.0.113.7/24")
	return passage{outside, "203.0.113.20", newGuest(t, innerNetwork, "10.0.0.10/24")}, passage{outside, "203.0.113.21", newGuest(t, innerNetwork+1, "10.0.1.10/24")}
}

func wantService(t *testing.T, agent *Agent, group neutron.ID, status, fault string) {
	t.Helper()
	detail, _ := agent.Show(t.Context(), id(1))
	if !slices.ContainsFunc(detail.Services, func(s inspect.Service) bool {
		return s.ID == group && s.Status == status && strings.Contains(s.Fault, fault) && (fault != "") == (s.Fault != "")
	}) {
		t.Errorf("want %s with the fault %q in %+v", status, fault, detail.Services)
	}
}

func TestAGroupThatCannotBeReadClosesOnlyItsOwnPorts(t *testing.T) {
	server, options := withFirewall(t, twoSubnets(false))
	agent, _ := start(t, options)
	first, second := floatingPassages(t)
	bad, good := groupOn(201, "", ""), groupOn(202, "allow", "")
	bad.Fault = "unknown action"
	cut, kept := first.open(t), second.open(t)
	server.set(t, agent, good, neutron.FirewallActive)
	server.set(t, agent, bad, neutron.FirewallError)
	first.wantClosed(t)
	if !cut.cut() || !kept.alive() {
		t.Error("the wrong connection was cut")
	}
	wantService(t, agent, bad.ID, "ERROR", bad.Fault)
	wantService(t, agent, good.ID, "ACTIVE", "")
}

// breakable makes a program fail while the file exists that it names.
func breakable(t *testing.T, program string) (broken string) {
	dir := t.TempDir()
	broken = filepath.Join(dir, "broken")
	script := fmt.Sprintf("#!/bin/sh\n[ ! -e %s ] && exec %s \"$@\"\n", broken, box.Sh(t, "which %s", program))
	if err := os.WriteFile(filepath.Join(dir, program), []byte(script), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	return broken
}

func TestAPortThatJoinsAGroupIsClosedWhileItsRouterCannotBePlanned(t *testing.T) {
	server, options := withFirewall(t, twoSubnets(false))
	broken := breakable(t, "iptables-save")
	agent, _ := start(t, options)
	guarded, free := floatingPassages(t)
	cut, kept := guarded.open(t), free.open(t)

	// A first address scope has the marks in use read from the kernel.
	box.Sh(t, "touch %s; rm /run/netagent-firewall/%s.rules", broken, plan.RouterNamespace(id(1)))
	scoped := server.routers[id(1)]
	scoped.GatewayPort = new(*scoped.GatewayPort)
	scoped.GatewayPort.AddressScopes.IPv6 = id(700)
	server.put(agent, scoped)
	nettest.Eventually(t, "the router fails", func() bool {
		detail, _ := agent.Show(t.Context(), id(1))
		return strings.Contains(detail.LastError, "read the scope marks")
	})
	group := groupOn(201, "", "allow")
	server.set(t, agent, group, neutron.FirewallError)
	guarded.wantClosed(t)
	if !cut.cut() || !kept.alive() {
		t.Error("the wrong connection was cut")
	}
	wantService(t, agent, group.ID, "ERROR", "read the scope marks")

	box.Sh(t, "rm %s", broken)
	server.await(t, group.ID, neutron.FirewallActive)
	passage{guarded.to, "203.0.113.7", guarded.from}.open(t)
	guarded.wantClosed(t)
	if !cut.cut() {
		t.Error("the connection is back")
	}
}

func TestAFlushIsUndoneAfterARestartWithoutTheServer(t *testing.T) {
	for _, flushed := range []string{"before the start", "after the start"} {
		t.Run(flushed, func(t *testing.T) {
			server, options := withFirewall(t, twoSubnets(false))
			agent, stop := start(t, options)
			guarded, free := floatingPassages(t)
			server.set(t, agent, groupOn(201, "", "allow"), neutron.FirewallActive)
			allowed, bystander := passage{guarded.to, "203.0.113.7", guarded.from}.open(t), free.open(t)
			inside := nettest.Place(plan.RouterNamespace(id(1)))
			const rules = "iptables -S | sort; ip6tables -S | sort"
			written := inside.Sh(t, rules)
			restart := func() {
				server.away.Store(true)
				refused := server.refused.Load()
				agent, _ = startAlone(t, server.afresh(t, options))
				agent.Notify(neutron.ResyncNeeded{})
				nettest.Eventually(t, "the agent asks in vain", func() bool { return server.refused.Load() > refused })
			}

			stop()
			var intruder *connection
			if flushed == "before the start" {
				inside.Sh(t, "iptables -F; iptables -X; ip6tables -F")
				intruder = guarded.open(t)
				restart()
			} else {
				restart()
				if !allowed.alive() {
					t.Error("the restart alone has closed the port")
				}
				inside.Sh(t, "iptables -F")
			}
			nettest.Eventually(t, "the rules are back", func() bool { return inside.Sh(t, rules) == written })
			nettest.Eventually(t, "the port is closed", succeeds(inside, "ip rule | grep 'to 10.0.0.0/24.*blackhole'"))
			guarded.wantClosed(t)
			if intruder != nil && !intruder.cut() || !bystander.alive() {
				t.Error("the wrong connection was cut")
			}

			server.away.Store(false)
			nettest.Eventually(t, "the allowed connection goes on", allowed.alive)
			guarded.wantClosed(t)
		})
	}
}

func TestAGuardedPortIsClosedWhileItsRulesCannotBeWritten(t *testing.T) {
	server, options := withFirewall(t, twoSubnets(false))
	broken := breakable(t, "iptables-restore")
	agent, _ := start(t, options)
	guarded, free := floatingPassages(t)
	cut, kept := guarded.open(t), free.open(t)

	box.Sh(t, "touch %s", broken)
	group := groupOn(201, "", "allow")
	server.set(t, agent, group, neutron.FirewallError)
	guarded.wantClosed(t)
	if !cut.cut() || !kept.alive() {
		t.Error("the wrong connection was cut")
	}
	wantService(t, agent, group.ID, "ERROR", "iptables-restore")
	// The connection is marked as ended already, so that it cannot slip through as the port reopens.
	nettest.Place(plan.RouterNamespace(id(1))).Sh(t, "conntrack -L --mark 0x8000/0x8000 | grep 203.0.113.20")

	box.Sh(t, "rm %s", broken)
	server.await(t, group.ID, neutron.FirewallActive)
	passage{guarded.to, "203.0.113.7", guarded.from}.open(t)
	guarded.wantClosed(t)
	if differences := agent.Diff(t.Context()); !cut.cut() || len(differences) > 0 {
		t.Errorf("the connection is back, or the host differs: %v", differences)
	}
}

func TestNoPortComesBeforeItsGroupAndNoRestartOpensIt(t *testing.T) {
	server, options := withFirewall(t, twoSubnets(false))
	whole := server.routers[id(1)]
	half := whole
	half.Interfaces = whole.Interfaces[:1]
	server.routers[id(1)] = half
	first, second := floatingPassages(t)
	inside := nettest.Place(plan.RouterNamespace(id(1)))
	// No cast tells of the group, as when the router comes from another host.
	arrive := func(port int, notify func()) {
		t.Helper()
		group, refused := groupOn(port, "", "allow"), server.refused.Load()
		server.change(func() { server.groups[group.ID] = group })
		server.away.Store(true)
		notify()
		nettest.Eventually(t, "the fetch is tried again", func() bool { return server.refused.Load() >= refused+3 })
		if succeeds(inside, "ip link show %s", id(port).Device("qr-"))() {
			t.Fatal("the port was plugged before its group was known")
		}
		server.away.Store(false)
		server.await(t, group.ID, neutron.FirewallActive)
	}
	agent, stop := startAlone(t, options)
	arrive(201, func() { agent.Notify(neutron.ResyncNeeded{}) })
	arrive(202, func() { server.put(agent, whole) })
	kept := passage{second.to, "203.0.113.7", second.from}.open(t)
	first.wantClosed(t)
	second.wantClosed(t)

	stop()
	server.away.Store(true)
	refused := server.refused.Load()
	agent, stop = startAlone(t, server.afresh(t, options))
	agent.Notify(neutron.ResyncNeeded{})
	nettest.Eventually(t, "the restarted agent asks in vain", func() bool { return server.refused.Load() >= refused+3 })
	first.wantClosed(t)

	// What got through while someone had flushed the rules ends with their repair.
	stop()
	server.away.Store(false)
	inside.Sh(t, "iptables -F")
	intruder := first.open(t)
	agent, _ = start(t, server.afresh(t, options))
	first.wantClosed(t)
	if !intruder.cut() || !kept.alive() {
		t.Error("the wrong connection was cut")
	}
	inside.Sh(t, "conntrack -I -p udp -t 600 -s 203.0.113.7 -d 10.0.0.10 --sport 1 --dport 7; iptables -F")
	nettest.Eventually(t, "a live repair ends the flow", not(succeeds(inside, "conntrack -L -p udp | grep dport=7")))
	if differences := agent.Diff(t.Context()); len(differences) > 0 {
		t.Errorf("the host differs: %v", differences)
	}
}
