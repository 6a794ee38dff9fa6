package rpc

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

var alike = cmp.Options{cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}), cmpopts.EquateEmpty()}

func sampleRouter() json.RawMessage { return parse[[]json.RawMessage](sample("sync_routers"))[0] }

func TestOneBadRouterHarmsNoOther(t *testing.T) {
	good := edit(sampleRouter(), "id", quote(idA))
	for _, test := range []struct{ path, value, cause string }{
		{"ha", `"yes"`, "ha"},
		{"ha_vr_id", `256`, "VRID"},
		{"_ha_interface", string(parse[map[string]json.RawMessage](good)["gw_port"]), "VRID 0"},
		{"gw_port", `7`, "gw_port"},
		{"gw_port.id", `"../../etc/passwd"`, "not a UUID"},
		{"gw_port.network_id", ``, "id is missing"},
		{"gw_port.mac_address", `null`, "MAC"},
		{"gw_port.mtu", `65536`, "MTU"},
		{"gw_port.mtu", `-1`, "MTU"},
		{"gw_port.subnets", `[]`, "subnet of"},
		{"gw_port.subnets.0.cidr", `null`, "missing"},
		{"gw_port.subnets.0.gateway_ip", `"10.0.0.1"`, "families"},
		{"gw_port.subnets.0.ipv6_ra_mode", `"x\n"`, "mode"},
		{"gw_port.fixed_ips.0.ip_address", `"fe80::1%eth0"`, "zone"},
		{"gw_port.fixed_ips.0.ip_address", `"::ffff:10.0.0.1"`, "mapped"},
		{"gw_port.fixed_ips.0.ip_address", `"10.0.0.1"`, "families"},
		{"gw_port.fixed_ips.1.prefixlen", `33`, "prefix length"},
		{"_interfaces.1.fixed_ips.0.ip_address", `"10.0.0.1 -j ACCEPT"`, "_interfaces"},
		{"_floatingips.0.fixed_ip_address", `"2001:db8::1"`, "floating IP"},
		{"_pf_floatingips.0.floating_ip_address", `"2001:db8::1"`, "no IPv4"},
	} {
		bad := edit(edit(good, "id", quote(idB)), test.path, test.value)
		batch, err := newDecoder(nil).routers(list(bad, good), []neutron.ID{idA, idB})
		if err != nil || len(batch.Items) != 1 || batch.Items[0].ID != idA || !strings.Contains(fmt.Sprint(batch.Invalid[idB]), test.cause) {
			t.Errorf("%s = %.40s gave %d routers, %v, %v", test.path, test.value, len(batch.Items), batch.Invalid, err)
		}
	}
	batch, err := newDecoder(nil).routers(list(edit(good, "id", `"x"`), good), []neutron.ID{idA, idB})
	if err != nil || len(batch.Items) != 1 || len(batch.Invalid) != 1 || batch.Invalid[idB] == nil {
		t.Errorf("a router without an id gave %v, %v: the missing one would be deleted", batch.Invalid, err)
	}
}

func TestTheServersOrderMakesNoOtherRouter(t *testing.T) {
	lists := parse[map[string]json.RawMessage](sampleRouter())
	for _, key := range []string{"_interfaces", "_floatingips", "_pf_floatingips"} {
		item := parse[[]json.RawMessage](lists[key])[0]
		a, b := edit(item, "id", quote(idA)), edit(item, "id", quote(idB))
		with := func(items ...json.RawMessage) neutron.Router {
			return must(newDecoder(nil).router(edit(sampleRouter(), key, string(list(items...)))))
		}
		if diff := cmp.Diff(with(a, b), with(b, a), alike); diff != "" {
			t.Errorf("%s:\n%s", key, diff)
		}
	}
}

