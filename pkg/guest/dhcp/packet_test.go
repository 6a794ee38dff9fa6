package dhcp

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

const ethernetHeader = 14

type packetVariant struct {
	data []byte
	ok   bool
}

// packetVariants are made from one request, whose payload has an odd length.
func packetVariants() (original frame, variants map[string]packetVariant) {
	const udp = ipv6.HeaderLen
	original = frame6(guestPort.MAC, message6(information))
	whole := original.bytes()[ethernetHeader:]
	changed := func(at int, data ...byte) []byte { return slices.Concat(whole[:at], data, whole[at+len(data):]) }
	length := len(whole) - udp
	unfinished := ^checksum(whole[atSource6:udp], be16(unix.IPPROTO_UDP), be16(length))
	return original, map[string]packetVariant{
		"whole":               {whole, true},
		"padded":              {slices.Concat(whole, []byte{1, 2, 3}), true},
		"padded within IP":    {append(changed(atLength6, be16(length+1)...), 1), true},
		"unfinished checksum": {changed(udp+atUDPChecksum, be16(int(unfinished))...), true},
		"no checksum":         {changed(udp+atUDPChecksum, 0, 0), false},
		"wrong checksum":      {changed(headers6, 0xee), false},
		"cut short":           {whole[:len(whole)-1], false},
		"half a header":       {whole[:headers6-1], false},
		"IPv4":                {changed(0, 0x45), false},
		"a fragment":          {changed(atProtocol6, unix.IPPROTO_FRAGMENT), false},
		"UDP longer than IP":  {changed(atLength6, be16(length-1)...), false},
		"UDP too short":       {changed(udp+atUDPLength, be16(udpHeader-1)...), false},
	}
}

func TestParsePacket6(t *testing.T) {
	want, variants := packetVariants()
	for name, c := range variants {
		got, ok := parsePacket6(c.data)
		if ok != c.ok || ok && (got.from != want.from || got.to != want.to || !bytes.Equal(got.payload, want.payload)) {
			t.Errorf("%s: got %v, %t", name, got, ok)
		}
	}
}

func TestEncodeMatchesTheTestsOwnFrames(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{4, 16}).Draw(t, "size")
		address := rapid.Custom(func(t *rapid.T) netip.AddrPort {
			drawn, _ := netip.AddrFromSlice(rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "address"))
			return netip.AddrPortFrom(drawn, rapid.Uint16().Draw(t, "port"))
		})
		p := udpPacket{address.Draw(t, "from"), address.Draw(t, "to"), rapid.SliceOfN(rapid.Byte(), 0, maxPacket-headers6).Draw(t, "payload")}
		want := frame{from: p.from, to: p.to, payload: p.payload}.bytes()[ethernetHeader:]
		if got := p.encode(bytes.Repeat([]byte{0xaa}, maxPacket)); !bytes.Equal(got, want) {
			t.Fatalf("got %x, want %x", got, want)
		}
	})
}

func TestAChecksumOfZeroIsSentAsOnes(t *testing.T) {
	f := frame6(guestPort.MAC, message6(information))
	p, buffer := udpPacket{f.from, f.to, []byte{0, 0}}, make([]byte, maxPacket)
	copy(p.payload, p.encode(buffer)[ipv6.HeaderLen+atUDPChecksum:])
	data := p.encode(buffer)
	if _, ok := parsePacket6(data); !ok || !bytes.HasPrefix(data[ipv6.HeaderLen+atUDPChecksum:], be16(0xffff)) {
		t.Errorf("%x is read: %t", data, ok)
	}
}

func FuzzParsePacket6(f *testing.F) {
	_, variants := packetVariants()
	for _, variant := range variants {
		f.Add(variant.data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		data = slices.Clip(data[:min(len(data), maxPacket)])
		got, ok := parsePacket6(data)
		if !ok {
			return
		}
		const atSum = ipv6.HeaderLen + atUDPChecksum
		rebuilt := frame{from: got.from, to: got.to, payload: got.payload}.bytes()[ethernetHeader:]
		if !bytes.Equal(data[atSource6:atSum], rebuilt[atSource6:atSum]) || !bytes.HasPrefix(data[headers6:], got.payload) {
			t.Fatalf("%x was read as %x", data, rebuilt)
		}
		unfinished := ^checksum(data[atSource6:ipv6.HeaderLen], be16(unix.IPPROTO_UDP), be16(udpHeader+len(got.payload)))
		if given := data[atSum:headers6]; !bytes.Equal(given, rebuilt[atSum:headers6]) && !bytes.Equal(given, be16(int(unfinished))) {
			t.Fatalf("the checksum of %x passed", data)
		}
	})
}
