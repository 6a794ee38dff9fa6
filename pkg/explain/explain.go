// Package explain follows a guest's packet through this host, hop by hop, and names the first thing that stops it.
//
// Package trace says what the plans would do with the packet. Each hop is then held against the kernel, against the
// rules of others, and against the wire. Nothing is changed, and nothing is sent but questions to direct neighbours.
package explain

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"netagent/pkg/directory"
	"netagent/pkg/guest"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
)

// timeout bounds the wait for a check that hangs, such as a comparison behind a slow apply.
const timeout = 10 * time.Second

// Routers is the router role.
type Routers interface {
	inspect.Role
	Routers() []ext.Router
	Tunnels(ext.Router) []ext.Tunnel
}

// Leaser is a role that answers DHCP.
type Leaser interface {
	// Explain returns nothing if the role has never heard of the subject.
	Explain(context.Context, inspect.Subject) []inspect.Finding
}

// Networks is the DHCP role.
type Networks interface {
	inspect.Role
	// InterfaceFor reports false unless the role serves the network.
	InterfaceFor(network, subnet neutron.ID) (inspect.DHCPInterface, bool)
}

// Upstream is the last that was learned of a server beyond the next hop.
type Upstream struct {
	OK   bool
	Text string
	At   time.Time
}

// Explainer may be used from any goroutine, and holds nothing between calls.
type Explainer struct {
	Directory directory.Directory
	HostName  string
	// Host plugs the routers' ports or, without that role, the networks'.
	Host *netutil.Host
	// Routers and Networks are nil where the role does not run.
	Routers  Routers
	Networks Networks
	Leasers  []Leaser
	// Serves reports whether the guest-services process has an endpoint's sockets.
	Serves func(guest.Key) bool
	// Upstreams, if set, returns what is known of the servers behind HopDNS or HopMetadata, and asks none of them.
	Upstreams func(hop inspect.Hop, project string) []Upstream
	// AgentFaults are what keeps news from reaching this host.
	AgentFaults func() []inspect.Finding
}

// Explain answers a question. The error may match inspect.ErrAmbiguous or inspect.ErrBadQuestion, or
// inspect.ErrNotFound for the destination.
func (e Explainer) Explain(ctx context.Context, question inspect.Question) (inspect.Explanation, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	r := &report{run: &run{Explainer: e, ctx: ctx, known: e.Directory.Snapshot()}}

	query := question.Query
	text, port, err := inspect.CutPort(query.Text, false)
	if err != nil {
		return inspect.Explanation{}, badQuestion("%v", err)
	}
	query.Text = text
	target, err := r.known.Resolve(ctx, query)
	if errors.Is(err, inspect.ErrNotFound) {
		return r.explainUnknown(query, err), nil
	} else if err != nil {
		return inspect.Explanation{}, err
	}
	asking, stopAsking := context.WithTimeout(ctx, directory.ServerTimeout)
	defer stopAsking()
	r.asking = asking
	if err := r.explain(target, port, question); err != nil {
		return inspect.Explanation{}, err
	}
	return r.conclude(target.String()), nil
}

func badQuestion(format string, values ...any) error {
	return fmt.Errorf("%s; %w", fmt.Sprintf(format, values...), inspect.ErrBadQuestion)
}

func (r *report) explain(target inspect.Target, port uint16, question inspect.Question) error {
	if target.Floating.IsValid() && question.Destination == "" {
		return r.explainWayIn(target, port, question)
	}
	if port != 0 || question.From.IsValid() {
		return badQuestion("--from, and a port after the first name, are for the way in to a floating IP")
	}
	if target.Kind == inspect.KindPort && !isClouds(target.Owner) {
		return r.explainWayOut(target, question)
	}
	if question.Destination != "" || question.Protocol != "" {
		return badQuestion("%s is no guest, so no packet of its can be followed", target)
	}
	switch {
	case target.Kind == inspect.KindRouter:
		r.explainRouter(target.ID)
	case target.Kind == inspect.KindNetwork:
		r.explainNetwork(target.ID)
	case target.Owner == neutron.OwnerDHCP || !strings.Contains(target.Owner, "router"):
		r.about(inspect.KindNetwork, target.NetworkID, inspect.HopPort).ok("port %s is the cloud's own, of %s", target.ID, target.Owner)
		r.explainNetwork(target.NetworkID)
	default:
		r.explainRouterPort(target)
	}
	return nil
}

