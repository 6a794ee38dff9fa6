package standalone

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

var quiet = slog.New(slog.DiscardHandler)

func noFiles(string) ([]byte, error) { return nil, os.ErrNotExist }

var sample = string(must(os.ReadFile("../../../../etc/topology.yaml")))

// small has one resource a line, so that a case can name a line.
const small = `networks:
- {name: public, router:external: true}
- {name: private}
subnets:
- {name: out, network: public, cidr: 203.0.113.0/24, enable_dhcp: false}
- {name: in, network: private, cidr: 10.0.0.0/24}
ports:
- {name: web, network: private, mac_address: "fa:16:3e:00:00:10", fixed_ips: [{ip_address: 10.0.0.10}]}
- {name: db, network: private}
routers:
- {name: router, external_gateway_info: {network: public}, interfaces: [{subnet: in}]}
floatingips:
- {floating_network: public, floating_ip_address: 203.0.113.10, port: web}
`

func edited(t *testing.T, old, replacement string) string {
	t.Helper()
	if !strings.Contains(small, old) {
		t.Fatalf("no %q to replace", old)
	}
	return strings.Replace(small, old, replacement, 1)
}

func built(t rapid.TB, text string, former choices) *topology {
	t.Helper()
	c, fault := build([]byte(text), surroundings{dnsDomain: "cloud.test", former: former})
	if fault != nil {
		t.Fatalf("%v", fault)
	}
	return c
}

func save(path, text string) string { return must(path, os.WriteFile(path, []byte(text), 0o600)) }

func open(t *testing.T, text string) *Server {
	return must(Open(Options{Path: save(filepath.Join(t.TempDir(), "cloud.yaml"), text), DNSDomain: "cloud.test", Logger: quiet}))
}

func addresses(c *topology) map[string]string {
	all := map[string]string{}
	for _, network := range c.wiring {
		for _, port := range network.Ports {
			all[port.Name+" "+port.Owner] += fmt.Sprint(port.Addresses)
		}
	}
	return all
}

func TestSample(t *testing.T) {
	s, ctx := open(t, sample), t.Context()
	for _, network := range s.current().wiring {
		if !strings.Contains(sample, ": "+network.Bridge+".") {
			t.Errorf("the sample's comments do not name %s", network.Bridge)
		}
	}
	router := must(s.Routers(ctx, must(s.RouterIDs(ctx)))).Items[0]
	gateway, inner, floating := router.GatewayPort, router.Interfaces[0], router.FloatingIPs[0]
	got := fmt.Sprint(router.EnableSNAT, gateway.FixedIPs[0].Address, gateway.FixedIPs[0].PrefixLen, gateway.Subnets[0].GatewayIP,
		inner.FixedIPs[0].Address, inner.MTU, inner.AdminStateUp, floating.Address, floating.FixedAddress)
	if want := "true 203.0.113.2 24 203.0.113.1 10.0.0.1 1500 true 203.0.113.10 10.0.0.10"; got != want {
		t.Errorf("router: got %s, want %s", got, want)
	}

	interfaces := must(s.Ports(ctx, neutron.PortFilter{DeviceID: string(router.ID), DeviceOwners: []string{neutron.OwnerRouterInterface}}))
	web := must(s.Ports(ctx, neutron.PortFilter{NetworkIDs: []neutron.ID{interfaces[0].NetworkID}, Address: floating.FixedAddress}))
	if len(interfaces) != 1 || len(web) != 1 || web[0].ID != floating.PortID || web[0].DNSAssignments[0].FQDN != "web.cloud.test." {
		t.Errorf("found %v behind %v", web, interfaces)
	}

	claimed := must(s.CreateDHCPPort(ctx, neutron.DHCPPortRequest{NetworkID: inner.NetworkID, DeviceID: "ours"}))
	deviceID := func() string { return findPort(new(must(s.Network(ctx, inner.NetworkID))), claimed.ID).DeviceID }
	must(s.Reload())
	if claimed.FixedIPs[0].Address.String() != "10.0.0.254" || deviceID() != "ours" {
		t.Errorf("the DHCP port is %v, and later has the device_id %q", claimed, deviceID())
	}
	if err := s.ReleaseDHCPPort(ctx, inner.NetworkID, "ours"); err != nil || deviceID() != neutron.ReservedDHCPPort {
		t.Errorf("after a release: %v, %q", err, deviceID())
	}
	if _, err := s.Network(ctx, router.ID); !errors.Is(err, neutron.ErrNotFound) {
		t.Errorf("an unknown network: %v", err)
	}
}

