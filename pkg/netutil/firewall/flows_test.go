package firewall

import (
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/internal/udptest"
	"netagent/pkg/netutil/spec"
)

func TestOnlyTheFlowsOfALostMappingEnd(t *testing.T) {
	f, router, inside, outside := firewallOn(t, ""), nettest.NewPlace(t), nettest.NewPlace(t), nettest.NewPlace(t)
	nettest.Join(t, router, "qr-1", inside, "eth0")
	nettest.Join(t, router, "qg-1", outside, "eth0")
	router.Sh(t, `echo 1 >/proc/sys/net/ipv4/ip_forward; ip address add 10.0.0.1/24 dev qr-1
		for i in 2 10 11; do ip address add 203.0.113.$i/24 dev qg-1; done`)
	inside.Sh(t, "for i in 10 11 12; do ip address add 10.0.0.$i/24 dev eth0; done; ip route add default via 10.0.0.1")
	outside.Sh(t, "ip address add 203.0.113.1/24 dev eth0")

	// Each flow is known by its source port.
	flows := []struct {
		name     string
		place    nettest.Place
		from, to string
	}{
		{"floating in", outside, "203.0.113.1:1001", "203.0.113.10:7"},
		{"floating out", inside, "10.0.0.10:1002", "203.0.113.1:7"},
		{"snat", inside, "10.0.0.12:1003", "203.0.113.1:7"},
		{"hairpin", inside, "10.0.0.12:1004", "203.0.113.10:7"},
		{"router's own", router, "203.0.113.2:1005", "203.0.113.1:7"},
		{"port 22", outside, "203.0.113.1:1006", "203.0.113.11:22"},
		{"port 3001", outside, "203.0.113.1:1007", "203.0.113.11:3001"},
		{"port 3003", outside, "203.0.113.1:1008", "203.0.113.11:3003"},
	}
	ended := func() (names []string) {
		table := router.Sh(t, "conntrack -L -p udp")
		for _, flow := range flows {
			from, to := netip.MustParseAddrPort(flow.from), netip.MustParseAddrPort(flow.to)
			if !strings.Contains(table, "dst="+to.Addr().String()+" sport="+flow.from[len(from.Addr().String())+1:]+" ") {
				names = append(names, flow.name)
			}
		}
		return names
	}
	forward := func(outer, inner spec.Ports) []spec.FirewallRule {
		return forwardingRule(unix.IPPROTO_UDP, "203.0.113.11", outer, "10.0.0.11", inner)
	}
	floating, ssh, span := floatingRules("203.0.113.10", "10.0.0.10"), forward(spec.Ports{First: 22, Last: 22}, spec.Ports{First: 22, Last: 22}), forward(spec.Ports{First: 3001, Last: 3003}, spec.Ports{First: 4005, Last: 4007})
	outer := slices.Concat(floatJump, gatewaySNAT, hairpinSNAT)
	for name, test := range map[string]struct {
		plan    spec.Firewall
		address string
		want    []string
	}{
		"floating IP moved":  {plan: l3Firewall(outer, floatingRules("203.0.113.10", "10.0.0.11"), ssh, span), want: []string{"floating in", "floating out", "hairpin"}},
		"SNAT off":           {plan: l3Firewall(floatJump, hairpinSNAT, floating, ssh, span), want: []string{"snat"}},
		"forwarding removed": {plan: l3Firewall(outer, floating, span), want: []string{"port 22"}},
		"range narrowed":     {plan: l3Firewall(outer, floating, ssh, forward(spec.Ports{First: 3001, Last: 3002}, spec.Ports{First: 4005, Last: 4006})), want: []string{"port 3003"}},
		"range shifted":      {plan: l3Firewall(outer, floating, ssh, forward(spec.Ports{First: 3001, Last: 3003}, spec.Ports{First: 4004, Last: 4006})), want: []string{"port 3001", "port 3003"}},
		"address removed":    {plan: l3Firewall(outer, floating, ssh, span), address: "203.0.113.2", want: []string{"snat", "hairpin", "router's own"}},
	} {
		t.Run(name, func(t *testing.T) {
			writeFirewall(t, f, router, l3Firewall(outer, floating, ssh, span))
			router.Sh(t, "conntrack -F")
			for _, flow := range flows {
				conn := udptest.Listen(t, flow.place, flow.from)
				if _, err := conn.WriteToUDPAddrPort([]byte("."), netip.MustParseAddrPort(flow.to)); err != nil {
					t.Fatal(err)
				}
			}
			nettest.Eventually(t, "every flow is tracked", func() bool { return len(ended()) == 0 })
			_, filters := writeFirewall(t, f, router, test.plan)
			if test.address != "" {
				filters = append(filters, conntrack.OfAddress(netip.MustParseAddr(test.address)))
			}
			if err := conntrack.NewDeleter(slog.Default()).Delete(spec.Namespace(router), filters); err != nil {
				t.Fatal(err)
			}
			if got := ended(); !slices.Equal(got, test.want) {
				t.Errorf("ended %q, want %q", got, test.want)
			}
		})
	}
}

