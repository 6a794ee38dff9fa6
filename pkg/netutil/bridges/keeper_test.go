package bridges

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

func TestMain(m *testing.M) { nettest.Main(m) }

const host = nettest.Place("")

var quiet = slog.New(slog.DiscardHandler)

// keep runs a script on a host that has the bridge br0, and keeps the network once.
func keep(t *testing.T, script string, network Network) *Keeper {
	t.Helper()
	host.Sh(t, "ip link add br0 up type bridge; ip link add wire up type veth peer name far; ip link set far up\n%s", script)
	t.Cleanup(func() {
		if _, err := Cleanup(context.Background(), true, false); err != nil {
			t.Error(err)
		}
		host.Sh(t, "for device in br0 wire brq1; do ip link delete $device || true; done")
	})
	k := NewKeeper(quiet, func() {})
	network.ID, network.Name = "1", "net"
	k.Keep([]Network{network}, true)
	k.Reconcile(t.Context())
	return k
}

func isSealed(t *testing.T, bridge string) bool {
	t.Helper()
	return strings.Contains(host.Sh(t, "tc filter show dev %s ingress", bridge), "6 0 0 2")
}

func wantFinding(t *testing.T, k *Keeper, text string) {
	t.Helper()
	if got := fmt.Sprint(k.Findings()); !strings.Contains(got, text) || text == "" && got != "[]" {
		t.Errorf("found %s, want %q", got, text)
	}
}

var guests = Network{
	Bridge: "br0", Named: true, Subnets: []netip.Prefix{netip.MustParsePrefix("2001:db8:1::/64")}, Routers: [][6]byte{{2, 0, 0, 0, 0, 1}},
}

const (
	learned = " dev br0 valid_lft 99 preferred_lft 99"
	addNIC  = "ip link add nic0 link wire up master br0 type macvlan"
)

func TestABridgeThatTheHostMayNeedIsNeverSealed(t *testing.T) {
	for _, test := range []struct{ script, use string }{
		{"", ""},
		{"ip address add 169.254.3.3/16 dev br0", ""},
		{"ip address add 2001:db8:1::5/64" + learned + "; ip -6 route add default via fe80::ff:fe00:1 dev br0 proto ra", ""},
		{addNIC + "; ip link add nic1 link wire up type macvlan; ip address add 192.0.2.10/24 dev nic1", ""},
		{"ip address add 192.0.2.10/24" + learned, "address 192.0.2.10"},
		{"ip address add 2001:db8:1::5/64 dev br0", "address 2001:db8:1::5"},
		{"ip address add 2001:db8:2::5/64" + learned, "address 2001:db8:2::5"},
		{"ip address add 2001:db8:1::5/64" + learned + "; ip -6 route add default via fe80::1 dev br0 proto ra", "route by fe80::1"},
		{"ip route add default via 192.0.2.1 dev br0 onlink", "route by 192.0.2.1"},
		{"ip link add upper link br0 type macvlan", "device upper"},
		{addNIC, "only way out, nic0"},
	} {
		t.Run(test.script, func(t *testing.T) {
			k := keep(t, test.script, guests)
			wantFinding(t, k, test.use)
			place, err := k.Place("1")
			if want := test.use == ""; err != nil || isSealed(t, "br0") != want || (place.String() == "br0") != want {
				t.Errorf("sealed: %v; ports go on %s (%v)", isSealed(t, "br0"), place, err)
			}
		})
	}
}

func TestTheHostMayMoveOntoASealedBridgeAndWaitThereForALease(t *testing.T) {
	k := keep(t, "", guests)
	for _, script := range []string{"ip address add 192.0.2.10/24 dev br0", "ip address flush dev br0"} {
		host.Sh(t, "%s", script)
		k.Reconcile(t.Context())
		wantFinding(t, k, "it is not served")
		if isSealed(t, "br0") || host.Sh(t, "cat /proc/sys/net/ipv6/conf/br0/disable_ipv6") != "0" {
			t.Errorf("closed after %s", script)
		}
	}
}

func TestAnAddressOnABridgeOfTheDefaultNameKeepsWorking(t *testing.T) {
	k := keep(t, "ip address add 10.0.0.2/24 dev br0; ip address add 2001:db8:1::5/64"+learned, Network{Bridge: "br0"})
	wantFinding(t, k, "guests can reach the host")
	state := host.Sh(t, "ip -o address show br0 scope global | awk '{print $4}'; cat /proc/sys/net/ipv6/conf/br0/accept_ra")
	if place, _ := k.Place("1"); place.String() != "br0" || isSealed(t, "br0") || !k.Findings()[0].Harmless || state != "10.0.0.2/24\n0" {
		t.Errorf("ports go on %s, and the host has:\n%s", place, state)
	}
}

