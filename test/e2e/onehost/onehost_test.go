//go:build e2e

// Package onehost tests one host with legacy routers, on Neutron 26 unless LAB_SUITE says otherwise.
package onehost

import (
	"context"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/portforwarding"
	"golang.org/x/sync/errgroup"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, kit.Lab{}) }

func TestFirstPacket(t *testing.T) { kit.EachBackEnd(t, kit.FirstPacket) }

func TestFootprintOnTheHost(t *testing.T) {
	kit.BeyondStock(t)
	host := kit.Begin(t, kit.Netagent, kit.Native)
	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.2.0.0/24", "2001:db8:2::/64")

	guestServices := host.AwaitGuestServices(t, 1)[0]
	kit.Await(t, "netagent has no other child", func() error {
		programs := host.Programs(t, "")
		tasks, err := filepath.Glob(host.Process("task/*/children"))
		kit.Check(t, err)
		for _, task := range tasks {
			children, _ := os.ReadFile(task) // a thread may have ended
			programs = append(programs, strings.Fields(string(children))...)
		}
		return kit.Expect(strings.Join(programs, " "), strconv.Itoa(guestServices))
	})

	// The host's other client is the L2 agent, so the broker's list is matched with netagent's own sockets.
	listed := kit.Run(t, "rabbitmqctl", "-s", "list_connections", "peer_host", "peer_port")
	own := host.Sh(t, `ss -Htnp state established dport 5672 | awk '/pid=%d,/ {print $3}'`, kit.PID("host1-netagent"))
	if len(strings.Fields(own)) != 1 || !strings.Contains(listed+"\n", strings.Replace(own, ":", "\t", 1)+"\n") {
		t.Errorf("netagent's connections are %q, and the broker lists:\n%s", own, listed)
	}

	host.Order(t, "resync")
	host.AwaitNoDiff(t)
	host.Stop(t)
	host.Order(t, append(host.ConfigFlags(), "check")...)
	host.Order(t, append(host.ConfigFlags(), "cleanup")...)
	kit.Check(t, kit.Expect(strings.Join(host.Namespaces(t), " "), ""))
	kit.Check(t, kit.Expect(len(host.GuestServices(t)), 0))
	kit.Check(t, kit.Expect(host.Sh(t, "ovs-vsctl list-ports br-int"), "int-br-phys\ntap"+tenant.Guest.Port.ID[:11]))
	host.Switch(t, kit.Netagent, kit.Native)
}

func TestMetadata(t *testing.T) {
	host := kit.Begin(t, kit.UnderTest(), kit.Native)
	kit.Nova(t)
	routed, isolated := kit.NewNetwork(t, "10.3.0.0/24"), kit.NewNetwork(t, "10.3.0.0/24")
	kit.NewRouter(t, kit.RouterKind{}, routed)
	guest, neighbour, alone := kit.NewGuest(t, routed, host), kit.NewGuest(t, routed, host), kit.NewGuest(t, isolated, host)

	guest.Boot(t).Sh(t, "ip route replace %s via %s", kit.MetadataAddress.Addr(), routed.Gateway())
	guest.AwaitIdentified(t)
	alone.Boot(t).AwaitIdentified(t)

	t.Run("a guest's own headers do not change who it is", func(t *testing.T) {
		kit.BeyondStock(t) // they refuse the request
		kit.Await(t, "metadata answers", func() error {
			return guest.Identified(http.Header{
				"X-Forwarded-For": {neighbour.Address.String()}, "X-Instance-Id": {neighbour.Port.DeviceID},
			})
		})
	})

	t.Run("requests wait through a restart", func(t *testing.T) {
		kit.BeyondStock(t)
		for signal, stop := range map[string]func(testing.TB){"SIGTERM": host.Stop, "SIGKILL": host.Kill} {
			finish := keepAsking(t, guest, guest, alone, alone)
			stop(t)
			time.Sleep(10 * askInterval) // each client begins a request that no agent can answer yet
			host.Start(t, kit.Netagent, kit.Native)
			host.AwaitIdle(t)
			host.AwaitGuestServices(t, 1)
			if err := finish(); err != nil {
				t.Errorf("in a restart by %s: %v", signal, err)
			}
		}
	})
}

const askInterval = 50 * time.Millisecond

// keepAsking runs a metadata client on each guest, which never retries. finish waits for their last answers.
func keepAsking(t *testing.T, guests ...*kit.Guest) (finish func() error) {
	ctx, cancel := context.WithCancel(t.Context())
	var clients errgroup.Group
	for _, guest := range guests {
		clients.Go(func() error {
			for ; ctx.Err() == nil; time.Sleep(askInterval) {
				if err := guest.PatientlyIdentified(); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return func() error {
		cancel()
		return clients.Wait()
	}
}

func TestPortForwarding(t *testing.T) {
	host := kit.Begin(t, kit.UnderTest(), kit.Native)
	network := kit.NewNetwork(t, "10.4.0.0/24")
	kit.NewRouter(t, kit.RouterKind{}, network)
	guest := kit.NewGuest(t, network, host).Boot(t)
	guest.Mirror(t)
	floating := kit.NewFloatingIP(t, "")
	at := func(port uint16) error {
		return kit.Outside.Reaches(netip.AddrPortFrom(floating.Address, port), kit.OutsideAddress)
	}

	rule, err := portforwarding.Create(t.Context(), kit.API, floating.ID, portforwarding.CreateOpts{
		InternalPortID: guest.Port.ID, InternalIPAddress: guest.Address.String(),
		Protocol: "tcp", InternalPort: kit.MirrorPort, ExternalPort: 2222,
	}).Extract()
	kit.Check(t, err)
	kit.Await(t, "port 2222 leads to the guest", func() error { return at(2222) })
	floating.AwaitStatus(t, "ACTIVE")
	if at(kit.MirrorPort) == nil {
		t.Error("a port without a rule leads to the guest")
	}

	kit.Check(t, portforwarding.Update(t.Context(), kit.API, floating.ID, rule.ID, portforwarding.UpdateOpts{ExternalPort: 2223}).Err)
	kit.Await(t, "port 2223 leads to the guest", func() error { return at(2223) })
	kit.Await(t, "port 2222 is closed", func() error { return kit.Expect(at(2222) == nil, false) })

	kit.Check(t, portforwarding.Delete(t.Context(), kit.API, floating.ID, rule.ID).Err)
	kit.Await(t, "port 2223 is closed", func() error { return kit.Expect(at(2223) == nil, false) })
}
