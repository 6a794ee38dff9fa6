package nflog

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor/listen"
	"netagent/pkg/guest/monitor/listen/listentest"
	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

var (
	tag = guest.LogTag{Event: neutron.LogDrop, Port: "00000000-0000-4000-8000-000000000001"}
	ip  = netip.MustParseAddr
)

func fromHex(text string) []byte {
	data, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		panic(err)
	}
	return data
}

const (
	addresses4 = "c0000201 0a000005"
	addresses6 = "20010db8000000000000000000000001 20010db8000000000000000000000002"
	udpBytes   = "0035 1770 0009 abcd"
)

func ipv4Of(words, protocol uint8, offset uint16) *guest.IPv4Header {
	return &guest.IPv4Header{
		Source: ip("192.0.2.1"), Destination: ip("10.0.0.5"), HeaderWords: words, TOS: 0x10, Flags: 2, TTL: 63, Protocol: protocol,
		TotalLength: 60, Identification: 7, FragmentOffset: offset, Checksum: 0x1234,
	}
}

func ipv6Of(next uint8) *guest.IPv6Header {
	return &guest.IPv6Header{
		Source: ip("2001:db8::1"), Destination: ip("2001:db8::2"), TrafficClass: 0xab, FlowLabel: 0xcdef1, PayloadLength: 32, NextHeader: next, HopLimit: 63,
	}
}

var udp = &guest.UDPHeader{SourcePort: 53, DestinationPort: 6000, Length: 9, Checksum: 0xabcd}

var packets = map[string]struct {
	hex  string
	want guest.LoggedPacket
}{
	"TCP": {"4510 003c 0007 4000 3f06 1234" + addresses4 + "9c40 0050 00000001 00000002 a0c2 faf0 beef 0003", guest.LoggedPacket{
		IPv4: ipv4Of(5, 6, 0), TCP: &guest.TCPHeader{
			SourcePort: 40000, DestinationPort: 80, Sequence: 1, Acknowledgment: 2, HeaderWords: 10, Flags: 0xc2, Window: 64240, Checksum: 0xbeef, Urgent: 3,
		},
	}},
	"ICMP": {"4510 003c 0007 4000 3f01 1234" + addresses4 + "0800 f00d 0005 0006", guest.LoggedPacket{
		IPv4: ipv4Of(5, 1, 0), ICMP: &guest.ICMPHeader{Type: 8, Checksum: 0xf00d, Identifier: 5, Sequence: 6},
	}},
	"UDP behind options":       {"4610 003c 0007 4000 3f11 1234" + addresses4 + "01010101" + udpBytes, guest.LoggedPacket{IPv4: ipv4Of(6, 17, 0), UDP: udp}},
	"a later fragment":         {"4510 003c 0007 4009 3f11 1234" + addresses4 + udpBytes, guest.LoggedPacket{IPv4: ipv4Of(5, 17, 9)}},
	"a header below 20 bytes":  {"4110 003c 0007 4000 3f11 1234" + addresses4 + udpBytes, guest.LoggedPacket{IPv4: ipv4Of(1, 17, 0)}},
	"a header beyond the end":  {"4f10 003c 0007 4000 3f11 1234" + addresses4 + udpBytes, guest.LoggedPacket{IPv4: ipv4Of(15, 17, 0)}},
	"half a TCP header":        {"4510 003c 0007 4000 3f06 1234" + addresses4 + udpBytes, guest.LoggedPacket{IPv4: ipv4Of(5, 6, 0)}},
	"ICMPv6 in IPv4":           {"4510 003c 0007 4000 3f3a 1234" + addresses4 + udpBytes, guest.LoggedPacket{IPv4: ipv4Of(5, 58, 0)}},
	"a later IPv6 fragment":    {"6abcdef1 0020 2c3f" + addresses6 + "1100 0008 00000001" + udpBytes, guest.LoggedPacket{IPv6: ipv6Of(44)}},
	"an extension without end": {"6abcdef1 0020 3c3f" + addresses6 + "11ff 000000000000" + udpBytes, guest.LoggedPacket{IPv6: ipv6Of(60)}},
	"UDP behind extensions": {
		"6abcdef1 0020 003f" + addresses6 + "2c01 0000000000000000000000000000 3300 0001 00000001 1101 00000000000000000000" + udpBytes,
		guest.LoggedPacket{IPv6: ipv6Of(0), UDP: udp},
	},
	"no IP": {"00", guest.LoggedPacket{}},
}

