package directory

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func id(start string) neutron.ID {
	return neutron.ID(start + "00000000-0000-4000-8000-000000000000"[len(start):])
}

// cloud is one role, the names and the server.
type cloud struct {
	inspect.Role
	neutron.DirectoryServer
	labels    map[neutron.ID]inspect.Label
	inventory inspect.Inventory
	// remote are the ports that only the server knows.
	remote []neutron.Port
}

func (c cloud) Inventory() inspect.Inventory { return c.inventory }

func (c cloud) Status() (status inspect.RoleStatus) {
	for _, router := range c.inventory.Routers {
		status.Resources = append(status.Resources, inspect.Resource{Kind: inspect.KindRouter, ID: router.ID})
	}
	return status
}

func (c cloud) SearchPorts(_ context.Context, search neutron.PortFilter) (found []neutron.Port, _ error) {
	for _, port := range c.remote {
		if search.Matches(&port) {
			found = append(found, port)
		}
	}
	return found, nil
}

func port(start, name, network, project, address string) *neutron.Port {
	return &neutron.Port{
		ID: id(start), Name: name, NetworkID: id(network), ProjectID: project, MAC: neutron.MAC{0xfa, 0, 0, 0, 0, start[1]},
		DeviceID: string(id("99" + start)), FixedIPs: []neutron.FixedIP{{Address: netip.MustParseAddr(address)}},
	}
}

func sample(serverUp bool) Directory {
	network := func(start string, ports ...*neutron.Port) inspect.Network {
		return inspect.Network{Network: &neutron.Network{ID: id(start)}, ListPorts: func() []*neutron.Port { return ports }}
	}
	elsewhere := neutron.RouterPort{Port: *port("c1", "", "a3", "red", "10.3.0.1"), Subnets: []neutron.Subnet{{CIDR: netip.MustParsePrefix("10.3.0.0/24")}}}
	c := cloud{
		labels: map[neutron.ID]inspect.Label{
			id("a1"): {Name: "private", ProjectID: "red"}, id("a2"): {Name: "private", ProjectID: "blue"}, id("a3"): {Name: "far", ProjectID: "red"},
			id("e1"): {Name: "edge", ProjectID: "red"}, id("e2"): {Name: string(id("e1")), ProjectID: "blue"},
		},
		inventory: inspect.Inventory{
			Routers: []*neutron.Router{
				{
					ID: id("e1"), Interfaces: []neutron.RouterPort{elsewhere},
					FloatingIPs:       []neutron.FloatingIP{{Address: netip.MustParseAddr("203.0.113.9"), FixedAddress: netip.MustParseAddr("10.3.0.9"), PortID: id("b9")}},
					PortForwardingIPs: []neutron.FloatingIP{{Address: netip.MustParseAddr("203.0.113.8")}},
				},
				{ID: id("e2")},
			},
			Networks: []inspect.Network{
				network("a1", port("b1", "web", "a1", "red", "10.0.0.5"), port("b2", "db", "a1", "red", "10.0.0.6"), port("db", "", "a1", "red", "10.0.0.7")),
				network("a2", port("b3", "web", "a2", "blue", "10.0.0.5"), port("b6", "mail", "a2", "blue", "10.0.0.9"), port("b4", "evil\x1b[2J\n", "a2", "blue", "10.0.0.6"), port("b5", "10.0.0.7", "a2", "blue", "10.0.0.8")),
			},
		},
		remote: []neutron.Port{*port("b9", "remote", "a3", "red", "10.3.0.9"), *port("b8", "mail", "a3", "red", "10.3.0.8")},
	}
	return Directory{
		Roles: func() []inspect.Role { return []inspect.Role{c} },
		Label: func(id neutron.ID) inspect.Label { return c.labels[id] },
		Server: func() neutron.DirectoryServer {
			if !serverUp {
				return nil
			}
			return c
		},
	}
}

func TestEveryWayToNameLeadsToOneThing(t *testing.T) {
	for _, c := range []struct {
		query inspect.Query
		want  string
	}{
		{inspect.Query{Text: "edge"}, "e1"},
		{inspect.Query{Text: " EDGE "}, "e1"},
		{inspect.Query{Text: "E2"}, "e2"},
		{inspect.Query{Text: string(id("e1"))}, "e1"}, // another router has this as its name
		{inspect.Query{Text: "qrouter-" + string(id("e1"))}, "e1"},
		{inspect.Query{Text: "snat-" + string(id("e2"))}, "e2"},
		{inspect.Query{Text: "qdhcp-" + string(id("a2"))}, "a2"},
		{inspect.Query{Text: "private", Project: "bl"}, "a2"},
		{inspect.Query{Text: "far"}, "a3"},
		{inspect.Query{Text: "web", Project: "red"}, "b1"},
		{inspect.Query{Text: "10.0.0.5", Network: "a2"}, "b3"},
		{inspect.Query{Text: "10.0.0.5", Network: "private", Project: "red"}, "b1"},
		{inspect.Query{Text: "db"}, "b2"},       // another port's ID starts so
		{inspect.Query{Text: "10.0.0.7"}, "db"}, // another port has this as its name
		{inspect.Query{Text: string(id("99b3"))}, "b3"},
		{inspect.Query{Text: id("b3").Device("tap")}, "b3"},
		{inspect.Query{Text: "fa:00:00:00:00:34"}, "b4"},
		{inspect.Query{Text: "203.0.113.9"}, "b9"},
		{inspect.Query{Text: "203.0.113.8"}, "e1"},
		{inspect.Query{Text: "remote"}, "b9"},
		{inspect.Query{Text: "10.3.0.9"}, "b9"},
		{inspect.Query{Text: string(id("99b9"))}, "b9"},
		{inspect.Query{Text: "10.3.0.10"}, ""},
		{inspect.Query{Text: "edge", Kinds: []string{inspect.KindNetwork}}, ""},
		{inspect.Query{Text: "edge", Project: "blue"}, ""},
		{inspect.Query{Text: "edge", Network: "private"}, ""},
		{inspect.Query{Text: "web", Network: "nowhere"}, ""},
	} {
		got, err := sample(true).Resolve(t.Context(), c.query)
		if c.want == "" && !errors.Is(err, inspect.ErrNotFound) || c.want != "" && (err != nil || got.ID != id(c.want)) {
			t.Errorf("%+v gives %s, %v; want %q", c.query, got.ID, err, c.want)
		}
	}
}

func TestTwoOfOneNameAreListedAsText(t *testing.T) {
	for text, want := range map[string]string{"web": "fits 2 ports", "mail": "fits 2 ports", "private": "fits 2 networks", "e": "fits 2 routers", "10.0.0.6": `"evil�[2J�"`} {
		_, err := sample(true).Resolve(t.Context(), inspect.Query{Text: text})
		if !errors.Is(err, inspect.ErrAmbiguous) || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "of project blue") ||
			strings.Count(err.Error(), "\n") != 2 {
			t.Errorf("%q gives %v", text, err)
		}
	}
}

func TestWithoutTheServerARoutersGuestIsKnownByItsAddress(t *testing.T) {
	got, err := sample(false).Resolve(t.Context(), inspect.Query{Text: "10.3.0.10"})
	if err != nil || got.NetworkID != id("a3") || got.String() != "10.3.0.10" {
		t.Errorf("got %+v, %v", got, err)
	}
	_, err = sample(false).Resolve(t.Context(), inspect.Query{Text: "remote"})
	if !errors.Is(err, inspect.ErrNotFound) || !strings.Contains(err.Error(), "without the server") {
		t.Errorf("got %v", err)
	}
}
