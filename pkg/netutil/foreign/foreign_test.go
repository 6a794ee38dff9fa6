package foreign

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/netutil/trace"
)

func TestMain(m *testing.M) { nettest.Main(m) }

var sample = trace.Packet{
	Source: netip.MustParseAddrPort("10.0.0.2:49152"), Destination: netip.MustParseAddrPort("10.0.1.2:443"), Protocol: unix.IPPROTO_TCP, In: "qr-in",
}

// walks are those of the sample and of its answer.
func walks(firewall ...spec.FirewallRule) []trace.Walk {
	ns := trace.Namespace{Plan: &spec.Plan{Firewall: spec.Firewall{IPv4: firewall}, Links: []spec.Link{
		{Name: "qr-in", Addresses: []netip.Prefix{netip.MustParsePrefix("10.0.0.1/24")}},
		{Name: "qg-out", Addresses: []netip.Prefix{netip.MustParsePrefix("10.0.1.1/24")}},
	}}}
	first := ns.Receive(sample)
	return []trace.Walk{first, ns.Answer(first)}
}

func verdict(rules *Rules, walks []trace.Walk) (word, rule string) {
	word = "passes"
	for _, walk := range walks {
		for _, objection := range rules.Judge(walk) {
			if objection.Sure {
				return objection.Effect, objection.Rule
			}
			word, rule = "maybe", objection.Rule
		}
	}
	return word, rule
}

// Each verdict but "maybe" and "reject" is also held against a real connection through the rules.
func TestTheKernelAgreesWithEachVerdict(t *testing.T) {
	const nft = "nft add table inet t; nft add chain inet t c '{ type filter hook forward priority 0; }'; nft add rule inet t c "
	for _, c := range []struct{ script, want, named string }{
		{"iptables -A FORWARD -j DROP", "drop", "iptables -t filter -A FORWARD -j DROP"},
		{"iptables -P FORWARD DROP", "drop", "-P FORWARD DROP"},
		{"iptables -P FORWARD DROP; iptables -A FORWARD -s 10.0.0.0/23 -j ACCEPT", "passes", ""},
		{"iptables -P FORWARD DROP; iptables -A FORWARD -i qr-+ -j ACCEPT", "drop", "-P FORWARD"},
		{"iptables -A FORWARD ! -s 10.0.0.0/16 -j DROP; iptables -A FORWARD -p udp -j DROP; iptables -A INPUT -j DROP", "passes", ""},
		{"iptables -A FORWARD -p tcp -m multiport --dports 22,400:500 -m comment --comment '-j ACCEPT' -j DROP", "drop", "22,400:500"},
		{"iptables -A FORWARD -p tcp --dport 22 -j DROP; iptables -A FORWARD -m state --state INVALID -j DROP", "passes", ""},
		{"iptables -A FORWARD -p tcp ! --syn -m state --state NEW -j DROP", "passes", ""},
		{"iptables -A FORWARD -m conntrack --ctstate ESTABLISHED -j DROP", "drop", "ESTABLISHED"},
		{"iptables -N a; iptables -A a -o qg-out -j RETURN; iptables -A a -j DROP; iptables -A FORWARD -i qr-in -j a", "passes", ""},
		{"iptables -N a; iptables -A FORWARD -g a; iptables -A FORWARD -j DROP", "passes", ""},
		{"iptables -t raw -N a; iptables -t raw -A a -d 10.0.1.2 -j DROP; iptables -t raw -A PREROUTING -j a", "drop", "-t raw -A a -d 10.0.1.2/32"},
		{"iptables -t nat -A PREROUTING -j DNAT --to 10.0.1.99", "translate", "DNAT"},
		{"iptables -A FORWARD -p tcp -j REJECT", "reject", "REJECT"},
		{"iptables -A FORWARD -m limit --limit 1/s -j ACCEPT; iptables -A FORWARD -j DROP", "maybe", "-j DROP"},
		{"iptables-legacy -A FORWARD -j DROP", "drop", "iptables-legacy -t filter"},
		{"ip6tables -A FORWARD -j DROP", "passes", ""},
		{nft + "counter drop", "drop", "nft table inet t, chain c, handle 2"},
		{nft + "ip saddr 10.0.0.0/23 iifname 'qr-*' tcp dport 400-500 ct state new drop", "drop", "handle 2"},
		{nft + "tcp dport '{ 22, 443 }' drop", "drop", "chain c"},
		{nft + "tcp dport '{ 22, 80 }' drop", "passes", ""},
		{nft + "ip6 saddr != ::1 drop; nft add rule inet t c oifname eth0 drop; nft add rule inet t c ct state invalid drop", "passes", ""},
		{nft + "accept; nft chain inet t c '{ policy drop; }'", "passes", ""},
		{nft + "iifname qr-in accept; nft chain inet t c '{ policy drop; }'", "drop", "policy drop"},
		{nft + "counter; nft add chain inet t d; nft add rule inet t d drop; nft add rule inet t c jump d", "drop", "chain d"},
		{nft + "drop; nft add table inet t '{ flags dormant; }'", "passes", ""},
		{nft + "ip ttl 5 drop", "maybe", "handle 2"},
		{nft + "ip daddr '{ 10.0.1.0/24, 10.9.0.0/16 }' drop", "maybe", "chain c"},
		{"nft add table ip filter; nft add chain ip filter forward '{ type filter hook forward priority 0; policy drop; }'", "drop", "ip filter, chain forward"},
	} {
		t.Run(c.script, func(t *testing.T) {
			t.Parallel()
			client, router, server := nettest.NewPlace(t), nettest.NewPlace(t), nettest.NewPlace(t)
			nettest.Join(t, client, "eth0", router, "qr-in")
			nettest.Join(t, server, "eth0", router, "qg-out")
			client.Sh(t, "ip address add 10.0.0.2/24 dev eth0; ip route add default via 10.0.0.1")
			server.Sh(t, "ip address add 10.0.1.2/24 dev eth0; ip route add default via 10.0.1.1")
			router.Sh(t, "ip address add 10.0.0.1/24 dev qr-in; ip address add 10.0.1.1/24 dev qg-out; echo 1 >/proc/sys/net/ipv4/ip_forward; %s", c.script)

			rules, err := Read(t.Context(), spec.Namespace(router), "ours", false)
			if got, named := verdict(rules, walks()); err != nil || got != c.want || !strings.Contains(named, c.named) {
				t.Fatalf("got %q by %q, %v; want %q by %q", got, named, err, c.want, c.named)
			}
			// Nothing listens, so a refusal shows that the packet and its answer got through.
			answered := func() bool {
				ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
				defer cancel()
				_, err := namespace.Dial(ctx, spec.Namespace(client), "tcp", sample.Destination)
				return errors.Is(err, unix.ECONNREFUSED)
			}
			if c.want == "passes" {
				nettest.Eventually(t, "the server answers", answered)
			} else if c.want != "maybe" && c.want != "reject" && answered() {
				t.Error("the server has answered")
			}
		})
	}
}