// A change here would rebuild and renumber every user's topology on an upgrade.
func TestAFileGivesWhatItGaveTheReleasedBuild(t *testing.T) {
	var got strings.Builder
	for _, network := range built(t, string(must(os.ReadFile("testdata/released.yaml"))), nil).wiring {
		fmt.Fprintf(&got, "%s bridge %s, ID %s\n", network.Name, network.Bridge, network.ID)
		for _, port := range network.Ports {
			fmt.Fprintf(&got, "%s/%s %s %s %s\n", network.Name, port.Name, port.MAC, port.Addresses, port.Owner)
		}
	}
	if want := string(must(os.ReadFile("testdata/released.txt"))); got.String() != want {
		t.Errorf("got:\n%s\nwant:\n%s", &got, want)
	}
}

func TestSpellingChangesNothing(t *testing.T) {
	replace := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(sample) }
	for name, text := range map[string]string{
		"CRLF":             replace("\n", "\r\n"),
		"CR":               replace("\n", "\r"),
		"BOM":              "\ufeff" + sample,
		"UTF-16":           must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)),
		"trailing space":   replace("\n", " \t\u00a0\n"),
		"empty lines":      replace("\n", "\n\n\t\n"),
		"no last newline":  strings.TrimSpace(sample),
		"letter case":      replace("true", "tRUE", "false", "No", "fa:16:3e", "FA:16:3E"),
		"quotes":           replace("true", `"true"`, "1500", "'1500'"),
		"document markers": "---\n" + sample + "---\n",
		"_id":              replace("network: private", "network_id: 00000002-0000-4000-8000-000000000000", "port: web", "port_id: web"),
		"aliases":          replace("name: web\n    network: private", "name: web\n    <<: &guest {network: private}", "name: db\n    network: private", "name: db\n    <<: *guest"),
	} {
		if got, fault := build([]byte(text), surroundings{dnsDomain: "cloud.test", include: noFiles}); !reflect.DeepEqual(got, built(t, sample, nil)) {
			t.Errorf("%s gives another result: %v", name, fault)
		}
	}
}

func TestUserDataKeepsItsSpaces(t *testing.T) {
	const want = "#!/bin/sh\ncat <<END\n-- \n \nnote:\u00a0a\t\n\n  user_data: b \nEND\n"
	indented := "    " + strings.ReplaceAll(strings.TrimSuffix(want, "\n"), "\n", "\n    ") + "\n"
	for name, text := range map[string]string{
		"plain":              "- user_data: |\n" + indented,
		"CRLF":               strings.ReplaceAll("- user_data: |\n"+indented, "\n", "\r\n"),
		"anchor and quotes":  "- name: a\n  'user_data': &script | # a comment\t\n" + indented,
		"a comment after it": "- user_data: |\n" + indented + "   # a note\n      \t\n  name: a\n",
		"stated indentation": "- user_data: |2\n" + indented,
		"spaces around it":   "- user_data: | \t\n" + indented + "\t\n  name: a\t\n      \t\n",
	} {
		var c checker
		var ports []struct {
			UserData string `yaml:"user_data"`
		}
		if root := c.parseYAML([]byte(text)); c.fault != nil {
			t.Errorf("%s: %v", name, c.fault)
		} else if err := root.Decode(&ports); err != nil || ports[0].UserData != want {
			t.Errorf("%s: got %q, %v", name, ports, err)
		}
	}
}