func datagramOf(payload []byte) []byte {
	message := nl.NewNetlinkRequest(packetMessage, 0)
	message.AddData(&nl.Nfgenmsg{})
	message.AddData(nl.NewRtAttr(nfulaPrefix, nl.ZeroTerminated(tag.Prefix())))
	message.AddData(nl.NewRtAttr(nfulaTimestamp, make([]byte, timestampSize)))
	message.AddData(nl.NewRtAttr(nfulaHWHeader, make([]byte, ethernetHeader)))
	message.AddData(nl.NewRtAttr(nfulaPayload, payload))
	return message.Serialize()
}

func TestHeadersAreReadWhereTheyAreWhole(t *testing.T) {
	for name, c := range packets {
		var got guest.LoggedPacket
		parseIP(fromHex(c.hex), &got)
		if !reflect.DeepEqual(got, c.want) {
			text, _ := json.Marshal(got)
			t.Errorf("%s: got %s", name, text)
		}
	}
}

// FuzzDatagram has data be a packet, and a whole datagram. What is read must reach the agent as it is, or the socket
// would be stuck on it.
func FuzzDatagram(f *testing.F) {
	for _, c := range packets {
		f.Add(fromHex(c.hex))
		f.Add(datagramOf(fromHex(c.hex)))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		wrapped := parseDatagram(datagramOf(data[:min(len(data), longestDatagram)]))
		if len(wrapped) != 1 || wrapped[0].LogTag != tag {
			t.Fatalf("one packet is read as %+v", wrapped)
		}
		read := append(wrapped, parseDatagram(data)...)
		var arrived []guest.LoggedPacket
		text, err := json.Marshal(read)
		if err := errors.Join(err, json.Unmarshal(text, &arrived)); err != nil || !reflect.DeepEqual(read, arrived) {
			t.Errorf("%+v arrives as %+v: %v", read, arrived, err)
		}
	})
}

// logAll returns a namespace that logs what its peer sends to it.
func logAll(t *testing.T) (logged, peer nettest.Place) {
	logged, peer = nettest.NewPlace(t), nettest.NewPlace(t)
	nettest.Join(t, logged, "qr", peer, "eth0")
	logged.Sh(t, `ip link set qr address 02:00:00:00:00:01; ip address add 10.0.0.1/24 dev qr
		iptables -A INPUT -j NFLOG --nflog-group %d --nflog-prefix %s`, guest.LogGroup, tag.Prefix())
	peer.Sh(t, "ip link set eth0 address 02:00:00:00:00:02; ip address add 10.0.0.2/24 dev eth0")
	return logged, peer
}

func TestAPacketStaysInItsSocketUntilItIsDelivered(t *testing.T) {
	logged, peer := logAll(t)
	offered, verdicts := make(chan guest.LoggedPacket), make(chan error)
	reader, err := Start(listentest.Open(t, guest.FirewallLog, logged, ""), func(ctx context.Context, packets []guest.LoggedPacket) error {
		offered <- packets[0]
		return <-verdicts
	})
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	next := func(verdict error) guest.LoggedPacket {
		select {
		case packet := <-offered:
			verdicts <- verdict
			return packet
		case <-time.After(time.Minute):
			panic("no packet is offered")
		}
	}
	peer.Sh(t, "ping -c1 -s1400 -t9 10.0.0.1")
	first := next(errors.New("not now"))
	ethernet := guest.EthernetHeader{Destination: neutron.MAC{2, 5: 1}, Source: neutron.MAC{2, 5: 2}, EtherType: unix.ETH_P_IP}
	if first.LogTag != tag || *first.Ethernet != ethernet || first.IPv4.Source != ip("10.0.0.2") || first.IPv4.TTL != 9 ||
		first.IPv4.TotalLength != 1428 || first.ICMP.Type != 8 {
		text, _ := json.Marshal(first)
		t.Errorf("a ping is read as %s", text)
	}
	if again := next(nil); !reflect.DeepEqual(again, first) {
		t.Errorf("after an error comes %+v, not %+v", again, first)
	}
	peer.Sh(t, "ping -c1 10.0.0.1")
	if second := next(nil); second.Sequence != first.Sequence+1 {
		t.Errorf("packet %d follows packet %d", second.Sequence, first.Sequence)
	}
}

