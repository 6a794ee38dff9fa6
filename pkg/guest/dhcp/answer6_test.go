package dhcp

import (
	"bytes"
	"fmt"
	"net"
	"testing"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/insomniacslk/dhcp/iana"

	"netagent/internal/addr"
	"netagent/pkg/neutron"
)

const (
	solicit, request6Kind, renew = dhcpv6.MessageTypeSolicit, dhcpv6.MessageTypeRequest, dhcpv6.MessageTypeRenew
	rebind, confirm, information = dhcpv6.MessageTypeRebind, dhcpv6.MessageTypeConfirm, dhcpv6.MessageTypeInformationRequest
)

func ask6(endpoint *Endpoint, mac neutron.MAC, packet []byte) reply6 {
	request, ok := parseRequest6(packet)
	if !ok {
		return silence6(malformed)
	}
	if len(request.relays) > 0 {
		mac = request.relayedMAC()
	}
	return answer6(endpoint, &request, mac)
}

func decode6(t testing.TB, packet []byte) *dhcpv6.Message {
	t.Helper()
	outer, err := dhcpv6.FromBytes(packet)
	if err != nil {
		t.Fatalf("decode %x: %v", packet, err)
	}
	message, err := outer.GetInnerMessage()
	if err != nil {
		t.Fatal(err)
	}
	return message
}

func summary6(t *testing.T, reply reply6) string {
	summary := string(reply.result)
	if reply.message == nil {
		return summary
	}
	message := decode6(t, reply.message)
	for _, association := range message.Options.IANA() {
		summary += fmt.Sprintf(" %d:", association.IaId[3])
		for _, address := range association.Options.Addresses() {
			summary += fmt.Sprintf(" %s/%.0fh", address.IPv6Addr, address.ValidLifetime.Hours())
		}
		if status := association.Options.Status(); status != nil {
			summary += " " + status.StatusCode.String()
		}
	}
	if status := message.Options.Status(); status != nil {
		summary += " " + status.StatusCode.String()
	}
	return summary
}

func relayed(message dhcpv6.DHCPv6, link string, peer net.IP, options ...dhcpv6.Option) dhcpv6.DHCPv6 {
	wrapped, err := dhcpv6.EncapsulateRelay(message, dhcpv6.MessageTypeRelayForward, net.ParseIP(link), peer)
	if err != nil {
		panic(err)
	}
	for _, option := range options {
		wrapped.AddOption(option)
	}
	return wrapped
}