func TestRouterDefaults(t *testing.T) {
	d, log := loggingDecoder()
	got := must(d.router([]byte(`{"id":"AAAAAAAA-AAAA-4AAA-8AAA-AAAAAAAAAAAA","ha":true,"ha_vr_id":null,"external_gateway_info":null,
		"gw_port":null,"_ha_interface":{},"routes":[{"destination":"10.1.2.3/8","nexthop":"10.0.0.2"},{"destination":"::/0","nexthop":"10.0.0.2"}]}`)))
	want := neutron.Router{ID: idA, HA: true, EnableSNAT: true, Routes: []neutron.Route{{Destination: netip.MustParsePrefix("10.0.0.0/8"), NextHop: netip.MustParseAddr("10.0.0.2")}}}
	if diff := cmp.Diff(want, got, alike); diff != "" {
		t.Error(diff)
	}
	log.Want(t, 1, "different families")

	own := must(d.router(edit(edit(sampleRouter(), "_floatingips.0.qos_policy_id", quote(idB)), "enable_snat", "false")))
	if own.FloatingIPs[0].QoSPolicyID != idB || own.EnableSNAT {
		t.Errorf("got the policy %s and SNAT %t", own.FloatingIPs[0].QoSPolicyID, own.EnableSNAT)
	}
}

func TestOneBadNetworkHarmsNoOther(t *testing.T) {
	good := sample("get_network_info")
	for _, test := range []struct{ path, value, cause string }{
		{"admin_state_up", ``, "missing"},
		{"mtu", `67`, "MTU"},
		{"mtu", `[[1]]`, "mtu"},
		{"ports", ``, "missing"},
		{"ports", `null`, "ports"},
		{"ports", `{"a":[{}]}`, "ports"},
		{"subnets", `null`, "missing"},
		{"subnets.0.id", `"a,b"`, "not a UUID"},
		{"subnets.0.cidr", `"10.0.0.0/33"`, "subnets"},
		{"non_local_subnets", `[{}]`, "id is missing"},
		{"segments", `[{"id":` + quote(idA) + `,"segmentation_id":-1}]`, "negative"},
	} {
		bad := edit(edit(good, "id", quote(idB)), test.path, test.value)
		batch, err := newDecoder(nil).networks(list(bad, good))
		if err != nil || len(batch.Items) != 1 || len(batch.Items[0].Ports) == 0 || !strings.Contains(fmt.Sprint(batch.Invalid[idB]), test.cause) {
			t.Errorf("%s = %s gave %d networks, %v, %v", test.path, test.value, len(batch.Items), batch.Invalid, err)
		}
	}
}

func TestBadPartsOfANetworkAreSkipped(t *testing.T) {
	good := sample("get_network_info")
	dropPort := func(n *neutron.Network) { n.Ports = n.Ports[1:] }
	for _, test := range []struct {
		path, value string
		change      func(*neutron.Network)
	}{
		{"ports.0", `[1,{}]`, dropPort},
		{"ports.0.id", `"x"`, dropPort},
		{"ports.0.mac_address", `"fa:16:3e:00:00:01,id:*"`, dropPort},
		{"ports.0.network_id", quote(idB), dropPort},
		{"ports.0.fixed_ips.0.ip_address", `"2001:db8::1"`, dropPort},
		{"ports.0.extra_dhcp_opts", `[{"opt_name":7},{"opt_name":"mtu","opt_value":"9"}]`, func(n *neutron.Network) {
			n.Ports[0].ExtraDHCPOptions = []neutron.DHCPOption{{Name: "mtu", Value: "9", IPVersion: 4}}
		}},
		{"ports.0.allowed_address_pairs", `[{"ip_address":"fe80::1%x"},{"ip_address":"10.0.0.7"}]`, func(n *neutron.Network) {
			n.Ports[0].AllowedAddressPairs = []neutron.AddressPair{{Prefix: netip.MustParsePrefix("10.0.0.7/32"), MAC: n.Ports[0].MAC}}
		}},
		{"ports.0.dns_assignment", `7`, func(n *neutron.Network) { n.Ports[0].DNSAssignments = nil }},
		{"subnets.0.dns_nameservers", `["ns.example","10.0.0.53"]`, func(*neutron.Network) {}},
		{"subnets.0.dns_nameservers", `["2001:db8::53","10.0.0.53"]`, func(*neutron.Network) {}},
		{"subnets.0.host_routes.0.nexthop", `"::1"`, func(n *neutron.Network) { n.Subnets[0].HostRoutes = nil }},
	} {
		d, log := loggingDecoder()
		want := must(d.network(newStream(good)))
		test.change(&want)
		for range 2 {
			got, err := d.network(newStream(edit(good, test.path, test.value)))
			if diff := cmp.Diff(want, got, alike); err != nil || diff != "" {
				t.Errorf("%s = %s: %v %s", test.path, test.value, err, diff)
			}
		}
		log.Want(t, 1, "skipped")
	}
}

