package capture

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Frames are cut at any length, since a short one must not end the search before a later pattern.
func TestTheFilterTakesAFrameIfAndOnlyIfAPatternFits(t *testing.T) {
	point := Point{MAC: neutron.MAC{0xfa, 0x16, 0x3e, 0, 0, 1}, Addresses: []netip.Addr{netip.MustParseAddr("2001:db8::5"), netip.MustParseAddr("10.0.0.5")}}
	program, err := point.filter(96)
	if err != nil {
		t.Fatal(err)
	}
	machine, err := bpf.NewVM(program)
	if err != nil {
		t.Fatal(err)
	}
	rapid.Check(t, func(t *rapid.T) {
		frame := make([]byte, 100)
		for _, f := range rapid.SampledFrom(point.patterns()).Draw(t, "pattern") {
			copy(frame[f.at:], f.bytes)
		}
		frame[rapid.IntRange(0, 99).Draw(t, "spoilt")] ^= 1
		frame = frame[:rapid.IntRange(payloadAt, 100).Draw(t, "length")]
		want := slices.ContainsFunc(point.patterns(), func(fields []field) bool {
			return !slices.ContainsFunc(fields, func(f field) bool { return !bytes.HasPrefix(frame[min(int(f.at), len(frame)):], f.bytes) })
		})
		if kept, err := machine.Run(frame); err != nil || (kept > 0) != want {
			t.Fatalf("% x: kept %d, %v; want %t", frame, kept, err, want)
		}
	})
}

func TestTheKernelTakesTheLargestFilter(t *testing.T) {
	point := Point{MAC: neutron.MAC{2}, Addresses: slices.Repeat([]netip.Addr{netip.MustParseAddr("2001:db8::5")}, maxAddresses)}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	if err := point.attachFilter(fd, 96); err != nil {
		t.Error(err)
	}
	point.Addresses = append(point.Addresses, point.Addresses[0])
	if err := point.attachFilter(fd, 96); err == nil {
		t.Error("an address too many is taken")
	}
}

func TestADistributedRoutersGuestIsOnlyItsFloatingIPOnTheSharedDevice(t *testing.T) {
	fixed, floating := netip.MustParseAddr("10.0.0.5"), netip.MustParseAddr("203.0.113.5")
	shared := inspect.Device{Namespace: "fip", Name: "fg", Side: inspect.SharedOutside, NetworkID: "public"}
	layouts := []inspect.Layout{
		{ID: "ours", FloatingIPs: []inspect.FloatingIP{{Address: floating, FixedAddress: fixed}}, Devices: []inspect.Device{
			{Namespace: "ours", Name: "qr", Side: inspect.Inside, NetworkID: "private"}, {Namespace: "ours", Name: "rfp", Side: inspect.Outside}, shared,
		}},
		{ID: "theirs", FloatingIPs: []inspect.FloatingIP{{Address: floating.Next(), FixedAddress: fixed}}, Devices: []inspect.Device{
			{Namespace: "theirs", Name: "qr2", Side: inspect.Inside, NetworkID: "other"}, {Namespace: "theirs", Name: "rfp2", Side: inspect.Outside}, shared,
		}},
	}
	for want, target := range map[string]inspect.Target{
		"qr[10.0.0.5] rfp[203.0.113.5 10.0.0.5] fg[203.0.113.5] ": {Kind: inspect.KindPort, NetworkID: "private", Addresses: []netip.Addr{fixed}},
		"qr[] rfp[] ": {Kind: inspect.KindRouter, ID: "ours"},
		"fg[] ":       {Kind: inspect.KindNetwork, ID: "public"},
		"":            {Kind: inspect.KindNetwork, ID: "elsewhere"},
	} {
		points, err := Choose(target, layouts)
		got := ""
		for _, point := range points {
			got += fmt.Sprint(point.Device, point.Addresses, " ")
		}
		if got != want || errors.Is(err, inspect.ErrNotFound) != (want == "") {
			t.Errorf("%+v gives %q, %v; want %q", target, got, err, want)
		}
	}
}