func TestARuleBehindOurVerdictIsNotReached(t *testing.T) {
	const saved = "*filter\n:FORWARD ACCEPT [0:0]\n:ours-FORWARD - [0:0]\n-A FORWARD -j ours-FORWARD\n-A FORWARD -j DROP\n-A ours-FORWARD -j DROP\nCOMMIT\n"
	parsed := parseIptables("iptables", saved)
	parsed.prefix = "ours"
	rules := &Rules{iptables: []iptablesRules{parsed}}
	if got, _ := verdict(rules, walks(spec.FirewallRule{Table: spec.Filter, Chain: "FORWARD", Target: spec.Accept{}})); got != "passes" {
		t.Errorf("behind our ACCEPT: %s", got)
	}
	if got, rule := verdict(rules, walks()); got != "drop" || rule != "iptables -t filter -A FORWARD -j DROP" {
		t.Errorf("without our ACCEPT: %s by %s", got, rule)
	}
}

func FuzzRules(f *testing.F) {
	f.Add("*filter\n:FORWARD DROP [0:0]\n:a - [0:0]\n-A FORWARD ! -s 10.0.0.0/8 -p tcp -m tcp --dport 1:9 -m mark --mark 0x1/0xf -g a\n-A a -j a\n")
	f.Add("# Table `filter' is incompatible, use 'nft' tool.\n")
	f.Add("*filter\n:FORWARD ACCEPT\n-A FORWARD -m comment --comment \"open\n-A FORWARD !\n")
	f.Fuzz(func(t *testing.T, text string) {
		table := &nftTable{}
		chain := &nftChain{table: table, hook: trace.Forward, rules: []attributes{attributes(text)}}
		rules := &Rules{iptables: []iptablesRules{parseIptables("iptables", text)}, nftables: []*nftChain{chain}}
		for _, objection := range rules.Judge(walks()[0]) {
			if objection.Rule == "" || objection.Effect == "" {
				t.Errorf("%+v names nothing", objection)
			}
		}
	})
}