func TestEitherNameOfTheProject(t *testing.T) {
	for _, key := range []string{"tenant_id", "project_id"} {
		n := must(newDecoder(nil).network(newStream(edit(edit(sample("get_network_info"), key, ""), "ports.0."+key, ""))))
		if want := strings.Repeat("a", 32); n.ProjectID != want || n.Ports[0].ProjectID != want {
			t.Errorf("without %s, the projects are %q and %q", key, n.ProjectID, n.Ports[0].ProjectID)
		}
	}
}

func TestObjects(t *testing.T) {
	const common = `{"id":"` + idA + `","floatingip_id":"` + idA + `","router_id":"` + idA + `","floating_ip_address":"203.0.113.5",` +
		`"internal_ip_address":"10.0.0.5","protocol":"tcp","port":21,"helper":"ftp","external_port":80,"internal_port":8080}`
	forwarding := func(text json.RawMessage) (string, error) {
		f, err := parse[wirePortForwarding](text).convert()
		return fmt.Sprint(f.Protocol, f.ExternalPorts, f.InternalPorts), err
	}
	helper := func(text json.RawMessage) (string, error) {
		h, err := parse[wireConntrackHelper](text).convert()
		return h.Helper, err
	}
	for _, test := range []struct {
		decode            func(json.RawMessage) (string, error)
		path, value, want string
	}{
		{forwarding, "external_port_range", `null`, "6 {80 80} {8080 8080}"},
		{forwarding, "external_port_range", `"80:89"`, "6 {80 89} {8080 8080}"},
		{forwarding, "external_port_range", `81`, "6 {81 81} {8080 8080}"},
		{forwarding, "protocol", `"132"`, "132 {80 80} {8080 8080}"},
		{forwarding, "internal_port_range", `"80:89"`, ""},
		{forwarding, "external_port_range", `"89:80"`, ""},
		{forwarding, "external_port", `65536`, ""},
		{forwarding, "protocol", `"tcp -j ACCEPT"`, ""},
		{helper, "helper", `"Q.931"`, "Q.931"},
		{helper, "helper", `"ftp\n"`, ""},
		{helper, "helper", `"--notrack"`, ""},
		{helper, "port", `0`, ""},
	} {
		got, err := test.decode(edit([]byte(common), test.path, test.value))
		if (err != nil) != (test.want == "") || err == nil && got != test.want {
			t.Errorf("%s = %s gave %s, %v", test.path, test.value, got, err)
		}
	}

	wrap := func(data json.RawMessage) json.RawMessage {
		return must(json.Marshal(wireObject[json.RawMessage]{"ConntrackHelper", data}))
	}
	d, log := loggingDecoder()
	answer := list(wrap(edit([]byte(common), "port", `"x"`)), wrap([]byte(common)))
	if helpers, err := decodeObjects(d, conntrackHelperType, answer, wireConntrackHelper.convert); err != nil || len(helpers) != 1 {
		t.Errorf("got %v, %v", helpers, err)
	}
	log.Want(t, 1, "ConntrackHelper "+string(idA))
}

