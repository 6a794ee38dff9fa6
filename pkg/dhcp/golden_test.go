package dhcp

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"testing"

	"netagent/pkg/internal/plantest"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
	"netagent/pkg/rpcclient"
)

const recordedHost = "host1"

// recording answers with the first result that a real server once gave to a method.
type recording string

func (r recording) Call(_ context.Context, request rpcclient.Request) (json.RawMessage, error) {
	text, err := os.ReadFile("../neutron/rpc/testdata/" + string(r) + ".jsonl")
	if err != nil {
		return nil, err
	}
	for line := range bytes.Lines(text) {
		var call struct {
			Method string
			Result json.RawMessage
		}
		if err := json.Unmarshal(line, &call); err != nil || call.Method == request.Method {
			return call.Result, err
		}
	}
	return nil, fmt.Errorf("no call of %s was recorded", request.Method)
}

// recordedNetwork has an IPv4 subnet, a SLAAC one and one without DHCP, a router, and a machine with a name and an option.
func recordedNetwork(t *testing.T, release recording) neutron.Network {
	batch, err := rpc.NewDHCPServer(release, recordedHost, nil).ActiveNetworks(t.Context())
	check(t, err)
	return batch.Items[slices.IndexFunc(batch.Items, func(n neutron.Network) bool { return len(n.Subnets) == 3 })]
}

func portOwnedBy(n *neutron.Network, owner string) *neutron.Port {
	return &n.Ports[slices.IndexFunc(n.Ports, func(p neutron.Port) bool { return p.DeviceOwner == owner })]
}

func withoutRouter(n *neutron.Network) {
	n.Ports = slices.DeleteFunc(n.Ports, func(p neutron.Port) bool { return p.IsRouterInterface() })
}

func withIPv6Mode(mode neutron.IPv6Mode) func(*neutron.Network) {
	return func(n *neutron.Network) { n.Subnets[1].IPv6AddressMode, n.Subnets[1].IPv6RAMode = mode, mode }
}

func withClientID(n *neutron.Network) {
	withIPv6Mode(neutron.DHCPv6Stateful)(n)
	machine := portOwnedBy(n, "compute:nova")
	machine.ExtraDHCPOptions = append(machine.ExtraDHCPOptions, neutron.DHCPOption{Name: "client-id", Value: "ff:01:02", IPVersion: 4})
}

func inDefaultDomain(n *neutron.Network) {
	for _, p := range n.Ports {
		for i, name := range p.DNSAssignments {
			p.DNSAssignments[i].FQDN = name.Hostname + ".openstacklocal."
		}
	}
}

// withSegments puts the third subnet, with DHCP, on a segment of its own.
func withSegments(local bool) func(*neutron.Network) {
	const first, second = "00000000-0000-4000-8000-000000000100", "00000000-0000-4000-8000-000000000200"
	return func(n *neutron.Network) {
		n.Segments = []neutron.Segment{{ID: first, SegmentationID: 100}, {ID: second, SegmentationID: 200}}
		n.Subnets[0].SegmentID, n.Subnets[1].SegmentID = first, first
		third := &n.Subnets[2]
		third.SegmentID, third.EnableDHCP, third.GatewayIP = second, true, third.CIDR.Addr().Next()
		if !local {
			n.Subnets, n.NonLocalSubnets = n.Subnets[:2], n.Subnets[2:]
			return
		}
		own := *portOwnedBy(n, neutron.OwnerDHCP)
		own.ID, own.DeviceID, own.MAC = second, own.DeviceID+"-200", neutron.MAC{0xfa, 0x16, 0x3e, 0, 2, 0}
		own.FixedIPs = []neutron.FixedIP{{SubnetID: third.ID, Address: third.GatewayIP.Next()}}
		n.Ports = append(n.Ports, own)
	}
}

func asMetadataNetwork(n *neutron.Network) {
	n.Subnets[2].CIDR = netip.MustParsePrefix("169.254.169.252/30")
}

func TestGoldenPlans(t *testing.T) {
	asRecorded := func(*neutron.Network) {}
	for name, kind := range map[string]struct {
		release  recording
		edit     func(*neutron.Network)
		settings GuestSettings
	}{
		"routed":           {"2025.1", asRecorded, GuestSettings{Domain: "lab.test"}},
		"routed-zed":       {"zed", asRecorded, GuestSettings{Domain: "lab.test"}},
		"default-domain":   {"2025.1", inDefaultDomain, GuestSettings{Domain: "openstacklocal"}},
		"isolated":         {"2025.1", withoutRouter, GuestSettings{Domain: "lab.test", IsolatedMetadata: true}},
		"forced-metadata":  {"2025.1", asRecorded, GuestSettings{Domain: "lab.test", ForceMetadata: true}},
		"metadata-network": {"2025.1", asMetadataNetwork, GuestSettings{Domain: "lab.test", IsolatedMetadata: true, MetadataNetwork: true}},
		"dhcpv6-stateful":  {"2025.1", withIPv6Mode(neutron.DHCPv6Stateful), GuestSettings{Domain: "lab.test"}},
		"dhcpv6-stateless": {"2025.1", withIPv6Mode(neutron.DHCPv6Stateless), GuestSettings{Domain: "lab.test"}},
		"client-id":        {"2025.1", withClientID, GuestSettings{Domain: "lab.test"}},
		"relayed-segment":  {"2025.1", withSegments(false), GuestSettings{Domain: "lab.test"}},
		"two-segments":     {"2025.1", withSegments(true), GuestSettings{Domain: "lab.test"}},
	} {
		t.Run(name, func(t *testing.T) {
			network := recordedNetwork(t, kind.release)
			kind.edit(&network)
			settings := withDefaults(Settings{GuestSettings: kind.settings}, "/var/lib/neutron")
			a := New(Options{HostName: recordedHost, Host: netutil.NewHost(netutil.Options{Driver: netutil.OpenVSwitch}), Logger: slog.Default(), Settings: settings})
			a.store.MergeSync(neutron.Batch[neutron.Network]{Items: []neutron.Network{network}}, a.store.BeginSync(), nil)
			v := a.store.View(network.ID)
			plan, interfaces := a.wanted(v)
			ports := a.store.Ports(network.ID)
			served := a.options.planServed(v, interfaces, ports)
			text := plantest.Text(&plan)
			if served.interfaces[0].model.ServesMetadata() {
				text += "metadata Namespace=" + string(plan.Namespace) + " " + plantest.Fields(a.options.metadataEndpoint(v, interfaces)) + "\n"
			}
			plantest.Golden(t, "testdata/plans/"+name+".golden", text+"\n"+a.options.Dnsmasq.Describe(dnsmasqInstance(served, ports)))
		})
	}
}