func TestStatedIndentationHoldsBelowADeeperFirstLine(t *testing.T) {
	var c checker
	root := c.parseYAML([]byte("user_data: |2\n    a\n  b \n"))
	if c.fault != nil || root.Content[1].Value != "  a\nb \n" {
		t.Errorf("got %+v, %v", root, c.fault)
	}
}

func TestAValueKeepsItsNoBreakSpaces(t *testing.T) {
	ports := built(t, edited(t, "name: db,", "name: d\u00a0b, extra_dhcp_opts: [{opt_name: 67, opt_value: 'a\u00a0b'}],"), nil)
	private := ports.wiring[1]
	got := private.Ports[1].Name + findPort(ports.networks[private.ID], deriveID("port", "d\u00a0b")).ExtraDHCPOptions[0].Value
	if got != "d\u00a0ba\u00a0b" {
		t.Errorf("got %q", got)
	}
}

func TestAFloatingIPGoesToTheNamedRouterOrTheGatewayOrTheFirst(t *testing.T) {
	const router = "- {name: %s, external_gateway_info: {network: public}, interfaces: [{subnet: in, ip_address: 10.0.0.%d}]}\n"
	for _, c := range []struct {
		second      int
		named, want string
	}{{1, "", "b"}, {3, "", "a"}, {1, "c", "c"}, {1, "apart", ""}} {
		text, _, _ := strings.Cut(small, "- {name: router")
		text += fmt.Sprintf(router+router+router, "a", 2, "b", c.second, "c", 4) + "- {name: apart, external_gateway_info: {network: public}}\n" +
			"floatingips:\n- {floating_network: public, port: web, router: " + c.named + " }"
		got, fault := build([]byte(text), surroundings{})
		if (fault != nil) != (c.want == "") || fault == nil && len(got.routers[deriveID("router", c.want)].FloatingIPs) != 1 {
			t.Errorf("%+v: %v", c, fault)
		}
	}
}