func TestDecisions6(t *testing.T) {
	const mine, old, first, second = "2001:db8::10", "2001:db8::99", "2001:db8::20", "2001:db8::21"
	twin, stateless := port(20, first, second, "2001:db8:2::20"), port(21, "2001:db8:2::21")
	central := endpointWith(twin, stateless)
	saved := *central
	saved.Unconfirmed = true
	guest, us, empty := guestPort.MAC, serverOf(ownPort), associationOf(1)
	remotePeer := net.IP(addr.LinkLocal(remotePort.MAC).AsSlice())

	for name, c := range map[string]struct {
		endpoint *Endpoint
		mac      neutron.MAC
		message  dhcpv6.DHCPv6
		want     string
	}{
		"solicit":             {central, guest, message6(solicit, empty), "advertise 1: 2001:db8::10/24h"},
		"rapid commit":        {central, guest, message6(solicit, empty, &dhcpv6.OptionGeneric{OptionCode: dhcpv6.OptionRapidCommit}), "reply 1: 2001:db8::10/24h"},
		"a neighbour's":       {central, guest, message6(request6Kind, us, associationOf(1, first)), "reply 1: 2001:db8::10/24h"},
		"another agent":       {central, guest, message6(request6Kind, serverOf(twin), empty), "other_server"},
		"request to nobody":   {central, guest, message6(request6Kind, empty), "ignored"},
		"solicit to somebody": {central, guest, message6(solicit, us, empty), "ignored"},
		"no association":      {central, guest, message6(solicit), "ignored"},
		"stranger":            {central, strangerMAC, message6(solicit, empty), "unknown_client"},
		"stateless solicits":  {central, stateless.MAC, message6(solicit, empty), "no_address"},
		"renew":               {central, guest, message6(renew, us, associationOf(1, mine)), "reply 1: 2001:db8::10/24h"},
		"address changed":     {central, guest, message6(rebind, associationOf(1, old)), "reply 1: 2001:db8::10/24h 2001:db8::99/0h"},
		"saved state":         {&saved, guest, message6(rebind, associationOf(1, old)), "unconfirmed"},
		"saved state renews":  {&saved, guest, message6(renew, us, associationOf(1, mine)), "reply 1: 2001:db8::10/24h"},
		"confirm":             {central, guest, message6(confirm, associationOf(1, mine)), "reply Success"},
		"confirm wrongly":     {central, guest, message6(confirm, associationOf(1, old)), "not_on_link NotOnLink"},
		"saved confirm":       {&saved, guest, message6(confirm, associationOf(1, old)), "unconfirmed"},
		"confirm nothing":     {central, guest, message6(confirm, empty), "ignored"},
		"release":             {central, guest, message6(dhcpv6.MessageTypeRelease, us, associationOf(1, mine)), "release Success"},
		"decline":             {central, guest, message6(dhcpv6.MessageTypeDecline, us, associationOf(1, mine)), "decline Success"},
		"information":         {central, stateless.MAC, message6(information), "inform"},
		"two addresses":       {central, twin.MAC, message6(solicit, empty), "advertise 1: 2001:db8::20/24h 2001:db8::21/24h"},
		"three associations": {central, twin.MAC, message6(solicit, empty, associationOf(2, first), associationOf(3)),
			"advertise 1: 2001:db8::21/24h 2: 2001:db8::20/24h 3: NoAddrsAvail"},
		"renews one of two":  {central, twin.MAC, message6(renew, us, associationOf(2, second)), "reply 2: 2001:db8::21/24h"},
		"relayed":            {central, guest, relayed(message6(solicit, empty), "2001:db8:1::1", remotePeer), "advertise 1: 2001:db8:1::11/24h"},
		"relayed from afar":  {central, guest, relayed(message6(solicit, empty), "2001:db8:9::1", remotePeer), "no_address"},
		"remote without one": {central, remotePort.MAC, message6(solicit, empty), "no_address"},
		"two relays, and the MAC in an option": {central, guest, relayed(relayed(message6(solicit, empty), "::", net.ParseIP("fe80::1"),
			dhcpv6.OptClientLinkLayerAddress(iana.HWTypeEthernet, remotePort.MAC[:])), "2001:db8:1::1", net.ParseIP("fe80::2")),
			"advertise 1: 2001:db8:1::11/24h"},
	} {
		if got := summary6(t, ask6(c.endpoint, c.mac, c.message.ToBytes())); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestARenewalWithDnsmasqsDUIDIsAnswered(t *testing.T) {
	renewAt := func(server neutron.Port) (reply6, dhcpv6.DUID) {
		duid := &dhcpv6.DUIDLLT{HWType: ethernet, Time: 800_000_000, LinkLayerAddr: server.MAC.HardwareAddr()}
		message := message6(renew, dhcpv6.OptServerID(duid), associationOf(1, "2001:db8::10"))
		return ask6(endpointWith(), guestPort.MAC, message.ToBytes()), duid
	}
	reply, duid := renewAt(ownPort)
	if got := summary6(t, reply); got != "reply 1: 2001:db8::10/24h" || !duid.Equal(decode6(t, reply.message).Options.ServerID()) {
		t.Errorf("got %q in %x", got, reply.message)
	}
	if reply, _ := renewAt(port(3)); reply.result != otherServer {
		t.Errorf("another agent's dnsmasq was named, and the result is %s", reply.result)
	}
}

func TestOptions6(t *testing.T) {
	endpoint := endpointWith(withOptions(guestPort, 6, "tag:!ipxe6,59", "tftp://a/ipxe.efi", "tag:ipxe6,bootfile-url", "http://a/script"))
	wishes := dhcpv6.OptRequestedOption(23, 24, 59)
	for want, message := range map[string]*dhcpv6.Message{
		"[2001:db8::2] [lab.test] tftp://a/ipxe.efi": message6(solicit, associationOf(1), wishes),
		"[2001:db8::2] [lab.test] http://a/script":   message6(information, wishes, &dhcpv6.OptUserClass{UserClasses: [][]byte{[]byte("iPXE")}}),
	} {
		options := decode6(t, ask6(endpoint, guestPort.MAC, message.ToBytes()).message).Options
		if got := fmt.Sprint(options.DNS(), options.DomainSearchList().Labels, " ", options.BootFileURL()); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestRelayGetsItsInterfaceBack(t *testing.T) {
	peer := net.IP(addr.LinkLocal(remotePort.MAC).AsSlice())
	packet := relayed(message6(solicit, associationOf(1)), "2001:db8:1::1", peer, dhcpv6.OptInterfaceID([]byte("e0"))).ToBytes()
	reply, err := dhcpv6.RelayMessageFromBytes(ask6(endpointWith(), neutron.MAC{}, packet).message)
	if err != nil || reply.MessageType != dhcpv6.MessageTypeRelayReply || !reply.PeerAddr.Equal(peer) || string(reply.Options.InterfaceID()) != "e0" {
		t.Errorf("got %v, error %v", reply, err)
	}
}

// compressedNames is a long name and many pointers to it, which is costly to expand.
func compressedNames() dhcpv6.Option {
	data := append(append(bytes.Repeat([]byte{1, 'a'}, 300), 0), bytes.Repeat([]byte{0xc0, 0}, 300)...)
	return &dhcpv6.OptionGeneric{OptionCode: dhcpv6.OptionDomainSearchList, OptionData: data}
}

func FuzzAnswer6(f *testing.F) {
	endpoint := endpointWith(withOptions(guestPort, 6, "tag:ipxe6,59", "a", "56", "[::]"))
	nested := &dhcpv6.OptIANA{}
	nested.Options.Add(compressedNames())
	f.Add(message6(solicit, associationOf(1), compressedNames()).ToBytes())
	f.Add(message6(solicit, nested).ToBytes())
	f.Add(message6(renew, serverOf(ownPort), associationOf(1, "2001:db8::99"), dhcpv6.OptRequestedOption(56, 23)).ToBytes())
	f.Add(message6(confirm, associationOf(1, "2001:db8::10")).ToBytes())
	f.Add(relayed(message6(information), "2001:db8:1::1", net.ParseIP("fe80::1"), dhcpv6.OptInterfaceID(make([]byte, 1340))).ToBytes())
	f.Fuzz(func(t *testing.T, packet []byte) {
		var reply reply6
		capAllocation(t, func() { reply = ask6(endpoint, guestPort.MAC, packet[:min(len(packet), maxPacket)]) })
		if _, known := meanings[reply.result]; !known || len(reply.message) > 1450-headers6 {
			t.Fatalf("result %q in %d bytes", reply.result, len(reply.message))
		}
		if reply.address.IsValid() && endpoint.Network.ByAddress(reply.address).MAC != reply.mac {
			t.Fatalf("%s was given to %s", reply.address, reply.mac)
		}
	})
}

func BenchmarkSolicit(b *testing.B) {
	endpoint, packet := endpointWith(), message6(solicit, associationOf(1), dhcpv6.OptRequestedOption(23, 24)).ToBytes()
	b.ReportAllocs()
	for b.Loop() {
		if ask6(endpoint, guestPort.MAC, packet).result != advertised {
			b.Fatal("no address")
		}
	}
}
