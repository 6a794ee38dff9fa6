package l3

import (
	"net/netip"
	"slices"
	"testing"

	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

func TestOnlyAFloatingIPWhoseMigrationIsOverHasArrived(t *testing.T) {
	var before, after plan.Router
	for n, hosts := range [][4]string{
		{"there", thisHost, thisHost, ""},
		{thisHost, "there", thisHost, ""},
		{"there", thisHost, "there", thisHost},
		{thisHost, "", thisHost, ""},
		{thisHost, thisHost, thisHost, ""},
	} {
		on := func(host, destination string) neutron.FloatingIP {
			floating := nthFloating(n)
			floating.Host, floating.DestHost = host, destination
			return floating
		}
		before.FloatingIPs = append(before.FloatingIPs, on(hosts[0], hosts[1]))
		after.FloatingIPs = append(after.FloatingIPs, on(hosts[2], hosts[3]))
	}
	if got, want := arrivals(&before, &after), []netip.Addr{nthFloating(0).Address, nthFloating(1).Address}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
