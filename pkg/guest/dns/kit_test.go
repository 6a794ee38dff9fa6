package dns

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	mdns "github.com/miekg/dns"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/monitor/listen"
	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// names builds a network from entries such as "web 10.0.0.10 fd00::10", in which "-" is no name.
func names(entries ...string) *model.Network {
	id := func(n int) neutron.ID { return neutron.ID(fmt.Sprintf("%08d-0000-4000-8000-000000000000", n)) }
	network := neutron.Network{ID: id(0), Subnets: []neutron.Subnet{
		{ID: id(4), CIDR: netip.MustParsePrefix("10.0.0.0/16"), EnableDHCP: true},
		{ID: id(6), CIDR: netip.MustParsePrefix("fd00::/64"), EnableDHCP: true},
	}}
	for i, entry := range entries {
		fields := strings.Fields(entry)
		port := neutron.Port{ID: id(100 + i), NetworkID: network.ID, MAC: neutron.MAC{0xfa, 0, 0, 0, byte(i >> 8), byte(i)}}
		for _, text := range fields[1:] {
			fixed := neutron.FixedIP{SubnetID: id(6), Address: netip.MustParseAddr(text)}
			if fixed.Address.Is4() {
				fixed.SubnetID = id(4)
			}
			port.FixedIPs = append(port.FixedIPs, fixed)
			if fields[0] != "-" {
				port.DNSAssignments = append(port.DNSAssignments, neutron.DNSAssignment{Address: fixed.Address, Hostname: fields[0], FQDN: fields[0] + ".cloud.test."})
			}
		}
		network.Ports = append(network.Ports, port)
	}
	return model.New(network, neutron.Port{}, model.Settings{Domain: "cloud.test"})
}

func upstreams(entries ...string) Options {
	options := Options{Logger: slog.Default()}
	for _, entry := range entries {
		options.Upstreams = append(options.Upstreams, must(ParseUpstream(entry)))
	}
	return options
}

func run(t testing.TB, r *Resolver) *Resolver {
	nettest.NeedRoot(t)
	t.Cleanup(func() {
		r.Close()
		if panics := count(r, "panic"); panics != 0 {
			t.Errorf("%d panics", panics)
		}
		if held := r.forwards.Held() + r.connections.Held() + r.waiting.Held() + r.longAnswers.Held() + r.cache.Held(); held != 0 {
			t.Errorf("%d slots were never released", held)
		}
	})
	return r
}

func count(r *Resolver, of result) uint64 {
	for _, outcome := range r.Outcomes() {
		if outcome.Result == string(of) {
			return outcome.Count
		}
	}
	panic(of)
}

// tenant is a DHCP port at 10.0.0.2, and a guest at 10.0.0.10 that also holds the addresses for upstreams.
type tenant struct {
	port, guest nettest.Place
	endpoint    Endpoint
	server      *Server
	agentAway   atomic.Bool
}

func newTenant(t testing.TB, r *Resolver, entries ...string) *tenant {
	n := &tenant{port: nettest.NewPlace(t), guest: nettest.NewPlace(t)}
	n.endpoint = Endpoint{Names: names(entries...), Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.2")}}
	n.wire(t)
	n.start(t, r, n.listen(t, "tap0"))
	return n
}

func (n *tenant) wire(t testing.TB) {
	nettest.Join(t, n.port, "tap0", n.guest, "eth0")
	n.port.Sh(t, "for a in 10.0.0.2/16 10.0.0.3/16 fd00::2/64 fd00::3/64 fe80::2/64; do ip address add $a dev tap0; done")
	n.guest.Sh(t, "for a in 10.0.0.10/16 10.0.0.53/16 10.0.0.54/16 fd00::10/64; do ip address add $a dev eth0; done")
}

func (n *tenant) needs(device string) listen.Needs {
	key := guest.Key{Service: guest.NativeDHCP, Namespace: string(n.port), Device: device}
	return must(listen.NeedsOf(guest.Endpoint{Key: key, Network: &guest.Network{}}))
}

// listen outwaits another test's child, which holds a closed socket between its fork and its exec.
func (n *tenant) listen(t testing.TB, device string) (sockets []socket.Bound) {
	var err error
	nettest.Eventually(t, "the port is free", func() bool {
		sockets, err = listen.Open(spec.Namespace(n.port), n.needs(device).Bindings)
		if errors.Is(err, syscall.EADDRINUSE) {
			socket.Close(sockets...)
			return false
		}
		return true
	})
	return must(sockets, err)
}

func (n *tenant) start(t testing.TB, r *Resolver, sockets []socket.Bound) {
	n.server = must(r.Start(n.endpoint, sockets, n.spares))
	t.Cleanup(n.server.Close)
}

func (n *tenant) spares(ctx context.Context, spare socket.Spare, count int) ([]int, error) {
	if n.agentAway.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return listen.Spares(spec.Namespace(n.port), spare, count)
}

// stopAgent leaves the network with its standing stock.
func (n *tenant) stopAgent(t *testing.T) {
	n.awaitStandingStock(t)
	n.agentAway.Store(true)
}

func (n *tenant) awaitStandingStock(t *testing.T) {
	t.Helper()
	for _, s := range n.server.stocks {
		nettest.Eventually(t, "the standing stock is free", func() bool { return freeIn(s) == s.standing })
	}
}

func freeIn(s *stock) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.free)
}