func TestFlowsThatAMappingCameTooLateForEnd(t *testing.T) {
	floating := floatingRules("203.0.113.10", "10.0.0.10")
	tunnel := forwardingRule(unix.IPPROTO_UDP, "203.0.113.11", spec.Ports{First: 500, Last: 500}, "10.0.0.11", spec.Ports{First: 500, Last: 500})
	whole := l3Firewall(floatJump, gatewaySNAT, hairpinSNAT, floating, tunnel)
	// Each flow is known by its mark, which is its place here.
	flows := []struct{ name, entry string }{
		{"floating in", "-p udp -s 203.0.113.1 -d 203.0.113.10 --sport 1 --dport 7 -u SEEN_REPLY"},
		{"floating out", "-p udp -s 10.0.0.10 -d 203.0.113.1 --sport 1 --dport 7"},
		{"ping", "-p icmp -s 10.0.0.10 -d 203.0.113.1 --icmp-type 8 --icmp-code 0 --icmp-id 1 -u SEEN_REPLY"},
		{"tunnel", "-p udp -s 203.0.113.1 -d 203.0.113.11 --sport 1 --dport 500"},
		{"snat", "-p udp -s 10.0.0.12 -d 203.0.113.1 --sport 1 --dport 7"},
		{"between subnets", "-p udp -s 10.0.0.10 -d 10.0.1.10 --sport 1 --dport 7 -u SEEN_REPLY"},
		{"by the gateway's address", "-p udp -s 10.0.0.10 -d 203.0.113.1 --sport 2 --dport 7 -r 203.0.113.1 -q 203.0.113.2 --reply-port-src 7 --reply-port-dst 2"},
		{"IPv6", "-p udp -s 2001:db8::1 -d 2001:db8::2 --sport 1 --dport 7"},
	}
	untranslated := []string{"floating in", "floating out", "ping", "tunnel", "snat"}
	for name, test := range map[string]struct {
		before spec.Firewall
		damage string
		want   []string
	}{
		"nothing new":      {before: whole},
		"floating IP":      {before: l3Firewall(floatJump, gatewaySNAT, hairpinSNAT, tunnel), want: []string{"floating in", "floating out", "ping"}},
		"forwarding":       {before: l3Firewall(floatJump, gatewaySNAT, hairpinSNAT, floating), want: []string{"tunnel"}},
		"SNAT on":          {before: l3Firewall(floatJump, hairpinSNAT, floating, tunnel), want: []string{"floating out", "tunnel", "snat"}},
		"table flushed":    {before: whole, damage: "iptables -t nat -F", want: untranslated},
		"our jump deleted": {before: whole, damage: "iptables -t nat -F PREROUTING", want: untranslated},
	} {
		t.Run(name, func(t *testing.T) {
			f, router := firewallOn(t, ""), nettest.NewPlace(t)
			writeFirewall(t, f, router, test.before)
			script := "set -e\n" + test.damage
			for i, flow := range flows {
				script += fmt.Sprintf("\nconntrack -I %s -t 600 -m %d", flow.entry, i+1)
			}
			router.Sh(t, "%s", script)
			_, filters := writeFirewall(t, f, router, whole)
			if err := conntrack.NewDeleter(slog.Default()).Delete(spec.Namespace(router), filters); err != nil {
				t.Fatal(err)
			}
			table := router.Sh(t, "conntrack -L -f ipv4; conntrack -L -f ipv6")
			var ended []string
			for i, flow := range flows {
				if !strings.Contains(table, fmt.Sprintf("mark=%d ", i+1)) {
					ended = append(ended, flow.name)
				}
			}
			if !slices.Equal(ended, test.want) {
				t.Errorf("ended %q, want %q", ended, test.want)
			}
		})
	}
}

func FuzzFlowJournal(f *testing.F) {
	f.Add("rule -d 203.0.113.1/32 -p tcp --dport 1:5 -j DNAT --to-destination 10.0.0.1:5-9/1\naddress ::1\nunsettled\nrule -j SNAT --to-")
	f.Fuzz(func(t *testing.T, text string) {
		journal := parseJournal("", text)
		for _, rule := range journal.rules {
			if !strings.Contains(text, ruleEntry+string(rule)+"\n") {
				t.Fatalf("%q is no whole line", rule)
			}
		}
		for _, filter := range flowsOfGone(mappingsOf(journal.rules), nil) {
			to := netip.AddrPortFrom(filter.Address, 7)
			filter.Matches(conntrack.Flow{ReplySource: to, ReplyDestination: to})
		}
	})
}
