package listen

import (
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

// openAll opens a socket of every kind on a device.
func openAll(t *testing.T, place nettest.Place, device string) (all Needs, sockets []socket.Bound) {
	t.Helper()
	network := &guest.Network{Network: neutron.Network{Subnets: []neutron.Subnet{
		{CIDR: netip.MustParsePrefix("10.0.0.0/24"), EnableDHCP: true}, {CIDR: netip.MustParsePrefix("2001:db8::/64"), EnableDHCP: true},
	}}}
	for _, service := range []guest.Service{guest.NativeDHCP, guest.Advertising, guest.Delegating, guest.Holders} {
		needs, err := NeedsOf(guest.Endpoint{Key: guest.Key{Service: service, Namespace: string(place), Device: device}, Network: network})
		opened, openErr := Open(spec.Namespace(place), needs.Bindings)
		if err != nil || openErr != nil {
			t.Fatal(errors.Join(err, openErr))
		}
		t.Cleanup(func() { socket.Close(opened...) })
		all = Needs{needs.NamespaceCookie, append(all.Bindings, needs.Bindings...)}
		sockets = append(sockets, opened...)
	}
	return all, sockets
}

func TestASocketPassesOnlyForWhatItIs(t *testing.T) {
	here, there := nettest.NewPlace(t), nettest.NewPlace(t)
	for _, place := range []nettest.Place{here, there} {
		place.Sh(t, "ip link add tap1 type veth peer name tap2; ip link set tap1 up; ip link set tap2 up; ip addr add 10.0.0.2/24 dev tap1")
	}
	needs, sockets := openAll(t, here, "tap1")
	_, otherDevice := openAll(t, here, "tap2")
	_, otherNamespace := openAll(t, there, "tap1")
	for _, bound := range sockets {
		for _, other := range append(append(otherDevice, otherNamespace...), sockets...) {
			if passes := needs.Meets(socket.Bound{Binding: bound.Binding, FD: other.FD}); passes != (other == bound) {
				t.Errorf("%s on device %d passes for %s: %t", other.Binding, other.DeviceIndex, bound.Binding, passes)
			}
		}
	}
	for _, bound := range sockets {
		switch bound.Kind {
		case socket.TCP:
			_ = unix.Shutdown(bound.FD, unix.SHUT_RD)
		case socket.UDP:
			_ = unix.Connect(bound.FD, socket.Sockaddr(netip.MustParseAddrPort("[::ffff:10.0.0.3]:9"), 0))
		default:
			continue
		}
		if needs.Meets(bound) {
			t.Errorf("%s passes, though it no longer hears everyone", bound.Binding)
		}
	}
}
