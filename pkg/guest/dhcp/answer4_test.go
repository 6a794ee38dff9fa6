package dhcp

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/insomniacslk/dhcp/dhcpv4"
	"pgregory.net/rapid"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

const (
	discover, request, inform = dhcpv4.MessageTypeDiscover, dhcpv4.MessageTypeRequest, dhcpv4.MessageTypeInform
)

func ask4(endpoint *Endpoint, message *dhcpv4.DHCPv4) reply4 {
	return answer4(endpoint, message.ToBytes(), !message.ClientIPAddr.IsUnspecified(), make([]byte, maxPacket))
}

func summary4(reply reply4) string {
	if reply.message == nil {
		return string(reply.result)
	}
	route := [...]string{"broadcast", "MAC", "routing", "relay"}[reply.route]
	if reply.route != byBroadcast {
		route += " to " + reply.to.String()
	}
	return fmt.Sprintf("%s %s from %s by %s", reply.result, netip.AddrFrom4([4]byte(reply.message[atYourIP:])), reply.from, route)
}

func TestDecisions4(t *testing.T) {
	twin, tagged := port(20, "10.0.0.20", "10.0.0.21", "10.2.0.20"), withOptions(port(22, "10.0.0.22"), 4, "client-id", "ff:01:02")
	central := endpointWith(twin, tagged)
	saved, distributed := *central, *central
	saved.Unconfirmed = true
	distributed.Gateways = []netip.Addr{ip("10.0.0.1")}
	distributed.Answers = func(mac neutron.MAC) bool { return mac != twin.MAC }
	guest, wants, chose := guestPort.MAC, func(a string) dhcpv4.Modifier { return withAddress(optRequestedIP, a) },
		func(a string) dhcpv4.Modifier { return withAddress(optServerID, a) }
	infiniBand := func(m *dhcpv4.DHCPv4) { m.HWType, m.ClientHWAddr = 32, nil }
	bootp := func(m *dhcpv4.DHCPv4) { delete(m.Options, optMessageType) }

	for name, c := range map[string]struct {
		endpoint *Endpoint
		message  *dhcpv4.DHCPv4
		want     string
	}{
		"discover":               {central, message4(discover, guest), "offer 10.0.0.10 from 10.0.0.2 by MAC to 10.0.0.10"},
		"broadcast flag":         {central, message4(discover, guest, dhcpv4.WithBroadcast(true)), "offer 10.0.0.10 from 10.0.0.2 by broadcast"},
		"a neighbour's address":  {central, message4(discover, guest, wants("10.0.0.20")), "offer 10.0.0.10 from 10.0.0.2 by MAC to 10.0.0.10"},
		"a neighbour's id":       {central, message4(discover, guest, with(optClientID, 255, 1, 2)), "offer 10.0.0.10 from 10.0.0.2 by MAC to 10.0.0.10"},
		"client id":              {central, message4(discover, strangerMAC, with(optClientID, 255, 1, 2)), "offer 10.0.0.22 from 10.0.0.2 by broadcast"},
		"renews by client id":    {central, message4(request, strangerMAC, from("10.0.0.22"), with(optClientID, 255, 1, 2)), "ack 10.0.0.22 from 10.0.0.2 by routing to 10.0.0.22"},
		"InfiniBand":             {central, message4(discover, guest, infiniBand, with(optClientID, 255, 1, 2)), "offer 10.0.0.22 from 10.0.0.2 by broadcast"},
		"two addresses":          {central, message4(discover, twin.MAC), "offer 10.0.0.21 from 10.0.0.2 by MAC to 10.0.0.21"},
		"the other address":      {central, message4(request, twin.MAC, wants("10.0.0.20")), "ack 10.0.0.20 from 10.0.0.2 by MAC to 10.0.0.20"},
		"its unserved address":   {central, message4(request, twin.MAC, wants("10.2.0.20")), "no_address"},
		"BOOTP":                  {central, message4(discover, guest, bootp), "ack 10.0.0.10 from 10.0.0.2 by MAC to 10.0.0.10"},
		"stranger":               {central, message4(discover, strangerMAC), "unknown_client"},
		"stranger reboots":       {central, message4(request, strangerMAC, wants("10.0.0.10")), "unknown_client"},
		"a DHCP port":            {central, message4(discover, ownPort.MAC), "unknown_client"},
		"DHCP off":               {central, message4(request, darkPort.MAC, wants("10.0.0.99")), "no_address"},
		"selects us":             {central, message4(request, guest, wants("10.0.0.10"), chose("10.0.0.2")), "ack 10.0.0.10 from 10.0.0.2 by MAC to 10.0.0.10"},
		"selects another agent":  {central, message4(request, guest, wants("10.0.0.99"), chose("10.0.0.3")), "other_server"},
		"reboots wrongly":        {central, message4(request, guest, wants("192.0.2.1")), "nak 0.0.0.0 from 10.0.0.2 by broadcast"},
		"renews":                 {central, message4(request, guest, from("10.0.0.10"), dhcpv4.WithBroadcast(true)), "ack 10.0.0.10 from 10.0.0.2 by MAC to 10.0.0.10"},
		"renews wrongly":         {central, message4(request, guest, from("10.0.0.99")), "nak 0.0.0.0 from 10.0.0.2 by broadcast"},
		"requests nothing":       {central, message4(request, guest), "malformed"},
		"saved state renews":     {&saved, message4(request, guest, from("10.0.0.10")), "ack 10.0.0.10 from 10.0.0.2 by MAC to 10.0.0.10"},
		"saved state never NAKs": {&saved, message4(request, guest, from("10.0.0.99")), "unconfirmed"},
		"inform":                 {central, message4(inform, strangerMAC, from("10.0.0.99")), "inform 0.0.0.0 from 10.0.0.2 by routing to 10.0.0.99"},
		"informs as itself":      {central, message4(inform, guest, from("10.0.0.10")), "inform 0.0.0.0 from 10.0.0.2 by MAC to 10.0.0.10"},
		"informs as a neighbour": {central, message4(inform, guest, from("10.0.0.20")), "inform 0.0.0.0 from 10.0.0.2 by routing to 10.0.0.20"},
		"inform from elsewhere":  {central, message4(inform, guest, from("192.0.2.1")), "no_address"},
		"release":                {central, message4(dhcpv4.MessageTypeRelease, guest, chose("10.0.0.2")), "release"},
		"decline":                {central, message4(dhcpv4.MessageTypeDecline, guest, chose("10.0.0.2")), "decline"},
		"a server's message":     {central, message4(dhcpv4.MessageTypeAck, guest), "ignored"},
		"relayed":                {central, message4(discover, remotePort.MAC, via("10.1.0.1")), "offer 10.1.0.11 from 10.0.0.2 by relay to 10.1.0.1"},
		"relayed wrongly":        {central, message4(request, remotePort.MAC, via("10.1.0.1"), wants("10.1.0.9")), "nak 0.0.0.0 from 10.0.0.2 by relay to 10.1.0.1"},
		"link selection":         {central, message4(discover, remotePort.MAC, via("192.0.2.1"), with(optRelayInfo, 5, 4, 10, 1, 0, 0)), "offer 10.1.0.11 from 10.0.0.2 by relay to 192.0.2.1"},
		"foreign relay":          {central, message4(discover, guest, via("192.0.2.1")), "no_address"},
		"wrong segment":          {central, message4(discover, guest, via("10.1.0.1")), "no_address"},
		"remote without a relay": {central, message4(discover, remotePort.MAC), "no_address"},
		"remote renews":          {central, message4(request, remotePort.MAC, from("10.1.0.11")), "ack 10.1.0.11 from 10.0.0.2 by routing to 10.1.0.11"},
		"remote renews wrongly":  {central, message4(request, remotePort.MAC, from("10.1.0.9")), "nak 0.0.0.0 from 10.0.0.2 by routing to 10.1.0.9"},
		"distributed":            {&distributed, message4(request, guest, wants("10.0.0.10"), chose("10.0.0.1")), "ack 10.0.0.10 from 10.0.0.1 by MAC to 10.0.0.10"},
		"distributed elsewhere":  {&distributed, message4(discover, twin.MAC), "not_local"},
		"distributed stranger":   {&distributed, message4(inform, strangerMAC, from("10.0.0.99")), "unknown_client"},
	} {
		if got := summary4(ask4(c.endpoint, c.message)); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestLeaseFields(t *testing.T) {
	relayInfo := []byte{1, 2, 'e', '0'}
	reply := ask4(endpointWith(), message4(request, guestPort.MAC, withAddress(optRequestedIP, "10.0.0.10"),
		with(optRequestList, 3, 6, 12, 15, 121, 6), with(optFQDN, 4, 0, 0, 0xc0, 3), with(optRelayInfo, relayInfo...)))
	want := dhcpv4.Options{
		53: {5}, 54: {10, 0, 0, 2}, 51: {0, 1, 0x51, 0x80}, 58: {0, 0, 0xa8, 0xc0}, 59: {0, 1, 0x27, 0x50},
		1: {255, 255, 0, 0}, 28: {10, 0, 255, 255}, 26: {5, 0xaa}, 3: {10, 0, 0, 1}, 6: {10, 0, 0, 2},
		12: []byte("host-10-0-0-10"), 15: []byte("lab.test"), 82: relayInfo,
		121: {24, 10, 2, 0, 0, 0, 0, 0, 32, 169, 254, 169, 254, 10, 0, 0, 2, 0, 10, 0, 0, 1},
		81:  []byte("\x07\xff\xff\x0ehost-10-0-0-10\x03lab\x04test\x00"),
	}
	if diff := cmp.Diff(want, decode4(t, reply.message).Options); diff != "" {
		t.Error(diff)
	}
	if !bytes.HasSuffix(reply.message, slices.Concat([]byte{82, 4}, relayInfo, []byte{255})) {
		t.Error("the relay's option is not the last")
	}
}

func TestTimes(t *testing.T) {
	const hour = time.Hour
	for _, c := range []struct {
		lease, t1, t2 time.Duration
		want          string
	}{
		{8 * hour, hour, 2 * hour, "8h0m0s 1h0m0s 2h0m0s"},
		{8 * hour, 9 * hour, 9 * hour, "8h0m0s 4h0m0s 7h0m0s"},
		{8 * hour, 0, hour, "8h0m0s 59m59s 1h0m0s"},
		{time.Second, 0, 0, "2m0s 1m0s 1m45s"},
		{-1, hour, 0, "1193046h28m15s 0s 0s"},
	} {
		network := baseNetwork()
		network.Ports = []neutron.Port{guestPort}
		endpoint := &Endpoint{Network: model.New(network, ownPort, model.Settings{LeaseDuration: c.lease, RenewalTime: c.t1, RebindingTime: c.t2})}
		m := decode4(t, ask4(endpoint, message4(discover, guestPort.MAC)).message)
		if got := fmt.Sprint(m.IPAddressLeaseTime(0), m.IPAddressRenewalTime(0), m.IPAddressRebindingTime(0)); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestBootFields(t *testing.T) {
	long := "http://10.0.0.9/" + strings.Repeat("x", 120)
	endpoint := endpointWith(withOptions(guestPort, 4,
		"tag:!ipxe,bootfile-name", "undionly.kpxe", "tag:ipxe,67", long, "tftp-server", "boot", "server-ip-address", "10.0.0.9"))
	for name, c := range map[string]struct {
		modifiers []dhcpv4.Modifier
		want      []string
	}{
		"a boot ROM":        {[]dhcpv4.Modifier{with(optRequestList, 1)}, []string{"undionly.kpxe", "boot", "", ""}},
		"asks for options":  {[]dhcpv4.Modifier{with(optRequestList, 66, 67)}, []string{"", "", "undionly.kpxe\x00", "boot\x00"}},
		"iPXE, a long name": {[]dhcpv4.Modifier{with(optRequestList, 1), with(optIPXE, 1)}, []string{"", "boot", long + "\x00", ""}},
	} {
		m := decode4(t, ask4(endpoint, message4(discover, guestPort.MAC, c.modifiers...)).message)
		got := []string{m.BootFileName, m.ServerHostName, string(m.Options[67]), string(m.Options[66])}
		if !slices.Equal(got, c.want) || m.ServerIPAddr.String() != "10.0.0.9" {
			t.Errorf("%s: got %q from %s", name, got, m.ServerIPAddr)
		}
	}
}

func TestRepliesKeepTheSizeLimitAndCutNoOption(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		guest, values, wishes, needed := guestPort, map[byte]string{}, []byte{1}, 0
		for i, length := range rapid.SliceOfN(rapid.IntRange(1, 255), 0, 12).Draw(t, "lengths") {
			code := byte(200 + i)
			values[code], wishes, needed = strings.Repeat(string(rune('t'+i%7)), length), append(wishes, code), needed+2+length
			guest = withOptions(guest, 4, fmt.Sprint(code), values[code])
		}
		size := rapid.Uint16Range(0, 2000).Draw(t, "size")
		reply := ask4(endpointWith(guest), message4(discover, guest.MAC, with(optRequestList, wishes...), dhcpv4.WithOption(dhcpv4.OptMaxMessageSize(size))))
		limit := min(max(int(size), 576), 1450) - headers4
		if len(reply.message) > limit || len(reply.message) < minMessage4 {
			t.Fatalf("%d bytes, with a limit of %d", len(reply.message), limit)
		}
		m := decode4(t, reply.message)
		for code, value := range values {
			if got, sent := m.Options[code]; sent && string(got) != value || !sent && atOptions+50+needed <= limit {
				t.Fatalf("option %d is %q, want %q", code, got, value)
			}
		}
		if m.IPAddressLeaseTime(0) == 0 || m.SubnetMask() == nil {
			t.Fatal("an essential option is missing")
		}
	})
}

func FuzzAnswer4(f *testing.F) {
	endpoint := endpointWith(withOptions(guestPort, 4, "tag:ipxe,67", "a", "255", "10.0.0.9", "T1", "60", "200", strings.Repeat("x", 255), "61", "ab"))
	f.Add(message4(discover, guestPort.MAC, with(optFQDN, 4, 0, 0, 0xc0, 3), with(optOverload, 3)).ToBytes(), false)
	f.Add(message4(request, guestPort.MAC, from("10.0.0.10"), with(optRequestList, 200, 121, 249, 67), with(optRelayInfo, make([]byte, 255)...)).ToBytes(), true)
	f.Add(message4(request, remotePort.MAC, via("10.1.0.1"), withAddress(optRequestedIP, "10.1.0.9"), with(optRelayInfo, 11, 4, 10, 1, 0, 1)).ToBytes(), true)
	f.Add(message4(inform, strangerMAC, from("10.0.0.99"), with(optClientID, 0, 'a', 'b')).ToBytes(), true)
	f.Fuzz(func(t *testing.T, packet []byte, unicast bool) {
		var reply reply4
		capAllocation(t, func() {
			reply = answer4(endpoint, packet[:min(len(packet), maxPacket)], unicast, make([]byte, maxPacket))
		})
		if _, known := meanings[reply.result]; !known {
			t.Fatalf("result %q", reply.result)
		}
		if reply.message == nil {
			return
		}
		given := address4(decode4(t, reply.message).YourIPAddr.To4())
		if given.IsValid() && endpoint.Network.ByAddress(given).MAC != reply.mac {
			t.Fatalf("%s was given to %s", given, reply.mac)
		}
		if !reply.from.Is4() || reply.route != byBroadcast && !reply.to.Is4() {
			t.Fatalf("cannot deliver from %s to %s", reply.from, reply.to)
		}
	})
}

// stormNetwork has ports with the numbers 256 and up.
func stormNetwork(count int) (*Endpoint, []neutron.Port) {
	ports := make([]neutron.Port, count)
	for i := range ports {
		ports[i] = port(256+i, fmt.Sprintf("10.0.%d.%d", 1+i>>8, i&255))
	}
	return endpointWith(ports...), ports
}

func stormMessages(p neutron.Port) [2][]byte {
	common := []dhcpv4.Modifier{dhcpv4.WithBroadcast(true), with(optRequestList, 1, 3, 6, 15, 26, 28, 121)}
	selecting := append(common, with(optRequestedIP, p.FixedIPs[0].Address.AsSlice()...), withAddress(optServerID, "10.0.0.2"))
	return [2][]byte{message4(discover, p.MAC, common...).ToBytes(), message4(request, p.MAC, selecting...).ToBytes()}
}

func BenchmarkExchange4(b *testing.B) {
	endpoint, ports := stormNetwork(1000)
	messages, buffer := stormMessages(ports[500]), make([]byte, maxPacket)
	b.ReportAllocs()
	for b.Loop() {
		if answer4(endpoint, messages[0], false, buffer).result != offered || answer4(endpoint, messages[1], false, buffer).result != acked {
			b.Fatal("no lease")
		}
	}
}
