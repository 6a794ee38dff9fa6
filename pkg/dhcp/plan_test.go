package dhcp

import (
	"fmt"
	"net/netip"
	"testing"

	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
)

func TestPlan(t *testing.T) {
	network := newNetwork("10.0.0.0/24", "10.0.1.0/24", "::/64", "2001:db8::/64")
	network.Subnets[0].GatewayIP = netip.Addr{}
	network.Subnets[1].GatewayIP = netip.MustParseAddr("192.0.2.1")
	network.Subnets[2].SubnetPoolID = "prefix_delegation"
	own := newPort(network, "10.0.0.2", "10.0.1.2", "::2", "2001:db8::2")
	interfaces := []dhcpInterface{{segment: segment{subnets: network.Subnets, port: &own}, device: "tap0"}}

	plan := Settings{}.planNamespace(&network, interfaces)
	equal(t, "the addresses", fmt.Sprint(plan.Links[0].Addresses), "[10.0.0.2/24 10.0.1.2/24 2001:db8::2/64]")
	equal(t, "the routes", fmt.Sprint(plan.Routes), "[{192.0.2.1/32 [] tap0 0} {0.0.0.0/0 [192.0.2.1] tap0 0} {::/0 [2001:db8::1] tap0 0}]")
	plan = Settings{GuestSettings: GuestSettings{ForceMetadata: true}}.planNamespace(&network, interfaces)
	equal(t, "the metadata addresses", fmt.Sprint(plan.Links[0].Addresses[3:]), "[169.254.169.254/32 fe80::a9fe:a9fe/128]")
}

func TestMetadataNetworkAnswersForItsRouter(t *testing.T) {
	for cidr, forRouter := range map[string]bool{"169.254.169.252/30": true, "10.0.0.0/24": false} {
		network := newNetwork(cidr)
		router := newPort(network)
		router.DeviceOwner = neutron.OwnerRouterInterface
		endpoint := Settings{GuestSettings: GuestSettings{MetadataNetwork: true}}.metadataEndpoint(store.View{Network: &network, ServicePorts: []neutron.Port{router}}, []dhcpInterface{{device: "tap0"}})
		equal(t, "naming the router", string(endpoint.RouterID) == router.DeviceID, forRouter)
		equal(t, "naming the network", endpoint.NetworkID == network.ID, !forRouter)
	}
}