func TestBadFilesAreRefusedWithLineAndCause(t *testing.T) {
	const id = "00000001-0000-4000-8000-00000000000"
	for _, c := range []struct{ old, replacement, want string }{
		{"{name: private}", "{name: private, mut: 1400}", `3: unknown key "mut" in a network`},
		{"routers:", "rooters:", `10: unknown key "rooters"`},
		{"routers:", "ports:", "10: ports is given twice"},
		{"{name: private}", "{name: public}", `3: there is a network "public" on line 2`},
		{"{name: private}", "{mtu: 1400}", "3: a network needs name"},
		{"{name: private}", "private", "3: expected a network"},
		{"{name: private}", "{name: [private]}", "3: name takes a single value"},
		{"{name: private}", "{name: private, mtu: 1e3}", `3: mtu: "1e3" is not a number`},
		{"{name: private}", "{name: *gone}", "3: not valid YAML"},
		{"- {name: private}", "\t- {name: private}", "3: not valid YAML: the line is indented with a tab"},
		{"networks:", "```yaml\nnetworks:", "1: not valid YAML: the line is a Markdown code fence"},
		{"{name: private}", "{name: priv\xe9}", "3: this line is not text in UTF-8"},
		{"{name: private}", "{name: private, id: " + id + "1}\n- {name: other, id: " + id + "2}", "4: this id and the one on line 3 both give the device name brq00000001-00"},
		{"{name: private}", "{name: private, id: " + id + "1}\n- {name: other, id: " + id + "1}", "4: the id " + id + "1 is used on line 3"},
		{"{name: private}", "{name: private, id: ../x}", `3: id: "../x" is not a UUID`},
		{"- {name: private}", "- name: private\n\u00a0\u00a0mtu: 1400", "4: this line has a no-break space"},
		{"- {name: private}", "-\u00a0{name: private}", "3: this line has a no-break space"},
		{"- {name: private}", "- name:\u00a0private", "3: this line has a no-break space"},
		{"- {name: private}", "- user_data: |\n    a:\n    \u00a0\u00a0b", "5: this line has a no-break space"},
		{"- {name: private}", "- user_data: |\n    a\f", "4: this line is not text"},
		{"{name: private}", "{name: pri\vvate}", "3: this line is not text"},
		{"networks:", "%TAG ! tag:a,2000:\n---\nnetworks:", "1: a topology takes no %TAG"},
		{"{name: private}", "{name: '" + strings.Repeat(" ", 4096) + "private'}", "3: name is longer than 4096 bytes"},
		{"false", "maybe", `5: enable_dhcp: "maybe" is neither`},
		{"in, network: private", "in, network: privat", `6: there is no network "privat"`},
		{"10.0.0.0/24", "10.0.0.1/24", "6: cidr: 10.0.0.1/24 has host bits set"},
		{"10.0.0.0/24", "127.0.0.0/24", "6: 127.0.0.0/24 overlaps unspecified, loopback"},
		{"10.0.0.0/24", "10.0.0.0/24, gateway_ip: 10.0.1.1", "6: the gateway_ip 10.0.1.1 is not a host address"},
		{"10.0.0.0/24", "10.0.0.0/24, gateway_ip: null", `11: the subnet "in" has no gateway_ip`},
		{"10.0.0.0/24", "10.0.0.0/24, ipv6_ra_mode: slaac", "6: ipv6_ra_mode and ipv6_address_mode need an IPv6 subnet"},
		{"10.0.0.0/24", "10.0.0.0/24, allocation_pools: [{start: 10.0.0.5, end: 10.0.1.5}]", "6: the pool 10.0.0.5 to 10.0.1.5 is not within"},
		{"10.0.0.0/24", "10.0.0.0/24, allocation_pools: [{start: 10.0.0.5, end: 10.0.0.5}]", "9: the allocation pools of 10.0.0.0/24 have no address left"},
		{"10.0.0.0/24}", "10.0.0.0/24}\n- {network: private, cidr: 10.0.0.0/16}", "7: 10.0.0.0/16 overlaps 10.0.0.0/24, on line 6"},
		{"203.0.113.0/24", "10.0.0.0/8", "11: 10.0.0.0/24 overlaps 10.0.0.0/8, on line 5"},
		{"fa:16:3e:00:00:10", "01:16:3e:00:00:10", "8: mac_address: 01:16:3e:00:00:10 is not a unicast"},
		{"10.0.0.10}", "10.0.1.10}", `8: 10.0.1.10 is in no subnet of the network "private"`},
		{"10.0.0.10}", "10.0.0.255}", "8: 10.0.0.255 is not a host address"},
		{"10.0.0.10}", "10.0.0.1}", "11: 10.0.0.1 is used on line 8"},
		{"ip_address: 10.0.0.10", "subnet: out", `8: the subnet "out" is not in the network "private"`},
		{"name: db,", "name: db, fixed_ips: [{ip_address: 10.0.0.10}],", "9: 10.0.0.10 is used on line 8"},
		{"name: db,", "name: db, mac_address: FA-16-3E-00-00-10,", "9: the MAC fa:16:3e:00:00:10 is used on line 8"},
		{"name: db,", "name: db, dns_name: 'a,b',", `9: dns_name: "a,b" is not a host name`},
		{"name: db,", "name: db, network_id: private,", "9: network is given twice"},
		{"{network: public}", "{network: private}", `11: the network "private" lacks`},
		{"{subnet: in}", "{subnet: in}, {subnet: in}", `11: the router "router" is on the subnet "in" already`},
		{"name: router,", "name: router, routes: [{destination: 10.9.0.0/16, nexthop: 10.8.0.1}],", "11: the nexthop 10.8.0.1 is in no subnet"},
		{"[{subnet: in}]", "[]", "13: no router joins 10.0.0.0/24"},
		{"203.0.113.10", "203.0.113.1", "13: 203.0.113.1 is the gateway_ip"},
		{"port: web", "port: www", `13: there is no port "www"`},
		{"port: web", "port: web, fixed_ip_address: 10.0.0.11", "13: 10.0.0.11 is not an IPv4 address of the port"},
		{"port: web}", "port: web}\n- {floating_network: public, port: web}", "14: 10.0.0.10 of the port \"web\" has a floating IP on line 13"},
		{"port: web}", "port: web}\n---\nnetworks: []", "14: a second document"},
		{small, "# nothing\n", " the file is empty"},
		{small, strings.Repeat("[", 100) + strings.Repeat("]", 100), "1: nested more than 16 deep"},
		{small, "networks: &self [*self]", "1: nested more than 16 deep"},
		{small, "a: &a [" + strings.Repeat("x,", 200) + "]\nb: &b [" + strings.Repeat("*a,", 200) + "]\nc: [" + strings.Repeat("*b,", 200) + "]", "1: with its aliases expanded"},
		{small, "[" + strings.Repeat("x,", maxSeparators) + "]", " the file has more than"},
		{small, small + strings.Repeat("#", maxFileBytes), " the file is larger than 8 MiB"},
	} {
		s := open(t, small)
		before, path := s.current(), save(s.options.Path, edited(t, c.old, c.replacement))
		if notices, err := s.Reload(); err == nil || !strings.HasPrefix(err.Error(), path+":"+c.want) || notices != nil || s.current() != before {
			t.Errorf("%.60q: got %v, want %s", c.replacement, err, c.want)
		}
	}
}