var status = regexp.MustCompile(`status: (\w+)`)

// dig returns the status and the sorted answers, or "silence".
func (n *tenant) dig(question string) string {
	if !strings.Contains(question, "@") {
		question += " @10.0.0.2"
	}
	output, _ := n.guest.Try("dig -r +time=10 +tries=1 +noall +comments +answer %s", question)
	found := status.FindStringSubmatch(output)
	if found == nil {
		return "silence"
	}
	var answers []string
	for line := range strings.Lines(output) {
		if fields := strings.Fields(line); len(fields) > 4 && line[0] != ';' {
			answers = append(answers, strings.Join(fields[4:], " "))
		}
	}
	slices.Sort(answers)
	return strings.Join(append(found[1:], answers...), " ")
}

func (n *tenant) expect(t *testing.T, question, want string) {
	t.Helper()
	if got := n.dig(question); got != want {
		t.Errorf("dig %s: got %.200q, want %.200q", question, got, want)
	}
}

func (n *tenant) dial(t testing.TB, network string) *mdns.Conn {
	conn := must(namespace.Dial(t.Context(), spec.Namespace(n.guest), network, netip.MustParseAddrPort("10.0.0.2:53")))
	t.Cleanup(func() { _ = conn.Close() })
	return &mdns.Conn{Conn: conn}
}

// upstream is a DNS server that notes what it is asked.
type upstream struct {
	mu    sync.Mutex
	heard []hearing
}

type hearing struct {
	query *mdns.Msg
	from  net.Addr
}

func (u *upstream) hearings() []hearing {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.heard)
}

func newUpstream(t testing.TB, place nettest.Place, address string, handle mdns.HandlerFunc) *upstream {
	u := new(upstream)
	noting := mdns.HandlerFunc(func(w mdns.ResponseWriter, query *mdns.Msg) {
		u.mu.Lock()
		u.heard = append(u.heard, hearing{query, w.RemoteAddr()})
		u.mu.Unlock()
		handle(w, query)
	})
	udp, tcp := &mdns.Server{Handler: noting}, &mdns.Server{Handler: noting}
	open := func() error {
		udp.PacketConn, tcp.Listener = must(net.ListenPacket("udp", address)), must(net.Listen("tcp", address))
		return nil
	}
	if place == "" {
		_ = open()
	} else if err := namespace.Do(spec.Namespace(place), open); err != nil {
		t.Fatal(err)
	}
	go func() { _ = udp.ActivateAndServe() }()
	go func() { _ = tcp.ActivateAndServe() }()
	t.Cleanup(func() { _, _ = udp.PacketConn.Close(), tcp.Listener.Close() })
	return u
}

func reply(query *mdns.Msg, records ...string) *mdns.Msg {
	answer := new(mdns.Msg).SetReply(query)
	for _, record := range records {
		answer.Answer = append(answer.Answer, must(mdns.NewRR(query.Question[0].Name+" "+record)))
	}
	if opt := query.IsEdns0(); opt != nil {
		answer.SetEdns0(4096, opt.Do())
	}
	return answer
}

func always(record string) mdns.HandlerFunc {
	return func(w mdns.ResponseWriter, query *mdns.Msg) { _ = w.WriteMsg(reply(query, record)) }
}

func silent(mdns.ResponseWriter, *mdns.Msg) {}

func question(name string, qtype uint16) *mdns.Msg { return new(mdns.Msg).SetQuestion(name, qtype) }