// noticeHandlers returns each method that the server can invoke, but agent_updated.
func noticeHandlers(notify func(neutron.Notice)) map[string]rpcclient.Handler {
	endpoints := map[string]rpcclient.Endpoint{"l3": l3Endpoint(notify, nil), "dhcp": dhcpEndpoint(newDecoder(nil), notify, nil)}
	for _, s := range slices.Concat(portSubscriptions(), extensionSubscriptions([]string{"port_forwarding", "fip_qos"})) {
		endpoints[s.kind.name] = s.endpoint(notify)
	}
	handlers := make(map[string]rpcclient.Handler)
	for prefix, endpoint := range endpoints {
		for name, handler := range endpoint.Methods {
			if handler != nil {
				handlers[prefix+" "+name] = handler
			}
		}
	}
	return handlers
}

func TestNoticesNeedTheirIDs(t *testing.T) {
	var notices []neutron.Notice
	handlers := noticeHandlers(func(n neutron.Notice) { notices = append(notices, n) })
	for name, handler := range handlers {
		for _, args := range []string{
			`{"resource_list":[{}]}`,
			`{"payload":{"network":{"id":"..","admin_state_up":true},"network_id":"..","router_id":"..","port":{}},"routers":[".."],"router_id":"..","ext_net_id":"..","resource_list":7}`,
		} {
			if _, err := handler([]byte(args)); err == nil || len(notices) != 0 {
				t.Fatalf("%s took %s: %v", name, args, notices)
			}
		}
	}
	must(handlers["l3 routers_updated"]([]byte(`{"routers":[{"id":` + quote(idA) + `},` + quote(idB) + `]}`)))
	must(handlers["l3 fipnamespace_delete_on_ext_net"]([]byte(`{"ext_net_id":` + quote(idA) + `}`)))
	want := []neutron.Notice{neutron.RoutersChanged{IDs: []neutron.ID{idA, idB}}, neutron.ExternalNetworkUnused{ID: idA}}
	if fmt.Sprintf("%#v", notices) != fmt.Sprintf("%#v", want) {
		t.Errorf("got %#v", notices)
	}
	if got := extensionSubscriptions([]string{"ndp_proxy"}); len(got) != 1 || got[0].kind != ndpProxyType {
		t.Errorf("one extension subscribes to %v", got)
	}
}

func drawNetwork(t *rapid.T) neutron.Network {
	id := func() neutron.ID { return neutron.ID(fmt.Sprintf("%08x", rapid.Uint32().Draw(t, "id"))) + idA[8:] }
	address := func(ipv6 bool) netip.Addr {
		low := rapid.Byte().Draw(t, "address")
		if ipv6 {
			return netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 15: low})
		}
		return netip.AddrFrom4([4]byte{10, 0, 0, low})
	}
	text := func() string { return rapid.String().Draw(t, "text") }
	n := neutron.Network{ID: id(), ProjectID: text(), AdminStateUp: rapid.Bool().Draw(t, "up"), MTU: rapid.IntRange(68, 9000).Draw(t, "mtu"), Ports: []neutron.Port{}}
	n.Segments = []neutron.Segment{{ID: id(), SegmentationID: 7, Hosts: []string{text()}}}
	for i, subnetID := range []neutron.ID{idA, idB} {
		ipv6 := i == 1
		cidr := must(address(ipv6).Prefix(24))
		subnet := neutron.Subnet{ID: subnetID, CIDR: cidr, DNSNameservers: []netip.Addr{address(ipv6)}, HostRoutes: []neutron.Route{{Destination: cidr, NextHop: address(ipv6)}}}
		if rapid.Bool().Draw(t, "gateway") {
			subnet.GatewayIP, subnet.SegmentID = address(ipv6), id()
		}
		n.Subnets = append(n.Subnets, subnet)
		for range rapid.IntRange(0, 3).Draw(t, "ports") {
			mac, pair := neutron.MAC{0xfa, 5: rapid.Byte().Draw(t, "mac")}, address(ipv6)
			n.Ports = append(n.Ports, neutron.Port{
				ID: id(), NetworkID: n.ID, MAC: mac, DeviceID: text(), BindingHost: text(), FixedIPs: []neutron.FixedIP{{SubnetID: subnetID, Address: address(ipv6)}},
				ExtraDHCPOptions:    []neutron.DHCPOption{{Name: "x" + text(), Value: text(), IPVersion: 6}},
				DNSAssignments:      []neutron.DNSAssignment{{Address: address(ipv6), Hostname: text(), FQDN: text()}},
				AllowedAddressPairs: []neutron.AddressPair{{Prefix: netip.PrefixFrom(pair, rapid.IntRange(0, pair.BitLen()).Draw(t, "bits")), MAC: mac}},
			})
		}
	}
	return n
}

