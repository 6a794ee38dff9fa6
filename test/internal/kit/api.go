package kit

import (
	"context"
	"net/http"
	"net/netip"
	"testing"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/external"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/mtu"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/provider"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/networks"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/subnets"
	"github.com/gophercloud/gophercloud/v2/pagination"
)

// Project owns all that tests make.
const Project = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"

// MTU is that of tenant networks: not the default, and small enough for VXLAN.
const MTU = 1400

// API is the lab's neutron-server.
var API = &gophercloud.ServiceClient{
	ProviderClient: &gophercloud.ProviderClient{HTTPClient: http.Client{Transport: sealedTransport{}, Timeout: awaitTimeout}},
	Endpoint:       "http://198.51.100.1:9696/v2.0/",
}

// A connection of its own for each request, since tests restart the server.
type sealedTransport struct{}

func (sealedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	mustBeSealed()
	return (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
}

// All returns the items of a listing.
func All[T any](t testing.TB, pager pagination.Pager, extract func(pagination.Page) ([]T, error)) []T {
	t.Helper()
	pages, err := pager.AllPages(context.Background())
	Check(t, err)
	items, err := extract(pages)
	Check(t, err)
	return items
}

// undo deletes something when the test ends, unless it is gone already. A failed test leaves all for inspection.
func undo(t testing.TB, remove func(context.Context) error) {
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		if err := remove(context.Background()); err != nil && !gophercloud.ResponseCodeIs(err, http.StatusNotFound) {
			t.Errorf("clean up: %v", err)
		}
	})
}

// External returns the ID of the one external network, which all tests share. Outside is its gateway.
func External(t testing.TB) string {
	t.Helper()
	if found := All(t, networks.List(API, networks.ListOpts{Name: "external"}), networks.ExtractNetworks); len(found) > 0 {
		return found[0].ID
	}
	made, err := networks.Create(t.Context(), API, provider.CreateOptsExt{
		CreateOptsBuilder: external.CreateOptsExt{
			CreateOptsBuilder: networks.CreateOpts{Name: "external", ProjectID: Project}, External: new(true),
		},
		Segments: []provider.Segment{{NetworkType: "flat", PhysicalNetwork: "physnet"}},
	}).Extract()
	Check(t, err)
	network := Network{ID: made.ID}
	for _, prefix := range []netip.Prefix{netip.PrefixFrom(OutsideAddress, 24), netip.PrefixFrom(OutsideAddress6, 64)} {
		network.AddSubnet(t, subnets.CreateOpts{
			CIDR: prefix.Masked().String(), GatewayIP: new(prefix.Addr().String()), EnableDHCP: new(false),
		})
	}
	return made.ID
}

// Network is a tenant's network.
type Network struct {
	ID      string
	Subnets []*subnets.Subnet
}

// NewNetwork makes a network with a subnet for each prefix. IPv6 subnets use SLAAC.
func NewNetwork(t testing.TB, prefixes ...string) *Network {
	t.Helper()
	made, err := networks.Create(t.Context(), API, mtu.CreateOptsExt{
		CreateOptsBuilder: networks.CreateOpts{ProjectID: Project}, MTU: MTU,
	}).Extract()
	Check(t, err)
	undo(t, func(ctx context.Context) error { return networks.Delete(ctx, API, made.ID).Err })
	network := &Network{ID: made.ID}
	for _, prefix := range prefixes {
		options := subnets.CreateOpts{CIDR: prefix}
		if netip.MustParsePrefix(prefix).Addr().Is6() {
			options.IPv6RAMode, options.IPv6AddressMode = "slaac", "slaac"
		}
		network.AddSubnet(t, options)
	}
	return network
}

// AddSubnet fills in the network, project and IP version. A subnet with no CIDR is IPv6.
func (n *Network) AddSubnet(t testing.TB, options subnets.CreateOpts) *subnets.Subnet {
	t.Helper()
	options.NetworkID, options.ProjectID, options.IPVersion = n.ID, Project, gophercloud.IPv6
	if prefix, err := netip.ParsePrefix(options.CIDR); err == nil && prefix.Addr().Is4() {
		options.IPVersion = gophercloud.IPv4
	}
	subnet, err := subnets.Create(t.Context(), API, options).Extract()
	Check(t, err)
	n.Subnets = append(n.Subnets, subnet)
	return subnet
}

// Gateway is the router's address on the first subnet.
func (n *Network) Gateway() netip.Addr { return netip.MustParseAddr(n.Subnets[0].GatewayIP) }
