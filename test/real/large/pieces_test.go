//go:build e2e

package large

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/subnets"

	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
	"netagent/pkg/rpcclient"
	"netagent/test/internal/kit"
)

func serverOf(t *testing.T, host string) neutron.DHCPServer {
	client, err := rpcclient.New(rpcclient.Options{
		TransportURL: "rabbit://lab:lab@198.51.100.1:5672/", Exchange: "neutron", ResponseTimeout: 2 * time.Minute,
		LoginMethod: "PLAIN", FailoverStrategy: "round-robin", Logger: slog.Default(),
	})
	kit.Check(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = client.Run(ctx) })
	t.Cleanup(func() { cancel(); running.Wait() })
	kit.Await(t, "the client connects", func() error { return kit.Expect(client.Status().Connected, true) })
	return rpc.NewDHCPServer(client, host, slog.Default())
}

func routedNetwork(t *testing.T) *kit.Network {
	network := kit.NewNetwork(t)
	segment := sql(t, "select id from networksegments where network_id = '%s'", network.ID)
	network.AddSubnet(t, subnets.CreateOpts{CIDR: "10.2.0.0/24", SegmentID: segment})
	return network
}

func TestPiecesAddUpToTheWholeAnswer(t *testing.T) {
	host := kit.Begin(t, kit.Netagent, kit.Native)
	plain := kit.NewNetwork(t, "2001:db8:1::/64")
	plain.AddSubnet(t, subnets.CreateOpts{
		CIDR: "10.1.0.0/21", DNSNameservers: []string{"192.0.2.9", "192.0.2.1", "192.0.2.5"},
		HostRoutes: []subnets.HostRoute{{DestinationCIDR: "10.9.0.0/16", NextHop: "10.1.0.9"}},
	})
	plain.AddSubnet(t, subnets.CreateOpts{CIDR: "2001:db8:2::/64", IPv6AddressMode: "dhcpv6-stateful"})
	for _, fixed := range []ports.IP{
		{IPAddress: "10.1.3.255"}, {IPAddress: "10.1.4.0"}, {IPAddress: "10.1.7.254"}, {SubnetID: plain.Subnets[0].ID}, {SubnetID: plain.Subnets[2].ID},
	} {
		made, err := ports.Create(t.Context(), kit.API, ports.CreateOpts{NetworkID: plain.ID, ProjectID: kit.Project, FixedIPs: []ports.IP{fixed}}).Extract()
		kit.Check(t, err)
		t.Cleanup(func() { kit.Check(t, ports.Delete(context.Background(), kit.API, made.ID).Err) })
	}
	routed := routedNetwork(t)
	kit.External(t)
	host.AwaitIdle(t)

	byID := cmpopts.SortSlices(func(a, b neutron.Port) bool { return a.ID < b.ID })
	for _, name := range []string{host.Name, "unknown"} {
		server := serverOf(t, name)
		pieces := server.(neutron.PiecewiseDHCPServer)
		for _, id := range []neutron.ID{neutron.ID(plain.ID), neutron.ID(routed.ID)} {
			// The DHCP port may still be changing.
			kit.Await(t, "a network's pieces equal the whole", func() error {
				whole, err := server.Network(t.Context(), id)
				kit.Check(t, err)
				pieced, err := pieces.NetworkInPieces(t.Context(), id)
				kit.Check(t, err)
				return kit.Expect(cmp.Diff(whole, pieced, byID, segmentsOfRouted, cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{})), "")
			})
		}
		if _, err := pieces.NetworkInPieces(t.Context(), "99999999-9999-4999-8999-999999999999"); !errors.Is(err, neutron.ErrNotFound) {
			t.Errorf("a network that is gone gives %v", err)
		}
		enabled, err := pieces.AgentEnabled(t.Context())
		kit.Check(t, errors.Join(err, kit.Expect(enabled, name == host.Name)))
	}

	server := serverOf(t, host.Name)
	expectScheduled := func(want ...neutron.ID) {
		t.Helper()
		got, err := server.(neutron.PiecewiseDHCPServer).ScheduledNetworks(t.Context())
		kit.Check(t, err)
		slices.Sort(got)
		slices.Sort(want)
		kit.Check(t, kit.Expect(cmp.Diff(want, got), ""))
	}
	expectScheduled(neutron.ID(plain.ID), neutron.ID(routed.ID))
	// A port that a listing has left is used again, on whatever kind of network, and released.
	for _, network := range []string{plain.ID, routed.ID, kit.External(t)} {
		left, err := ports.Create(t.Context(), kit.API, ports.CreateOpts{
			NetworkID: network, ProjectID: kit.Project, FixedIPs: []ports.IP{}, Name: "netagent-listing",
			DeviceID: neutron.ReservedDHCPPort, DeviceOwner: neutron.OwnerDHCP,
		}).Extract()
		kit.Check(t, err)
		sql(t, "update ports set project_id = '' where id = '%s'", left.ID)
		expectScheduled(neutron.ID(plain.ID), neutron.ID(routed.ID))
		kit.Check(t, kit.Expect(sql(t, "select count(*) from ports where id = '%s'", left.ID), "0"))
	}
	host.Stop(t)
	kit.Check(t, agents.RemoveDHCPNetwork(t.Context(), kit.API, host.AgentID(t, "DHCP agent"), plain.ID).Err)
	expectScheduled(neutron.ID(routed.ID))
	kit.Check(t, kit.Expect(sql(t, "select network_id from ports where device_id = '%s'", neutron.ReservedDHCPPort), plain.ID))
}

// segmentsOfRouted leaves out the segments of other networks, which only Zed tells.
var segmentsOfRouted = cmpopts.AcyclicTransformer("routed", func(n neutron.Network) neutron.Network {
	if !slices.ContainsFunc(slices.Concat(n.Subnets, n.NonLocalSubnets), func(s neutron.Subnet) bool { return s.SegmentID != "" }) {
		n.Segments = nil
	}
	return n
})