// Saved state relies on the first; the second shows that validation changes nothing in a sound network.
func TestNetworkRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := drawNetwork(t)
		text := must(json.Marshal(want))
		for _, got := range []neutron.Network{parse[neutron.Network](text), must(newDecoder(nil).network(newStream(text)))} {
			if diff := cmp.Diff(want, got, alike); diff != "" {
				t.Fatal(diff)
			}
		}
	})
}

func FuzzAnswers(f *testing.F) {
	f.Add([]byte(sample("get_active_networks_info")))
	f.Add([]byte(sample("sync_routers")))
	f.Add([]byte(sample("bulk_pull")))
	f.Add([]byte(`[{"ports":[{"id":}]}]`))
	f.Fuzz(func(t *testing.T, text []byte) {
		d := newDecoder(nil)
		networks, _ := d.networks(text)
		for _, n := range networks.Items {
			if diff := cmp.Diff(n, parse[neutron.Network](must(json.Marshal(n))), alike); diff != "" || len(n.ID) != 36 {
				t.Errorf("network %q: %s", n.ID, diff)
			}
		}
		routers, _ := d.routers(text, nil)
		for _, r := range routers.Items {
			for _, port := range r.Interfaces {
				for _, fixed := range port.FixedIPs {
					if !netip.PrefixFrom(fixed.Address, fixed.PrefixLen).IsValid() || len(port.ID) != 36 {
						t.Errorf("accepted %+v", port)
					}
				}
			}
		}
		forwardings, _ := decodeObjects(d, portForwardingType, text, wirePortForwarding.convert)
		for _, forwarding := range forwardings {
			if ports := forwarding.ExternalPorts; ports.First == 0 || ports.First > ports.Last {
				t.Errorf("accepted %+v", forwarding)
			}
		}
	})
}

func FuzzNotices(f *testing.F) {
	for _, e := range transcript("2025.1") {
		if e.To != "" {
			f.Add([]byte(e.Args))
		}
	}
	f.Fuzz(func(t *testing.T, args []byte) {
		for _, handler := range noticeHandlers(func(n neutron.Notice) {
			text := must(json.Marshal(n))
			if id, named := parse[map[string]json.RawMessage](text)["ID"]; named && len(id) != len(quote(idA)) {
				t.Errorf("accepted %s", text)
			}
		}) {
			_, _ = handler(args)
		}
	})
}

func BenchmarkDecodeNetwork(b *testing.B) {
	network := sample("get_network_info")
	port := parse[struct{ Ports []json.RawMessage }](network).Ports[0]
	for _, count := range []int{1000, 10_000} {
		text := edit(network, "ports", string(list(slices.Repeat([]json.RawMessage{port}, count)...)))
		b.Run(fmt.Sprint(count, "ports"), func(b *testing.B) {
			b.SetBytes(int64(len(text)))
			b.ReportAllocs()
			for b.Loop() {
				if got := len(must(newDecoder(nil).network(newStream(text))).Ports); got != count {
					b.Fatalf("%d ports", got)
				}
			}
		})
	}
}
