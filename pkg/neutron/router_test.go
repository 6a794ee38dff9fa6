package neutron

import (
	"slices"
	"testing"
)

func TestAChoiceOfFloatingIPsLeavesTheRoutersAlone(t *testing.T) {
	all := []FloatingIP{{ID: "0"}, {ID: "1"}, {ID: "2"}, {ID: "3"}}
	for chosen := range 1 << len(all) {
		fits := func(floating *FloatingIP) bool { return chosen>>(floating.ID[0]-'0')&1 == 1 }
		router := Router{FloatingIPs: slices.Clone(all)}
		got := append(router.FloatingIPsThat(fits), FloatingIP{})
		want := append(slices.DeleteFunc(slices.Clone(all), func(floating FloatingIP) bool { return !fits(&floating) }), FloatingIP{})
		if !slices.Equal(got, want) || !slices.Equal(router.FloatingIPs, all) {
			t.Errorf("%04b gives %v, and leaves %v", chosen, got, router.FloatingIPs)
		}
	}
}
