package health

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/miekg/dns"

	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/nud"
	"netagent/pkg/netutil/spec"
)

const (
	// maxProjects is how many projects' networks ask.
	maxProjects = 8
	// The place from which a server last answered has quickTimeout. Then all have queryTimeout.
	quickTimeout, queryTimeout = 200 * time.Millisecond, 800 * time.Millisecond
	resendInterval             = 300 * time.Millisecond
)

// DNS says where guests' queries are forwarded.
type DNS struct {
	// Servers is nil where nothing is forwarded.
	Servers func() []netip.AddrPort
	// HostHasAsked is set if the servers are asked from the host, and reports whether a guest has had that done.
	HostHasAsked func() bool
}

// place is where a query is sent from. The zero value is the host.
type place struct {
	namespace spec.Namespace
	// project is the owner of a network, and decides whether its queries get anywhere.
	project string
	// router marks a router that sends straight to its external network.
	router bool
}

// upstream is what is remembered of a server.
type upstream struct {
	server netip.AddrPort
	needed bool
	// answeredAt is where it last answered, if it ever has.
	answeredAt *place
}

type upstreams struct {
	DNS
	known []*upstream
}

func (u *upstreams) check(ctx context.Context, layouts []inspect.Layout) []inspect.Check {
	if u.Servers == nil {
		return nil
	}
	var current []*upstream
	for _, server := range u.Servers() {
		isServer := func(known *upstream) bool { return known.server == server }
		if slices.ContainsFunc(current, isServer) {
			continue
		}
		if at := slices.IndexFunc(u.known, isServer); at >= 0 {
			current = append(current, u.known[at])
		} else {
			current = append(current, &upstream{server: server})
		}
	}
	u.known = current
	return slices.Concat(inParallel(current, func(one *upstream) []inspect.Check { return u.checkOne(ctx, one, layouts) })...)
}

func (u *upstreams) checkOne(ctx context.Context, one *upstream, layouts []inspect.Layout) []inspect.Check {
	answers := []inspect.Check{{Kind: inspect.CheckDNS, Subject: one.server.String(), OK: true, Text: fmt.Sprintf("the DNS upstream %s answers", one.server)}}
	// The host stands in only while no router can ask, so its answer is no shortcut.
	if last := one.answeredAt; last != nil && *last != (place{}) {
		if at, _ := askFrom(ctx, []place{*last}, one.server, quickTimeout); at != nil {
			return answers
		}
	}
	places := u.placesFor(one, layouts)
	if !one.needed {
		return nil
	}
	at, faults := askFrom(ctx, places, one.server, queryTimeout)
	if at != nil {
		one.answeredAt = at
		return answers
	}
	projects := map[string]bool{}
	for _, from := range places {
		fault := faults[from]
		isHost := from == place{}
		switch {
		case isHost && u.HostHasAsked != nil:
		case !errors.Is(fault, errSilent) && !errors.Is(fault, syscall.ECONNREFUSED):
			continue // the query may never have left
		case isHost && (one.answeredAt == nil || *one.answeredAt != from):
			continue // the host may have no way there
		case !isHost && !from.router:
			projects[from.project] = true
			if len(projects) == 1 {
				continue
			}
		}
		text := fmt.Sprintf("the DNS upstream %s does not answer", one.server)
		if errno, named := errors.AsType[syscall.Errno](fault); named {
			text += ": " + errno.Error()
		}
		return []inspect.Check{{Kind: inspect.CheckDNS, Subject: one.server.String(), Text: text}}
	}
	return nil
}

// placesFor also finds out whether the server is needed: a network's namespace has no other use for its next hop.
func (u *upstreams) placesFor(one *upstream, layouts []inspect.Layout) []place {
	if u.HostHasAsked != nil {
		one.needed = u.HostHasAsked()
		return []place{{}}
	}
	address := one.server.Addr()
	var networks, routers []place
	deadline := time.Now().Add(searchTimeout)
	for _, layout := range layouts {
		if len(networks) == maxProjects || time.Now().After(deadline) {
			break
		}
		if layout.Kind != inspect.KindNetwork || len(layout.Devices) == 0 || slices.ContainsFunc(networks, func(p place) bool { return p.project == layout.ProjectID }) {
			continue
		}
		device := layout.Devices[0]
		if hop, needed, _ := nud.NextHop(spec.Namespace(device.Namespace), address); needed && hop.Device != "lo" {
			networks = append(networks, place{namespace: hop.Namespace, project: layout.ProjectID})
			one.needed = true
		}
	}
	for _, layout := range layouts {
		if !one.needed || len(routers) == maxRouters {
			break
		}
		at := slices.IndexFunc(layout.Devices, func(d inspect.Device) bool { return d.Side == inspect.Outside && len(d.Gateways) > 0 })
		if at < 0 {
			continue
		}
		// A tenant's subnet or extra route may lead elsewhere.
		device := layout.Devices[at]
		hop, _, _ := nud.NextHop(spec.Namespace(device.Namespace), address)
		if hop.Device == device.Name && (hop.Address == address || slices.Contains(device.Gateways, hop.Address)) {
			routers = append(routers, place{namespace: hop.Namespace, router: true})
		}
	}
	if len(routers) == 0 {
		return append(networks, place{})
	}
	return append(routers, networks...)
}

// askFrom returns a place that got an answer, or else each one's fault.
func askFrom(ctx context.Context, places []place, server netip.AddrPort, timeout time.Duration) (*place, map[place]error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	answered := inParallel(places, func(from place) *error {
		err := query(ctx, from.namespace, server)
		if err == nil {
			cancel()
		}
		return &err
	})
	faults := map[place]error{}
	for i, err := range answered {
		switch {
		case err == nil:
		case *err == nil:
			return &places[i], nil
		default:
			faults[places[i]] = *err
		}
	}
	return nil, faults
}

var errSilent = errors.New("no answer")

// query takes any datagram from the server for a sign of life, and reads nothing in it: a guest could have sent it.
// It asks for no recursion, so that a server with a slow way out answers at once.
func query(ctx context.Context, ns spec.Namespace, server netip.AddrPort) (err error) {
	var conn net.Conn
	if ns == "" {
		conn, err = new(net.Dialer).DialContext(ctx, "udp", server.String())
	} else {
		conn, err = namespace.Dial(ctx, ns, "udp", server)
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	request, err := (&dns.Msg{
		MsgHdr: dns.MsgHdr{Id: dns.Id()}, Question: []dns.Question{{Name: ".", Qtype: dns.TypeNS, Qclass: dns.ClassINET}},
	}).Pack()
	for err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		_ = conn.SetDeadline(time.Now().Add(resendInterval))
		if _, err = conn.Write(request); err != nil {
			break
		}
		if _, err = conn.Read(make([]byte, 1)); err == nil {
			return nil
		}
	}
	// The kernel says the second when no neighbour takes the query, as where the server is on the link and down.
	if errors.Is(err, net.ErrClosed) || errors.Is(err, syscall.EHOSTUNREACH) {
		return errSilent
	}
	return err
}
