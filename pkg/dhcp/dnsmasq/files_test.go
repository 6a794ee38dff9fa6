package dnsmasq

import (
	"flag"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

const (
	networkID = "00000000-0000-4000-8000-0000000000aa"
	subnet4   = "00000000-0000-4000-8000-000000000004"
	stateful  = "00000000-0000-4000-8000-000000000006"
	stateless = "00000000-0000-4000-8000-000000000007"
	guestID   = "00000000-0000-4000-8000-000000000010"
)

func fixedIP(subnet neutron.ID, address string) neutron.FixedIP {
	return neutron.FixedIP{SubnetID: subnet, Address: netip.MustParseAddr(address)}
}

func guestPort() neutron.Port {
	return neutron.Port{
		ID: guestID, MAC: neutron.MAC{0xfa, 0x16, 0x3e, 0, 0, 0x10},
		FixedIPs: []neutron.FixedIP{fixedIP(subnet4, "10.0.0.10"), fixedIP(stateful, "2001:db8::10")},
	}
}

func sampleNetwork(ports ...neutron.Port) *model.Network {
	own := neutron.Port{
		ID: "00000000-0000-4000-8000-000000000002", DeviceOwner: neutron.OwnerDHCP,
		FixedIPs: []neutron.FixedIP{fixedIP(subnet4, "10.0.0.2"), fixedIP(stateful, "2001:db8::2")},
	}
	return model.New(neutron.Network{ID: networkID, MTU: 1450, Ports: ports, Subnets: []neutron.Subnet{
		{ID: subnet4, CIDR: netip.MustParsePrefix("10.0.0.0/24"), EnableDHCP: true, GatewayIP: netip.MustParseAddr("10.0.0.1")},
		{ID: stateful, CIDR: netip.MustParsePrefix("2001:db8::/64"), EnableDHCP: true, IPv6AddressMode: neutron.DHCPv6Stateful},
		{ID: stateless, CIDR: netip.MustParsePrefix("2001:db8:1::/64"), EnableDHCP: true, IPv6AddressMode: neutron.DHCPv6Stateless},
	}}, own, model.Settings{Domain: "example.test", LeaseDuration: 24 * time.Hour, RenewalTime: time.Minute})
}

func same[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func lastLine(text string) string { return text[strings.LastIndexByte(text[:len(text)-1], '\n')+1:] }

func TestFiles(t *testing.T) {
	guest := guestPort()
	guest.FixedIPs = append(guest.FixedIPs, fixedIP(stateful, "2001:db8::11"), fixedIP(stateless, "2001:db8:1::10"))
	guest.DNSAssignments = []neutron.DNSAssignment{{Address: guest.FixedIPs[0].Address, Hostname: "web", FQDN: "web.example.test."}}
	guest.ExtraDHCPOptions = []neutron.DHCPOption{{Name: "tag:!ipxe,mtu", Value: "1300", IPVersion: 4}}
	f := Settings{Addr6List: true}.render(sampleNetwork(guest))
	same(t, "host", f.host.String(), `fa:16:3e:00:00:10,tag:dhcpv6,set:port-`+guestID+`
fa:16:3e:00:00:10,web.example.test,10.0.0.10,set:port-`+guestID+`,tag:!dhcpv6,id:*
fa:16:3e:00:00:10,tag:dhcpv6,host-2001-db8--10.example.test,[2001:db8::10],[2001:db8::11],set:port-`+guestID+"\n")
	same(t, "addn_hosts", f.names.String(), `10.0.0.10	web.example.test web
2001:db8::10	host-2001-db8--10.example.test host-2001-db8--10
2001:db8::11	host-2001-db8--11.example.test host-2001-db8--11
2001:db8:1::10	host-2001-db8-1--10.example.test host-2001-db8-1--10
`)
	same(t, "opts", f.opts.String(), `tag:subnet-`+subnet4+`,3,10.0.0.1
tag:subnet-`+stateful+`,option6:24,"example.test"
tag:subnet-`+stateless+`,option6:24,"example.test"
tag:port-`+guestID+",tag:!ipxe,26,1300s\n")
}

func TestTenantTextAddsNoFieldOrLine(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		_ = seed.Value.Set("1")
		_ = flag.Set("rapid.checks", "3000")
	}
	text := rapid.Custom(func(t *rapid.T) string {
		return strings.Join(rapid.SliceOfN(rapid.SampledFrom([]string{
			",", "\n", "\r", "\x00", " ", "\t", "#", `"`, `\`, "10.0.0.99", "set:x", "tag:y", "id:*", "ignore", "web", "01:02",
			strings.Repeat("a", 60), strings.Repeat("b", 250),
		}), 0, 6).Draw(t, "parts"), "")
	})
	const name = `[a-z0-9_.-]+`
	hostLine := regexp.MustCompile(`^(fa:16:3e:00:00:10,tag:dhcpv6(,set:port-` + guestID + `)?\n)?fa:16:3e:00:00:10,(id:[0-9a-f:]+,)?` + name + `,10\.0\.0\.10(,set:port-` + guestID + `)?(,tag:!dhcpv6,id:\*)?\n$`)
	namesLine := regexp.MustCompile(`^10\.0\.0\.10\t` + name + ` ` + name + `\n$`)
	subnetLines := Settings{}.render(sampleNetwork()).opts.String()
	rapid.Check(t, func(t *rapid.T) {
		guest := guestPort()
		guest.FixedIPs = guest.FixedIPs[:1]
		guest.DNSAssignments = []neutron.DNSAssignment{
			{Address: guest.FixedIPs[0].Address, Hostname: text.Draw(t, "hostname"), FQDN: text.Draw(t, "fqdn")},
		}
		option := rapid.OneOf(rapid.SampledFrom([]string{"router", "bootfile-name", "224"}), text)
		guest.ExtraDHCPOptions = []neutron.DHCPOption{
			{Name: "client-id", Value: text.Draw(t, "client id"), IPVersion: 4},
			{Name: option.Draw(t, "name"), Value: text.Draw(t, "value"), IPVersion: 4},
		}
		f := Settings{}.render(sampleNetwork(guest))
		own, _ := strings.CutPrefix(f.opts.String(), subnetLines)
		if !hostLine.Match(f.host.Bytes()) || !namesLine.Match(f.names.Bytes()) || max(len(lastLine(f.host.String())), len(own)) > 1024 ||
			own != "" && (!strings.HasPrefix(own, "tag:port-"+guestID+",") || strings.IndexAny(own, "\n\x00") != len(own)-1) {
			t.Fatalf("host: %q\naddn_hosts: %q\nopts: %q", &f.host, &f.names, own)
		}
	})
}

func TestClientIDThatWouldSplitALineIsSkipped(t *testing.T) {
	// With this name, dnsmasq would end the line within the address, and read that of a neighbour.
	name := strings.Repeat(strings.Repeat("n", 56)+".", 4) + "x"
	for length, fits := range map[int]bool{254: true, 255: false} {
		guest := guestPort()
		guest.FixedIPs = []neutron.FixedIP{fixedIP(subnet4, "10.0.0.100")}
		guest.DNSAssignments = []neutron.DNSAssignment{{Address: guest.FixedIPs[0].Address, Hostname: "web", FQDN: name}}
		guest.ExtraDHCPOptions = []neutron.DHCPOption{{Name: "client-id", Value: strings.Repeat("a", length), IPVersion: 4}}
		want, skipped := "id:"+strings.Repeat("61:", length-1)+"61,"+name+",10.0.0.100\n", 0
		if !fits {
			want, skipped = name+",10.0.0.100,tag:!dhcpv6,id:*\n", 1
		}
		f := Settings{}.render(sampleNetwork(guest))
		same(t, "host", lastLine(f.host.String()), "fa:16:3e:00:00:10,"+want)
		same(t, "the count of what is skipped", len(f.skipped), skipped)
		same(t, "whether the lease goes by the id", f.holders[guest.FixedIPs[0].Address].clientID != "", fits)
	}
}

func TestCommandLine(t *testing.T) {
	settings := Settings{Domain: "example.test.", DNSServers: []string{"192.0.2.2", "192.0.2.1"}, LeaseMax: 1 << 24, LogDir: "/log"}
	argv := settings.commandLine(Instance{Folder: "/f", MTU: 1450, Network: sampleNetwork()})
	same(t, "the flags", argv[12+len(smallReplyFlags):], []string{
		"--dhcp-range=set:subnet-" + subnet4 + ",10.0.0.0,static,255.255.255.0,86400s",
		"--dhcp-range=set:subnet-" + stateful + ",2001:db8::,static,64,86400s",
		"--dhcp-range=set:subnet-" + stateless + ",2001:db8:1::,static,64,86400s",
		"--dhcp-option-force=option:mtu,1450", "--dhcp-lease-max=16777216", "--dhcp-option-force=option:T1,60s",
		"--conf-file=/dev/null", "--server=192.0.2.2", "--server=192.0.2.1", "--domain=example.test.",
		"--log-queries", "--log-dhcp", "--log-facility=/log/" + networkID + "/dhcp_dns_log", "--servers-file=/f/servers",
	})
	reordered := slices.Concat([]string{"/usr/sbin/dnsmasq", ""}, argv[12:], argv[1:12])
	same(t, "equivalence in another order", settings.equivalent(argv, reordered), true)
	same(t, "equivalence with a flag less", settings.equivalent(argv, argv[:len(argv)-2]), false)
	slices.Reverse(reordered[2:])
	same(t, "equivalence with the servers swapped", settings.equivalent(argv, reordered), false)
}

func TestSeed(t *testing.T) {
	holders := Settings{}.render(sampleNetwork(guestPort())).holders
	const kept = "duid 00:01\n99 7 2001:db8::10 web 00:03\n"
	table := parseLeases("99 fa:16:3e:00:00:99 10.0.0.10 * *\n" + kept + "99 8 2001:db8::99 * 00:04\n99 9 2001:db8::1")
	same(t, "the leases", string(table.seed(nil, holders)), "0 fa:16:3e:00:00:10 10.0.0.10 * *\n"+kept)
}

func TestSeedKeepsOnlyThePortsOwnClientID(t *testing.T) {
	guest := guestPort()
	guest.ExtraDHCPOptions = []neutron.DHCPOption{{Name: "client-id", Value: "ff:01:02", IPVersion: 4}}
	holders := Settings{}.render(sampleNetwork(guest)).holders
	for found, want := range map[string]string{
		"99 20- 10.0.0.10 web ff:01:02\n":               "0 20- 10.0.0.10 * ff:01:02\n",
		"99 fa:16:3e:00:00:10 10.0.0.10 web ff:09:09\n": "0 fa:16:3e:00:00:10 10.0.0.10 * *\n",
	} {
		same(t, "the leases", string(parseLeases(found).seed(nil, holders)), want)
	}
}

func TestDnsmasqTakesOverTheNativeDUID(t *testing.T) {
	own := &model.Host{MAC: neutron.MAC{0xfa, 0x16, 0x3e, 0, 0, 2}, Addresses: []model.Address{{IP: netip.MustParseAddr("2001:db8::2")}}}
	for found, want := range map[string]string{"": "duid 00:03:00:01:fa:16:3e:00:00:02\n", "duid 00:01\n": "duid 00:01\n"} {
		same(t, "the leases", string(parseLeases(found).servedBy(own).seed(nil, nil)), want)
	}
}

func FuzzLeases(f *testing.F) {
	f.Add("99 fa:16:3e:00:00:10 10.0.0.10 * *\nduid 00:01\n99 7 2001:db8::10 web 00:03\n")
	holders := Settings{}.render(sampleNetwork(guestPort())).holders
	f.Fuzz(func(t *testing.T, text string) {
		for _, l := range parseLeases(string(parseLeases(text).seed(nil, holders))).leases {
			if l.stale(nil, holders) {
				t.Fatalf("a stale lease is seeded: %q", l.line)
			}
		}
	})
}
