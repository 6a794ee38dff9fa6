package probe

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/spec"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func TestEveryHolderIsHeardAndNoOther(t *testing.T) {
	asker := nettest.NewPlace(t)
	asker.Sh(t, "ip link add lan up type bridge mcast_snooping 0; ip link add bare up type bridge")
	for i, hosts := range []string{"2 4", "3 4 5"} {
		machine := nettest.NewPlace(t)
		nettest.Join(t, asker, fmt.Sprint("to", i), machine, "eth0")
		asker.Sh(t, "ip link set to%d master lan", i)
		machine.Sh(t, `ip link set eth0 address 02:00:00:00:00:0%d
			for n in %s; do ip address add 10.0.0.$n/24 dev eth0; ip address add 2001:db8::$n/64 dev eth0 nodad; done`, i+1, hosts)
	}
	asker.Sh(t, `ip address add 10.0.0.1/24 dev lan; ip address add 2001:db8::1/64 dev lan nodad
		ip address add 10.0.0.5/24 dev lan; ip address add 2001:db8::5/64 dev lan nodad
		ip neighbour add 10.0.0.9 lladdr 02:00:00:00:00:09 dev lan`)

	for host, want := range map[string]string{
		"2": "[[2 0 0 0 0 1]]", "4": "[[2 0 0 0 0 1] [2 0 0 0 0 2]]", "5": "[[2 0 0 0 0 2]]", "9": "[]",
	} {
		for _, start := range []string{"10.0.0.", "2001:db8::"} {
			question := Question{Namespace: spec.Namespace(asker), Device: "lan", Address: netip.MustParseAddr(start + host)}
			nettest.Eventually(t, fmt.Sprint(want, " hold ", question.Address), func() bool {
				holders, err := Ask(t.Context(), question)
				return err == nil && fmt.Sprint(holders) == want
			})
		}
	}
	_, err := Ask(t.Context(), Question{Namespace: spec.Namespace(asker), Device: "bare", Address: netip.MustParseAddr("10.0.0.2")})
	if !errors.Is(err, ErrNoAddress) {
		t.Errorf("a device without an address: %v", err)
	}
}
