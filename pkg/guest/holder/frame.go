package holder

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/mdlayher/ndp"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/neutron"
)

// Offsets in an Ethernet frame that holds ARP (RFC 826) or a neighbour advertisement (RFC 4861).
const (
	sourceMAC, etherType = 6, 12

	arpOperation, arpSender, arpTarget, arpEnd = 20, 28, 38, 42

	nextHeader, hopLimit                = 20, 21
	icmpType, advertFlags, advertTarget = 54, 58, 62
	longestHeader                       = 78
)

const (
	arpRequest, arpReply = 1, 2
	solicitedFlag        = 0x40
)

// statement is a machine's word that it holds an address.
type statement struct {
	address netip.Addr
	sender  neutron.MAC
	// unasked marks a gratuitous ARP or an unsolicited advertisement.
	unasked bool
}

// parse takes the frame's source for the holder's MAC, since that is what port security checks.
func parse(frame []byte) (heard statement, ok bool) {
	if len(frame) < arpEnd {
		return heard, false
	}
	heard.sender = neutron.MAC(frame[sourceMAC:etherType])
	switch kind := binary.BigEndian.Uint16(frame[etherType:]); {
	case kind == unix.ETH_P_ARP:
		heard.address = netip.AddrFrom4([4]byte(frame[arpSender:]))
		heard.unasked = heard.address == netip.AddrFrom4([4]byte(frame[arpTarget:]))
		return heard, heard.unasked || binary.BigEndian.Uint16(frame[arpOperation:]) == arpReply
	case kind == unix.ETH_P_IPV6 && len(frame) >= longestHeader:
		heard.address = netip.AddrFrom16([16]byte(frame[advertTarget:]))
		heard.unasked = frame[advertFlags]&solicitedFlag == 0
		isAdvert := frame[nextHeader] == unix.IPPROTO_ICMPV6 && frame[icmpType] == byte(ipv6.ICMPTypeNeighborAdvertisement)
		return heard, isAdvert && frame[hopLimit] == ndp.HopLimit
	}
	return heard, false
}

// question asks one machine whether it holds an address, and changes nothing that it knows of the router: for IPv4 it
// is a probe (RFC 5227), and for IPv6 it comes from the link-local address of the asking MAC.
func question(from, to neutron.MAC, address netip.Addr) []byte {
	frame := slices.Concat(to[:], from[:])
	if address.Is4() {
		frame = binary.BigEndian.AppendUint16(frame, unix.ETH_P_ARP)
		frame = binary.BigEndian.AppendUint16(frame, unix.ARPHRD_ETHER)
		frame = binary.BigEndian.AppendUint16(frame, unix.ETH_P_IP)
		const macLength, addressLength = 6, 4
		frame = append(frame, macLength, addressLength, 0, arpRequest)
		return slices.Concat(frame, from[:], make([]byte, addressLength+macLength), address.AsSlice())
	}
	source := addr.LinkLocal(from)
	group, groupErr := ndp.SolicitedNodeMulticast(address)
	message, err := ndp.MarshalMessageChecksum(&ndp.NeighborSolicitation{
		TargetAddress: address, Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Source, Addr: from[:]}},
	}, source, group)
	if groupErr != nil || err != nil {
		return nil // Only an address of neither family comes here.
	}
	frame = binary.BigEndian.AppendUint16(frame, unix.ETH_P_IPV6)
	frame = append(frame, ipv6.Version<<4, 0, 0, 0, 0, byte(len(message)), unix.IPPROTO_ICMPV6, ndp.HopLimit)
	return slices.Concat(frame, source.AsSlice(), group.AsSlice(), message)
}