func TestOthersDevicesAreNeitherMadeNorTaken(t *testing.T) {
	for want, network := range map[string]Network{
		"there is no bridge br1":         {Bridge: "br1", Named: true},
		"write `uplink: wire`":           {Bridge: "wire", Named: true, External: true},
		"the host reaches 192.0.2.0/25":  routedBy("wire", "192.0.2.1/25"),
		"the host reaches 10.9.0.0/16":   routedBy("wire", "10.9.0.1/16"),
		"there is no device eth9":        routedBy("eth9", "10.8.0.1/24"),
		"far is a port of br0; write `u": routedBy("far", "10.8.0.1/24"),
	} {
		t.Run(want, func(t *testing.T) {
			const script = "ip address add 192.0.2.10/24 dev wire; ip route add 10.9.9.0/24 via 192.0.2.1; ip link set far master br0"
			wantFinding(t, keep(t, script, network), want)
			if state := host.Sh(t, "ip link; ip route get 192.0.2.1"); strings.Contains(state, "br1") || !strings.Contains(state, "192.0.2.1 dev wire") {
				t.Errorf("the host has:\n%s", state)
			}
		})
	}
}

func routedBy(device, gateway string) Network {
	prefix := netip.MustParsePrefix(gateway)
	return Network{Bridge: "brq1", External: true, Uplink: &Uplink{Device: device, Gateway: prefix, Forwards: []Forward{
		{unix.IPPROTO_TCP, spec.Ports{First: 22, Last: 22}, prefix.Addr().Next()},
		{unix.IPPROTO_UDP, spec.Ports{First: 50, Last: 59}, prefix.Addr().Next()},
	}}}
}

// A rule that iptables spells otherwise would be written again and again.
func TestASecondPassChangesNothing(t *testing.T) {
	for name, network := range map[string]Network{"sealed": guests, "shared": {Bridge: "br0", External: true}, "routed": routedBy("wire", "10.8.0.1/24")} {
		t.Run(name, func(t *testing.T) {
			defer host.Sh(t, "iptables -P FORWARD ACCEPT")
			k := keep(t, "iptables -P FORWARD DROP; ip address add 192.0.2.10/24 dev wire; ip link set far master br0; ip link add tap1 master br0 type veth peer name tap2; ip link set tap1 alias netagent", network)
			defer host.Sh(t, "ip link delete tap1")
			wantFinding(t, k, "")
			k.DoubtFirewall()
			p := k.newPass(t.Context())
			p.run()
			if len(p.changes)+len(p.findings) > 0 {
				t.Errorf("%v %v, with:\n%s", p.changes, p.findings, host.Sh(t, "iptables-save"))
			}
		})
	}
}

func TestForwardingThatSomeoneElseTurnsOnIsTheirs(t *testing.T) {
	k := keep(t, "ip address add 192.0.2.10/24 dev wire", routedBy("wire", "10.8.0.1/24"))
	guarded := func() bool { return strings.Contains(host.Sh(t, "iptables -t mangle -S"), "-i wire -j DROP") }
	if !guarded() {
		t.Error("the uplink forwards for anyone")
	}
	host.Sh(t, "sysctl net.ipv4.ip_forward=1")
	defer host.Sh(t, "sysctl net.ipv4.ip_forward=0")
	k.Reconcile(t.Context())
	if guarded() {
		t.Error("the host's own forwarding is dropped")
	}
	_, err := Cleanup(t.Context(), true, false)
	if value, _ := namespace.ReadSysctl(forwarding("wire", 0).Path); err != nil || value != 1 {
		t.Errorf("after a cleanup, forwarding is %d (%v)", value, err)
	}
}

func TestNoAddressIsTakenWhileTheUplinkCannotCarryTheQuestion(t *testing.T) {
	keep(t, "ip link set wire master br0; ip link set far down", Network{Bridge: "br0", External: true})
	claims := NewClaims(quiet)
	claim := []Claim{{Bridge: "br0", Named: true, Address: netip.MustParseAddr("192.0.2.8")}}
	nettest.Eventually(t, "the port is down", func() bool { return strings.Contains(host.Sh(t, "bridge link"), "disabled") })
	if verdict := claims.Vet(t.Context(), claim)[claim[0]]; verdict != Unasked || len(claims.Problems()) != 1 {
		t.Fatalf("verdict %d, problems %q", verdict, claims.Problems())
	}
	host.Sh(t, "ip link set far up")
	nettest.Eventually(t, "the verdict changes", func() bool { return claims.Recheck(t.Context()) })
	if refused := claims.Vet(t.Context(), claim); len(refused) > 0 {
		t.Errorf("refused: %v", refused)
	}
}
