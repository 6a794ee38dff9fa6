package cli

import (
	"net/netip"
	"slices"
	"testing"

	"netagent/cmd/netagent/internal/top"
	"netagent/pkg/inspect"
)

func TestTopListsOnlyTheGuestsThatWereAskedFor(t *testing.T) {
	first, second := netip.MustParseAddr("10.0.0.5"), netip.MustParseAddr("10.0.0.6")
	guests := []top.Guest{{NetworkID: "front", Address: first}, {NetworkID: "front", Address: second}, {NetworkID: "back", Address: first}}
	router := inspect.Layout{Devices: []inspect.Device{
		{NetworkID: "front", Side: inspect.Inside}, {NetworkID: "back", Side: inspect.Inside}, {NetworkID: "public", Side: inspect.Outside},
	}}
	for _, c := range []struct {
		target inspect.Target
		want   []top.Guest
	}{
		{inspect.Target{}, guests},
		{inspect.Target{Kind: inspect.KindRouter, ID: "edge"}, guests},
		{inspect.Target{Kind: inspect.KindNetwork, ID: "public"}, guests},
		{inspect.Target{Kind: inspect.KindNetwork, ID: "front"}, guests[:2]},
		{inspect.Target{Kind: inspect.KindPort, ID: "db", NetworkID: "back", Addresses: []netip.Addr{first}}, guests[2:]},
	} {
		if got := (topView{target: c.target}).withoutOtherGuests(slices.Clone(guests), []inspect.Layout{router}); !slices.Equal(got, c.want) {
			t.Errorf("%s %s: got %v, want %v", c.target.Kind, c.target.ID, got, c.want)
		}
	}
}
