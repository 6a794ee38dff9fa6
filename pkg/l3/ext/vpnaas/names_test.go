package vpnaas

import (
	"context"
	"net"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"netagent/pkg/neutron"
)

func TestANameHoldsUpNoOtherConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type reply struct {
			addresses []netip.Addr
			err       error
		}
		replies, changes := make(chan reply), 0
		names := newNames(func(context.Context, string, string) ([]netip.Addr, error) {
			r := <-replies
			return r.addresses, r.err
		}, func() { changes++ })
		first, second := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
		connections := []connection{
			{neutron.SiteConnection{ID: "plain", AdminStateUp: true, PeerAddress: first}},
			{neutron.SiteConnection{ID: "named", AdminStateUp: true, PeerName: "peer.example"}},
		}
		if wanted, _ := names.resolve(connections); len(wanted) != 2 || wanted[0].PeerAddress != first || wanted[1].PeerAddress.IsValid() {
			t.Fatalf("before any answer: %+v", wanted)
		}
		for _, step := range []struct {
			what string
			reply
			want    netip.Addr
			changes int
		}{
			{"an answer", reply{addresses: []netip.Addr{second}}, second, 1},
			{"one more address", reply{addresses: []netip.Addr{first, second}}, second, 1},
			{"a failing resolver", reply{err: &net.DNSError{IsTimeout: true}}, second, 2},
			{"a move", reply{addresses: []netip.Addr{first}}, first, 3},
		} {
			replies <- step.reply
			synctest.Wait()
			time.Sleep(nameLifetime)
			if wanted, unresolved := names.resolve(connections); wanted[1].PeerAddress != step.want || changes != step.changes || len(unresolved) > 0 {
				t.Errorf("after %s the peer is %s, with %d changes and %v", step.what, wanted[1].PeerAddress, changes, unresolved)
			}
		}
		replies <- reply{err: &net.DNSError{IsNotFound: true}}
		synctest.Wait()
		if wanted, unresolved := names.known(connections); len(wanted) != 1 || unresolved["named"] == nil {
			t.Errorf("a name that is gone leaves %+v and %v", wanted, unresolved)
		}
	})
}