func TestReloadTellsJustWhatChanged(t *testing.T) {
	for _, c := range []struct{ old, replacement, there, back string }{
		{"ports:", "ports: # a comment", "", ""},
		{"name: db,", "name: db, dns_name: data,", "PortChanged", "PortChanged"},
		{"- {name: db, network: private}\n", "", "PortRemoved", "PortChanged"},
		{"10.0.0.10}", "10.0.0.11}", "PortChanged RoutersChanged", "PortChanged RoutersChanged"},
		{"port: web", "port: db", "RoutersChanged", "RoutersChanged"},
		{"{name: private}", "{name: private, mtu: 1400}", "NetworkChanged RoutersChanged", "NetworkChanged RoutersChanged"},
		{"{name: private}", "{name: private, admin_state_up: false}", "NetworkRemoved", "NetworkScheduled"},
		{"name: router,", "name: router, admin_state_up: false,", "RouterRemoved", "RoutersChanged"},
		{"10.0.0.0/24", "10.0.0.0/24, host_routes: [{destination: 10.9.0.0/16, nexthop: 10.0.0.9}]", "SubnetsChanged", "SubnetsChanged"},
		{"name: db,", "name: db, fixed_ips: [{ip_address: 10.0.0.254}],", "PortChanged SubnetsChanged", "PortChanged"},
	} {
		s := open(t, small)
		for _, step := range [][2]string{{edited(t, c.old, c.replacement), c.there}, {small, c.back}} {
			save(s.options.Path, step[0])
			var kinds []string
			for _, notice := range must(s.Reload()) {
				kinds = append(kinds, reflect.TypeOf(notice).Name())
			}
			if got := strings.Join(kinds, " "); got != step[1] {
				t.Errorf("%q: got %q, want %q", c.replacement, got, step[1])
			}
		}
	}
}