// isClouds reports whether a port's owner is a router or an agent.
func isClouds(owner string) bool { return strings.HasPrefix(owner, "network:") }

// explainUnknown still tells of a MAC that has asked for a lease, and of a free address.
func (r *report) explainUnknown(query inspect.Query, cause error) inspect.Explanation {
	subject, _ := inspect.ParseSubject(query.Text)
	subject.Port = ""
	if subject != (inspect.Subject{}) && query.Project+query.Network == "" {
		for _, leaser := range r.Leasers {
			for _, finding := range leaser.Explain(r.ctx, subject) {
				finding.Hop = inspect.HopLease
				finding.Cause = "unknown-guest"
				finding.Advice = "compare it with `openstack port list`"
				r.add(finding)
			}
		}
	}
	if len(r.slots) > 0 {
		return r.conclude(query.Text)
	}
	text := inspect.Text(query.Text) + " is unknown here: no port of this host's networks and no floating IP of its routers has it, " +
		"so it gets no answer from this host"
	if query.Project+query.Network != "" || subject == (inspect.Subject{}) {
		text = cause.Error()
	}
	advice := "run this on the host of its router or DHCP agent, which `openstack network agent list --router` or `--network` shows"
	for _, resource := range r.known.Resources {
		if resource.Kind == inspect.KindRouter && resource.State == inspect.Saved && subject.Address.IsValid() {
			text = fmt.Sprint(subject.Address, " is unknown here so far: saved state has no floating IPs, and only the guests of networks with DHCP here")
			advice = "name its router, or for a floating IP its guest"
		}
	}
	r.about(inspect.KindPort, "", inspect.HopPort).problem("unknown-guest", advice, "%s", text)
	explanation := r.conclude(query.Text)
	explanation.Known, explanation.Verdict = false, inspect.UnknownGuest
	return explanation
}

// protocolOf returns the IP protocol number.
func protocolOf(name string, port uint16, ipv6 bool) (uint8, error) {
	withPorts := map[string]uint8{"": unix.IPPROTO_TCP, "tcp": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP, "sctp": unix.IPPROTO_SCTP}
	switch name = strings.ToLower(name); {
	case withPorts[name] == 0 && name != "icmp":
		return 0, badQuestion("the protocol %.16q is none of tcp, udp, sctp and icmp", name)
	case port != 0 && name == "icmp":
		return 0, badQuestion("icmp has no ports")
	case port != 0:
		return withPorts[name], nil
	case name != "" && name != "icmp":
		return 0, badQuestion("%s needs a port, as in ADDRESS:PORT", name)
	case ipv6:
		return unix.IPPROTO_ICMPV6, nil
	}
	return unix.IPPROTO_ICMP, nil
}

// standIns are for documentation (RFC 5737, RFC 3849). One stands for somewhere outside, and nothing is sent to it.
var standIns = []netip.Addr{
	netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("203.0.113.1"),
	netip.MustParseAddr("2001:db8:fffe:fffe::1"), netip.MustParseAddr("3fff::1"),
}

// outsideOf returns an address of a family that is in none of the prefixes, but for default routes.
func outsideOf(ipv6 bool, prefixes []netip.Prefix) (outside netip.Addr) {
candidates:
	for _, address := range standIns {
		if address.Is6() != ipv6 {
			continue
		}
		outside = address
		for _, prefix := range prefixes {
			if prefix.Bits() > 1 && prefix.Contains(address) {
				continue candidates
			}
		}
		break
	}
	return outside
}
