package dvr

import (
	"net/netip"
	"testing"

	"netagent/internal/addr"
	"netagent/pkg/neutron"
)

func TestWhoGetsAnAddressThatSeveralClaim(t *testing.T) {
	subnet := neutron.Subnet{ID: "subnet", CIDR: netip.MustParsePrefix("10.0.0.0/24")}
	port := func(n byte) neutron.Port {
		address := netip.AddrFrom4([4]byte{10, 0, 0, n})
		return neutron.Port{MAC: neutron.MAC{0xfa, 5: n}, FixedIPs: []neutron.FixedIP{{SubnetID: subnet.ID, Address: address}}}
	}
	first, second, stranger := port(20), port(21), port(22)
	address := first.FixedIPs[0].Address
	second.AllowedAddressPairs = []neutron.AddressPair{{Prefix: addr.Single(address), MAC: second.MAC}}
	owned := claimsOn(subnet, []neutron.Port{second, first})[address]
	taken := owned.heldBy([]neutron.MAC{second.MAC})
	for name, test := range map[string]struct{ got, want neutron.MAC }{
		"nobody speaks":          {owned.mac(), first.MAC},
		"the pair's port speaks": {taken.mac(), second.MAC},
		"both speak":             {taken.heldBy([]neutron.MAC{second.MAC, first.MAC}).mac(), first.MAC},
		"a stranger speaks":      {taken.heldBy([]neutron.MAC{stranger.MAC}).mac(), second.MAC},
	} {
		if test.got != test.want {
			t.Errorf("%s: got %s, want %s", name, test.got, test.want)
		}
	}
}
