package dhcp

import (
	"bytes"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv6"
	"pgregory.net/rapid"

	"netagent/internal/addr"
	"netagent/pkg/dhcp/dnsmasq"
	"netagent/pkg/guest/model"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const comparedNetworks = 60

// The generated options, as names with the values that each may take.
var (
	choices4 = map[string][]string{
		"bootfile-name": {"pxelinux.0", "a b,c", `"quo\"te\\d #"`, "12", "s", "", "ünï"}, "tag:ipxe,67": {"http://10.0.0.9/boot.ipxe"},
		"tag:!ipxe,67": {"undionly.kpxe"}, "tag:ipxe6,tftp-server": {"boot.test"}, "tag:other,66": {"never"}, "66": {"10.0.0.9"},
		"server-ip-address": {"10.0.0.9", ""}, "150": {"10.0.0.9,0.0.0.0"}, "mtu": {"1300", "99", "70000"}, "12": {"chosen"},
		"router": {"10.0.0.9", "", "10.0.0.9\noption:ntp-server,10.0.0.66"}, "dns-server": {"", "0.0.0.0,10.0.0.53"},
		"netmask": {"255.255.255.0"}, "28": {"10.0.0.255"}, "domain-name": {"other.test", ""}, "T1": {"10m", "1"}, "59": {"2h", "5"},
		"domain-search": {"a.example.test,B.example.test,c.b.example.test,test", "x"}, "time-offset": {"-3600", "60"},
		"classless-static-route": {"192.0.2.0/25,10.0.0.9,0.0.0.0/0,10.0.0.1", ""}, "sip-server": {"10.0.0.9", "a.test,b.test"},
		"43": {"01:04:00:00:00:02", "5", "text"}, "ip-forward-enable": {"1"}, "no-such-option": {"1"}, "54": {"10.0.0.9"},
		"200": {"7", "300", "70000", "4000000000", "-1", "7s", "7i", `"7"`, "10.0.0.9", "/a/b", "1.5", strings.Repeat("x", 255)},
	}
	choices6 = map[string][]string{
		"bootfile-url": {"tftp://[2001:db8::9]/a"}, "tag:ipxe6,59": {"http://[2001:db8::9]/b"}, "tag:!ipxe6,60": {`a,"b,c",12`},
		"dns-server": {"[2001:db8::53],2001:db8::54", "[fe80::]", ""}, "domain-search": {"a.test,b.test"}, "32": {"20m"},
		"ntp-server": {"[2001:db8::123],[ff05::101]", "a.test,b.test"}, "200": {"7", "01:02", "text", "[2001:db8::9]"}, "tzdb-timezone": {"Etc/UTC"},
	}
	allWishes4 = []byte{1, 2, 3, 6, 12, 15, 19, 26, 28, 42, 43, 66, 67, 119, 120, 121, 150, 200, 249}
	allWishes6 = []dhcpv6.OptionCode{24, 32, 42, 56, 59, 60, 200}
)

// roomy lets every option fit, since the back ends choose differently what to leave out.
var roomy = dhcpv4.WithOption(dhcpv4.OptMaxMessageSize(1400))

type scenario struct {
	network   neutron.Network
	own       neutron.Port
	settings  model.Settings
	guests    []neutron.Port
	stateless bool
	// The requests of each guest carry these.
	modifiers [][]dhcpv4.Modifier
	options   [][]dhcpv6.Option
}

func oneOf[T any](t *rapid.T, choices ...T) T {
	return choices[rapid.Uint64().Draw(t, "choice")*0x9e3779b97f4a7c15>>32%uint64(len(choices))]
}

func maybe(t *rapid.T) bool { return rapid.Bool().Draw(t, "maybe") }

func seldom(t *rapid.T) bool {
	return !slices.Contains(rapid.SliceOfN(rapid.Bool(), 2, 2).Draw(t, "seldom"), false)
}

func someOf[T any](t *rapid.T, all []T) []T {
	return slices.DeleteFunc(slices.Clone(all), func(T) bool { return seldom(t) })
}

func drawOptions(t *rapid.T, p neutron.Port, version int, choices map[string][]string) neutron.Port {
	for _, name := range rapid.Permutation(slices.Sorted(maps.Keys(choices))).Draw(t, "names") {
		if seldom(t) {
			p = withOptions(p, version, name, oneOf(t, choices[name]...))
		}
	}
	return p
}

func drawScenario(t *rapid.T) (s scenario) {
	s.settings = model.Settings{
		Domain: oneOf(t, "lab.test", "openstacklocal", ""), LeaseDuration: oneOf(t, 24*time.Hour, 601*time.Second, time.Minute, -1),
		RenewalTime: oneOf(t, 0, 100*time.Second), RebindingTime: oneOf(t, 0, time.Hour),
		BroadcastReply: seldom(t), ForceMetadata: seldom(t), IsolatedMetadata: maybe(t),
	}
	s.network, s.own = baseNetwork(), port(2, "10.0.0.2", "2001:db8::2", "10.2.0.2", "2001:db8:2::2")
	s.own.DeviceOwner, s.network.MTU, s.network.Subnets[2].EnableDHCP = neutron.OwnerDHCP, oneOf(t, 1500, 1450, 0), true
	first := &s.network.Subnets[0]
	first.GatewayIP = oneOf(t, first.GatewayIP, netip.Addr{})
	first.DNSNameservers = oneOf(t, nil, []netip.Addr{ip("0.0.0.0")}, []netip.Addr{ip("10.0.0.54"), ip("10.0.0.53")})
	first.HostRoutes = someOf(t, []neutron.Route{
		{Destination: prefix("0.0.0.0/0"), NextHop: ip("10.0.0.200")}, {Destination: prefix("172.16.0.0/12"), NextHop: ip("10.0.0.201")},
	})
	s.network.Subnets[1].DNSNameservers = oneOf(t, nil, []netip.Addr{ip("::")}, []netip.Addr{ip("2001:db8::53")})
	s.network.Subnets[3].DNSNameservers = s.network.Subnets[1].DNSNameservers
	// With two IPv6 ranges on a link, dnsmasq gives an INFORMATION-REQUEST the options of neither.
	s.stateless = seldom(t)
	s.network.Subnets[1].EnableDHCP, s.network.Subnets[3].EnableDHCP = !s.stateless, s.stateless
	router, peer := port(1, "10.0.0.1"), port(3, "10.0.0.3", "2001:db8::3")
	router.DeviceOwner, peer.DeviceOwner = neutron.OwnerRouterInterface, neutron.OwnerDHCP

	for i, addresses := range [][]string{{"10.0.0.20", "2001:db8::20"}, {"10.2.0.21", "2001:db8::21"}, {"10.0.0.22", "2001:db8::22"}, {"10.1.0.23"}} {
		if s.stateless && len(addresses) > 1 {
			addresses[1] = strings.Replace(addresses[1], "::", ":2::", 1)
		}
		// Another segment is reached through the gateway.
		if len(addresses) == 1 && !first.GatewayIP.IsValid() {
			continue
		}
		guest := drawOptions(t, drawOptions(t, port(20+i, addresses...), 4, choices4), 6, choices6)
		if maybe(t) {
			for _, fixed := range guest.FixedIPs {
				name := fmt.Sprint("web", i)
				guest.DNSAssignments = append(guest.DNSAssignments, neutron.DNSAssignment{Address: fixed.Address, Hostname: name, FQDN: name + "." + s.settings.Domain})
			}
		}
		if maybe(t) {
			guest = withOptions(guest, 4, "client-id", oneOf(t, fmt.Sprint("id", i), "01:"+guestPort.MAC.String(), "x,10.0.0.10"))
		}
		modifiers := []dhcpv4.Modifier{dhcpv4.WithBroadcast(maybe(t)), roomy}
		for _, optional := range []dhcpv4.Modifier{
			with(optIPXE, 1), with(optUserClass, []byte("iPXE")...), with(optClientID, append([]byte{1}, guest.MAC[:]...)...),
			with(optLeaseTime, 0, 0, 1, 0), oneOf(t, with(optFQDN, 0, 0, 0, 'a'), with(optFQDN, 5, 0, 0, 1, 'a', 0), with(optHostname, 'a', 0)),
		} {
			if maybe(t) {
				modifiers = append(modifiers, optional)
			}
		}
		if !seldom(t) {
			modifiers = append(modifiers, with(optRequestList, append(someOf(t, allWishes4), 1, 28)...))
		}
		options := []dhcpv6.Option{dhcpv6.OptClientID(&dhcpv6.DUIDEN{EnterpriseIdentifier: []byte{1, byte(i)}})}
		if !seldom(t) {
			options = append(options, dhcpv6.OptRequestedOption(append(someOf(t, allWishes6), 23, 32)...))
		}
		if maybe(t) {
			options = append(options, &dhcpv6.OptUserClass{UserClasses: [][]byte{[]byte("iPXE")}})
		}
		s.guests, s.modifiers, s.options = append(s.guests, guest), append(s.modifiers, modifiers), append(s.options, options)
	}
	s.network.Ports = slices.Concat(s.guests, someOf(t, []neutron.Port{router, peer}), []neutron.Port{guestPort})
	return s
}

// view4 is a reply as a client sees it, less the differences that docs/dhcp-options.md lists.
func view4(t *testing.T, request *dhcpv4.DHCPv4, reply frame) map[string]string {
	if reply.payload == nil {
		return nil
	}
	m := decode4(t, reply.payload)
	view := map[string]string{
		"to": fmt.Sprint(reply.to, " at ", reply.toMAC), "flags": fmt.Sprint(m.Flags), "file": m.BootFileName, "sname": m.ServerHostName,
		"addresses": fmt.Sprint(m.ClientIPAddr, m.YourIPAddr, m.ServerIPAddr, m.GatewayIPAddr),
	}
	for code, value := range m.Options {
		renewal := request.MessageType() == dhcpv4.MessageTypeRequest && !request.ClientIPAddr.IsUnspecified()
		switch {
		case len(value) == 0, code == optMessage, code == optClientID, code == optServerID && m.MessageType() == dhcpv4.MessageTypeNak:
		case renewal && (code == model.CodeRenewalTime || code == model.CodeRebindingTime):
		case code == optHostname && m.MessageType() == dhcpv4.MessageTypeOffer && request.Options[optHostname] != nil:
		case code == optLeaseTime && request.MessageType() == inform:
		default:
			view[fmt.Sprint("option ", code)] = fmt.Sprintf("%q", value)
		}
	}
	return view
}

// view6 is view4 for DHCPv6.
func view6(t *testing.T, request *dhcpv6.Message, reply frame) map[string]string {
	if reply.payload == nil {
		return nil
	}
	options, ok := parseOptions6(reply.payload[clientHeader:])
	if !ok {
		t.Fatalf("malformed reply %x", reply.payload)
	}
	view := map[string]string{"to": fmt.Sprint(reply.to, " at ", reply.toMAC), "type": dhcpv6.MessageType(reply.payload[0]).String()}
	for _, option := range options {
		switch code, value := option.Code(), option.ToBytes(); {
		case code == dhcpv6.OptionRapidCommit:
			view[code.String()] = "yes"
		case len(value) == 0, code == dhcpv6.OptionPreference:
		case code == dhcpv6.OptionFQDN && (request.MessageType == information || request.MessageType == solicit):
		case code == dhcpv6.OptionStatusCode:
			if !bytes.HasPrefix(value, []byte{0, 0}) {
				view["status"] = fmt.Sprintf("%x", value[:2])
			}
		case code == dhcpv6.OptionIANA && dhcpv6.MessageType(reply.payload[0]) == dhcpv6.MessageTypeReply:
			view[code.String()] = fmt.Sprintf("%x without timers %x", value[:4], value[associationHeader:])
		default:
			view[code.String()] = fmt.Sprintf("%x", value)
		}
	}
	return view
}

// converse plays each guest's conversations with one server, and returns the replies by request.
func (s scenario) converse(t *testing.T, w wire) map[string]map[string]string {
	replies := map[string]map[string]string{}
	for i, guest := range s.guests {
		address, server := guest.FixedIPs[0].Address.String(), "10.0.0.2"
		if strings.HasPrefix(address, "10.2.") {
			server = "10.2.0.2"
		}
		relay := func(*dhcpv4.DHCPv4) {}
		if strings.HasPrefix(address, "10.1.") {
			relay = func(m *dhcpv4.DHCPv4) { via("10.1.0.1")(m); with(optRelayInfo, 1, 2, 'e', '0')(m) }
		}
		ask4 := func(name string, kind dhcpv4.MessageType, mac neutron.MAC, modifiers ...dhcpv4.Modifier) {
			message := message4(kind, mac, append(modifiers, s.modifiers[i]...)...)
			replies[address+" "+name] = view4(t, message, w.answerTo(frame4(message)))
		}
		ask4("discover", discover, guest.MAC, relay)
		ask4("select", request, guest.MAC, relay, withAddress(optRequestedIP, address), withAddress(optServerID, server))
		ask4("select another", request, guest.MAC, relay, withAddress(optRequestedIP, address), withAddress(optServerID, "10.0.0.3"))
		ask4("reboot", request, guest.MAC, relay, withAddress(optRequestedIP, address))
		ask4("renew", request, guest.MAC, from(address))
		ask4("inform", inform, guest.MAC, from(address))
		ask4("reboot wrongly", request, guest.MAC, relay, withAddress(optRequestedIP, "192.0.2.1"))
		if len(guest.FixedIPs) == 1 {
			continue
		}

		address = guest.FixedIPs[1].Address.String()
		ask6 := func(name string, kind dhcpv6.MessageType, options ...dhcpv6.Option) frame {
			message := &dhcpv6.Message{MessageType: kind, Options: dhcpv6.MessageOptions{Options: slices.Concat(s.options[i], options)}}
			reply := w.answerTo(frame6(guest.MAC, message))
			replies[address+" "+name] = view6(t, message, reply)
			return reply
		}
		reply := ask6("information", information)
		if s.stateless || reply.payload == nil {
			continue
		}
		options, _ := parseOptions6(reply.payload[clientHeader:])
		chosen, held := dhcpv6.Options(options).GetOne(dhcpv6.OptionServerID), associationOf(1, address)
		ask6("solicit", solicit, associationOf(1))
		ask6("request", request6Kind, chosen, held)
		ask6("request of another", request6Kind, serverOf(guest), held)
		ask6("renew", renew, chosen, held)
		ask6("rebind", rebind, held)
		ask6("confirm", confirm, held)
		ask6("confirm wrongly", confirm, associationOf(1, "2001:db8:9::1"))
		ask6("rapid commit", solicit, associationOf(1), &dhcpv6.OptionGeneric{OptionCode: dhcpv6.OptionRapidCommit})
		ask6("release", dhcpv6.MessageTypeRelease, chosen, held)
	}
	stranger := message4(discover, strangerMAC)
	replies["stranger"] = view4(t, stranger, w.answerTo(frame4(stranger)))
	for i := range s.guests {
		message := message4(discover, neutron.MAC{2, 5: byte(i)}, dhcpv4.WithBroadcast(true), roomy, with(optClientID, fmt.Append(nil, "\x00id", i)...))
		replies[fmt.Sprint("client id ", i)] = view4(t, message, w.answerTo(frame4(message)))
	}
	return replies
}

// newComparedLink knows every guest's MAC, since the guests are only frames and answer no ARP.
func newComparedLink(t *testing.T) link {
	l := newLink(t)
	script := "ip address add 10.2.0.2/24 broadcast + dev tap0"
	// dnsmasq writes over these entries with ordinary ones, which the kernel would give up after some seconds.
	script += "\nfor timer in delay_first_probe_time gc_stale_time; do echo 3600 >/proc/sys/net/ipv4/neigh/tap0/$timer; done"
	for _, p := range []neutron.Port{port(1, "10.0.0.1"), guestPort, port(20, "10.0.0.20"), port(21, "10.2.0.21"), port(22, "10.0.0.22")} {
		script += fmt.Sprintf("\nfor to in %s %s; do ip neighbour add $to lladdr %s dev tap0; done", p.FixedIPs[0].Address, addr.LinkLocal(p.MAC), p.MAC)
	}
	l.server.Sh(t, "%s", script)
	return l
}

func TestBothBackEndsAnswerAlike(t *testing.T) {
	t.Parallel()
	ours, theirs := newComparedLink(t), newComparedLink(t)
	server := ours.serve(t, newService(t), endpointWith())
	ourWire, theirWire := openWire(t, ours.guest), openWire(t, theirs.guest)
	// dnsmasq drops root, and must still reach its files.
	root, err := os.MkdirTemp("/run", "state")
	if err != nil || os.Chmod(root, 0o755) != nil {
		t.Fatal("no folder for dnsmasq: ", err)
	}
	store, err := state.Open(root, "host", slog.Default())
	if err != nil {
		t.Fatal(err)
	}
	answered := 0
	for seed := range comparedNetworks {
		s := rapid.Custom(drawScenario).Example(seed)
		network := model.New(s.network, s.own, s.settings)
		server.Update(Endpoint{Network: network})
		for _, subnet := range network.Subnets {
			if subnet.Served() && subnet.Self.Is6() {
				theirs.server.Sh(t, "ip -6 address flush dev tap0 scope global; ip address add %s/64 dev tap0 nodad", subnet.Self)
			}
		}

		folder := filepath.Join(root, fmt.Sprint(seed), string(network.ID))
		supervisor := dnsmasq.New(dnsmasq.Options{
			Store: store, Logger: slog.Default(), Settings: dnsmasq.Settings{Domain: s.settings.Domain, LeaseMax: 1000},
		})
		if err := store.MkdirAll(folder); err != nil {
			t.Fatal(err)
		}
		instance := dnsmasq.Instance{Namespace: spec.Namespace(theirs.server), Folder: folder, MTU: s.network.MTU, Network: network}
		if _, err := supervisor.Serve(t.Context(), instance); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		want, got := s.converse(t, theirWire), s.converse(t, ourWire)
		if _, err := supervisor.Stop(t.Context(), folder, network.ID); err != nil {
			t.Fatal(err)
		}
		supervisor.Close()
		for _, name := range slices.Sorted(maps.Keys(want)) {
			fields := slices.Concat(slices.Collect(maps.Keys(want[name])), slices.Collect(maps.Keys(got[name])))
			for _, field := range slices.Compact(slices.Sorted(slices.Values(fields))) {
				if want[name][field] != got[name][field] {
					t.Errorf("seed %d, %s: %s is %s from dnsmasq and %s from native", seed, name, field, want[name][field], got[name][field])
				}
			}
			if want[name] != nil {
				answered++
			}
		}
	}
	if answered < 30*comparedNetworks {
		t.Errorf("only %d replies were compared", answered)
	}
	t.Logf("compared %d replies", answered)
}