func TestIPv6Addresses(t *testing.T) {
	got := addresses(built(t, `
networks: [{name: net}]
subnets:
- {name: auto, network: net, cidr: "2001:db8:1::/64", ipv6_ra_mode: SLAAC, ipv6_address_mode: slaac}
- {name: leased, network: net, cidr: "2001:db8:2::/48", ipv6_address_mode: dhcpv6-stateful}
ports:
- {name: vm, network: net, mac_address: "fa:16:3e:00:00:10"}
- {name: bare, network: net, fixed_ips: []}
- {name: dns, network: net, device_owner: "network:dhcp", mac_address: "fa:16:3e:00:00:02", fixed_ips: [{ip_address: "2001:db8:2::2"}]}
routers: [{name: r, interfaces: [{subnet: auto}]}]`, nil))
	for port, want := range map[string]string{
		"vm compute:nova":            `^\[2001:db8:1:0:f816:3eff:fe00:10 2001:db8:2::\w+\]$`,
		"bare compute:nova":          `^\[\]$`,
		"dns network:dhcp":           `^\[2001:db8:2::2 2001:db8:1:0:f816:3eff:fe00:2\]$`,
		"r network:router_interface": `^\[2001:db8:1::1\]$`,
	} {
		if !regexp.MustCompile(want).MatchString(got[port]) || len(got) != 4 {
			t.Errorf("%s: want %s among %v", port, want, got)
		}
	}
}

// crowd has room for 12 guests, beside the gateway and the DHCP port.
func crowd(guests []int) string {
	text := "networks: [{name: net}]\nsubnets: [{network: net, cidr: 10.0.0.0/28}]\nports:\n"
	for _, guest := range guests {
		text += fmt.Sprintf("- {name: vm%d, network: net}\n", guest)
	}
	return text
}

func TestChosenAddressesAreDistinctAndStay(t *testing.T) {
	guests := rapid.SliceOfNDistinct(rapid.IntRange(0, 20), 0, 12, rapid.ID)
	rapid.Check(t, func(t *rapid.T) {
		first := guests.Draw(t, "first")
		before := built(t, crowd(first), nil)
		if shuffled := built(t, crowd(rapid.Permutation(first).Draw(t, "order")), nil); !reflect.DeepEqual(before.networks, shuffled.networks) {
			t.Fatal("the order of ports matters")
		}
		former, seen := addresses(before), map[string]bool{"[10.0.0.0]": true, "[10.0.0.1]": true, "[10.0.0.15]": true}
		for port, address := range addresses(built(t, crowd(guests.Draw(t, "second")), before.chosen)) {
			if was, stayed := former[port]; stayed && was != address || seen[address] ||
				!netip.MustParsePrefix("10.0.0.0/28").Contains(netip.MustParseAddr(strings.Trim(address, "[]"))) {
				t.Fatalf("%s had %s and has %s", port, was, address)
			}
			seen[address] = true
		}
	})
}

func TestARestartRenumbersNothing(t *testing.T) {
	directory := t.TempDir()
	options := Options{Path: filepath.Join(directory, "cloud.yaml"), Store: must(state.Open(directory, "host", quiet)), Logger: quiet}
	var guests []int
	former := map[string]string{}
	for guest := range 12 {
		guests = append(guests, guest)
		save(options.Path, crowd(guests))
		now := addresses(must(Open(options)).current())
		for port, address := range former {
			if now[port] != address {
				t.Errorf("%s moved from %s to %s", port, address, now[port])
			}
		}
		former = now
	}
	if reflect.DeepEqual(former, addresses(built(t, crowd(guests), nil))) {
		t.Error("these ports never collide, so the record was not put to the test")
	}
}

func FuzzBuild(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte(small))
	f.Add([]byte(strings.ReplaceAll(crowd([]int{1, 2}), "10.0.0.0/28", "'fd00::/126'")))
	f.Fuzz(func(t *testing.T, text []byte) {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		c, fault := build(text, surroundings{dnsDomain: "cloud.test", include: noFiles})
		runtime.ReadMemStats(&after)
		if after.TotalAlloc-before.TotalAlloc > uint64(4<<20+2000*len(text)) {
			t.Fatalf("allocated %d bytes", after.TotalAlloc-before.TotalAlloc)
		}
		if fault != nil {
			return
		}
		for _, network := range c.networks {
			seen := map[netip.Addr]bool{}
			for _, port := range network.Ports {
				for _, fixed := range port.FixedIPs {
					inSubnet := func(s neutron.Subnet) bool { return s.ID == fixed.SubnetID && s.CIDR.Contains(fixed.Address) }
					if seen[fixed.Address] || !slices.ContainsFunc(network.Subnets, inSubnet) {
						t.Fatalf("%v is used twice or lies outside its subnet", fixed)
					}
					seen[fixed.Address] = true
				}
			}
		}
	})
}

