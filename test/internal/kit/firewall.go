package kit

import (
	"context"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/fwaas_v2/groups"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/fwaas_v2/policies"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/fwaas_v2/rules"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
)

// FirewallRule is a rule as the API takes it.
type FirewallRule = rules.CreateOpts

// Rule allows, denies or rejects IPv4 of a protocol, or of "any". With port 0 it is for every port.
func Rule(action rules.Action, protocol rules.Protocol, port uint16) FirewallRule {
	rule := FirewallRule{Action: action, Protocol: protocol}
	if port != 0 {
		rule.DestinationPort = strconv.Itoa(int(port))
	}
	return rule
}

// FirewallOptions ask for a group on the router's ports on some networks.
type FirewallOptions struct {
	Networks        []*Network
	Ingress, Egress []FirewallRule
}

// Firewall is a firewall group with its two policies.
type Firewall struct {
	ID string
	// Ports are in the order of their networks.
	Ports           []string
	ingress, egress string
}

// NewFirewall returns when the group is ACTIVE.
func NewFirewall(t testing.TB, options FirewallOptions) *Firewall {
	t.Helper()
	f := &Firewall{ingress: newPolicy(t, options.Ingress), egress: newPolicy(t, options.Egress)}
	for _, network := range options.Networks {
		for _, port := range All(t, ports.List(API, ports.ListOpts{NetworkID: network.ID}), ports.ExtractPorts) {
			if isRouterInterface(port) {
				f.Ports = append(f.Ports, port.ID)
			}
		}
	}
	made, err := groups.Create(t.Context(), API, groups.CreateOpts{
		ProjectID: Project, Ports: f.Ports, IngressFirewallPolicyID: f.ingress, EgressFirewallPolicyID: f.egress,
	}).Extract()
	Check(t, err)
	f.ID = made.ID
	undo(t, func(ctx context.Context) error {
		if err := groups.Update(ctx, API, f.ID, groups.UpdateOpts{Ports: &[]string{}}).Err; err != nil {
			return err
		}
		f.AwaitStatus(t, "INACTIVE")
		return groups.Delete(ctx, API, f.ID).Err
	})
	f.AwaitStatus(t, "ACTIVE")
	return f
}

func newPolicy(t testing.TB, wanted []FirewallRule) string {
	t.Helper()
	made, err := policies.Create(t.Context(), API, policies.CreateOpts{ProjectID: Project, FirewallRules: newRules(t, wanted)}).Extract()
	Check(t, err)
	return made.ID
}

// newRules leaves them when the test ends, as newPolicy does. No agent sees those that are in no group.
func newRules(t testing.TB, wanted []FirewallRule) []string {
	t.Helper()
	ids := []string{}
	for _, rule := range wanted {
		rule.ProjectID = Project
		made, err := rules.Create(t.Context(), API, rule).Extract()
		Check(t, err)
		ids = append(ids, made.ID)
	}
	return ids
}

// SetIngress replaces the rules for what goes to the networks, and returns when the group is ACTIVE again.
func (f *Firewall) SetIngress(t testing.TB, wanted ...FirewallRule) {
	t.Helper()
	Check(t, policies.Update(t.Context(), API, f.ingress, policies.UpdateOpts{FirewallRules: new(newRules(t, wanted))}).Err)
	f.AwaitStatus(t, "ACTIVE")
}

// AwaitStatus waits for a status in the API.
func (f *Firewall) AwaitStatus(t testing.TB, status string) {
	t.Helper()
	Await(t, "the status of firewall group "+f.ID, func() error {
		shown, err := groups.Get(context.Background(), API, f.ID).Extract()
		Check(t, err)
		return Expect(shown.Status, status)
	})
}

// Datagrams counts a steady stream of UDP that nobody answers, so that each datagram meets a firewall's rules.
type Datagrams struct{ Sent, Arrived atomic.Int64 }

// SendDatagrams sends 200 a second until the test ends, to an address that leads to the same port of the receiver.
func (p Place) SendDatagrams(t testing.TB, to netip.AddrPort, receiver Place) *Datagrams {
	t.Helper()
	listen := func(place Place, port uint16) *net.UDPConn {
		conn, err := Open(place, func() (*net.UDPConn, error) { return net.ListenUDP("udp", &net.UDPAddr{Port: int(port)}) })
		Check(t, err)
		return conn
	}
	near, far := listen(p, 0), listen(receiver, to.Port())
	counts := &Datagrams{}
	var running sync.WaitGroup
	running.Go(func() {
		for t.Context().Err() == nil {
			if _, err := near.WriteToUDPAddrPort([]byte("."), to); err == nil {
				counts.Sent.Add(1)
			}
			time.Sleep(5 * time.Millisecond)
		}
	})
	running.Go(func() {
		for _, err := far.Read([]byte{0}); err == nil; _, err = far.Read([]byte{0}) {
			counts.Arrived.Add(1)
		}
	})
	t.Cleanup(func() {
		near.Close()
		far.Close()
		running.Wait()
	})
	return counts
}