func TestAGroupThatIsTakenIsReported(t *testing.T) {
	place := nettest.NewPlace(t)
	first := listentest.Open(t, guest.FirewallLog, place, "")
	defer socket.Close(first...)
	opened, err := listen.Open(spec.Namespace(place), []socket.Binding{first[0].Binding})
	if len(opened) > 0 || !errors.Is(err, unix.EADDRINUSE) || !strings.Contains(err.Error(), fmt.Sprint("group ", guest.LogGroup)) {
		t.Errorf("a second reader gets %v, with the error %v", opened, err)
	}
}

// The kernel asks for the capability in whoever sends, and not only in whoever opened the socket.
func TestTheSocketGivesNoPowerWithoutCapabilities(t *testing.T) {
	logged, _ := logAll(t)
	sockets := listentest.Open(t, guest.FirewallLog, logged, "")
	defer socket.Close(sockets...)
	fd := sockets[0].FD
	const ctnetlinkDelete, nfulnlMsgConfig, nfulaCfgCmd, unbind = 2, 1, 1, 2
	orders := map[string]*nl.NetlinkRequest{}
	order := func(name string, kind int, group uint16, attributes ...nl.NetlinkRequestData) {
		orders[name] = nl.NewNetlinkRequest(kind, unix.NLM_F_ACK)
		orders[name].Data = slices.Concat([]nl.NetlinkRequestData{&nl.Nfgenmsg{ResId: nl.Swap16(group)}}, attributes)
	}
	order("flush conntrack", unix.NFNL_SUBSYS_CTNETLINK<<8|ctnetlinkDelete, 0)
	order("ask nftables", unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0)
	order("leave the group", unix.NFNL_SUBSYS_ULOG<<8|nfulnlMsgConfig, guest.LogGroup, nl.NewRtAttr(nfulaCfgCmd, []byte{unbind}))
	refusal := func(request *nl.NetlinkRequest) (refused unix.Errno) {
		if _, err := unix.Write(fd, request.Serialize()); err != nil {
			t.Error(err)
		}
		answer := make([]byte, longestDatagram)
		for _, err := unix.Read(fd, answer); err == nil; _, err = unix.Read(fd, answer) {
			if binary.NativeEndian.Uint16(answer[4:]) == unix.NLMSG_ERROR {
				refused = unix.Errno(-int32(binary.NativeEndian.Uint32(answer[unix.SizeofNlMsghdr:])))
			}
		}
		return refused
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		// The thread ends with the goroutine.
		runtime.LockOSThread()
		if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0]); err != nil {
			t.Error(err)
		}
		for name, request := range orders {
			if got := refusal(request); got != unix.EPERM {
				t.Errorf("%s: %v", name, got)
			}
		}
		for _, peer := range []*unix.SockaddrNetlink{{Pid: 1}, {Groups: 1}} {
			if connected, sent := unix.Connect(fd, peer), unix.Sendto(fd, []byte("."), 0, peer); !errors.Is(connected, unix.EPERM) || !errors.Is(sent, unix.EPERM) {
				t.Errorf("to %+v: connect gives %v, and sendto %v", peer, connected, sent)
			}
		}
	}()
	<-done
	for name, request := range orders {
		if got := refusal(request); got != 0 {
			t.Errorf("%s proves nothing, as root gets %v", name, got)
		}
	}
}