// large has so many tenants, each with a router, and with ports of which every tenth has a floating IP.
func large(tenants, ports int) []byte {
	var networks, subnets, guests, routers, floating strings.Builder
	for i := range tenants {
		fmt.Fprintf(&networks, "- name: net%d\n", i)
		fmt.Fprintf(&subnets, "- {name: sub%d, network: net%[1]d, cidr: 10.0.0.0/18}\n", i)
		fmt.Fprintf(&routers, "- {name: router%d, external_gateway_info: {network: public}, interfaces: [{subnet: sub%[1]d}]}\n", i)
	}
	for i := range ports {
		fmt.Fprintf(&guests, "- {name: vm%d, dns_name: vm%[1]d, network: net%d}\n", i, i%tenants)
		if i%10 == 0 {
			fmt.Fprintf(&floating, "- {floating_network: public, port: vm%d}\n", i)
		}
	}
	return fmt.Appendf(nil, "networks:\n- {name: public, router:external: true}\n%ssubnets:\n- {network: public, cidr: 198.18.0.0/20}\n%s"+
		"ports:\n%srouters:\n%sfloatingips:\n%s", &networks, &subnets, &guests, &routers, &floating)
}

func TestTheLargestPromisedTopologyLoads(t *testing.T) {
	if c := built(t, string(large(500, 10_000)), nil); len(c.routers) != 500 || len(c.chosen) != 10_000+1000+500+501 {
		t.Errorf("%d routers and %d chosen addresses", len(c.routers), len(c.chosen))
	}
}

func BenchmarkBuild(b *testing.B) {
	for _, size := range [][2]int{{50, 1000}, {500, 10_000}, {1, 1000}, {1, 10_000}} {
		b.Run(fmt.Sprintf("tenants=%d/ports=%d", size[0], size[1]), func(b *testing.B) {
			text := string(large(size[0], size[1]))
			b.ReportAllocs()
			for b.Loop() {
				built(b, text, nil)
			}
		})
	}
}

// BenchmarkOddShapes shows that the time grows with the size and no faster, whether the file is accepted or not.
func BenchmarkOddShapes(b *testing.B) {
	for _, shape := range []struct{ name, start, repeated, end string }{
		{"comments", "networks:\n", "# c\n", "- name: a"},
		{"indented comments", "networks:\n- name: a\n", "  # c\n\n# d\n\n", ""},
		{"commented items", "networks:\n", "# c\n- a: b # d\n  # e\n\n", ""},
		{"commented flow", "networks: [\n", "# c\n{a: b}, # d\n", "]"},
		{"continuation lines", "networks: a\n", " a\n", ""},
		{"empty lines", "networks: a\n", "\n", " a"},
		{"block", "networks: |\n", " a\n", ""},
		{"one line", "networks: [", "[a], ", "]"},
		{"keys", "", "a: b\n", ""},
		{"anchors", "networks:\n", "- &a b\n- *a\n", ""},
		{"documents", "", "---\n", ""},
		{"document ends", "a: b\n", "...\n", ""},
		{"brackets", "", "[", ""},
	} {
		for _, size := range []int{90_000, 900_000} {
			text := []byte(shape.start + strings.Repeat(shape.repeated, size/len(shape.repeated)) + shape.end)
			b.Run(fmt.Sprintf("%s/bytes=%d", shape.name, size), func(b *testing.B) {
				for b.Loop() {
					_, _ = build(text, surroundings{})
				}
			})
		}
	}
}
