// Package addr derives and converts MAC and IP addresses.
package addr

import (
	"encoding/binary"
	"math/bits"
	"net"
	"net/netip"
)

// LinkLocal returns the IPv6 link-local address that the kernel derives from a MAC (RFC 4291, appendix A).
func LinkLocal(mac [6]byte) netip.Addr {
	return netip.AddrFrom16([16]byte{
		0: 0xfe, 1: 0x80, 8: mac[0] ^ 0x02, 9: mac[1], 10: mac[2], 11: 0xff, 12: 0xfe, 13: mac[3], 14: mac[4], 15: mac[5],
	})
}

// MACOfLinkLocal is the inverse of LinkLocal. It reports false for an address that was not formed that way.
func MACOfLinkLocal(address netip.Addr) (mac [6]byte, ok bool) {
	a := address.As16()
	mac = [6]byte{a[8] ^ 0x02, a[9], a[10], a[13], a[14], a[15]}
	return mac, LinkLocal(mac) == address.WithZone("")
}

// EUI64 returns the address that SLAAC forms from a /64 prefix and a MAC.
func EUI64(prefix netip.Prefix, mac [6]byte) netip.Addr {
	address := LinkLocal(mac).As16()
	network := prefix.Addr().As16()
	copy(address[:8], network[:8])
	return netip.AddrFrom16(address)
}

// After counts on from an address.
func After[Count int | uint64](first netip.Addr, steps Count) netip.Addr {
	bytes := first.As16()
	sum, carry := bits.Add64(binary.BigEndian.Uint64(bytes[8:]), uint64(steps), 0)
	binary.BigEndian.PutUint64(bytes[8:], sum)
	binary.BigEndian.PutUint64(bytes[:], binary.BigEndian.Uint64(bytes[:])+carry)
	return netip.AddrFrom16(bytes).Unmap()
}

// Single is the prefix that holds one address.
func Single(address netip.Addr) netip.Prefix { return netip.PrefixFrom(address, address.BitLen()) }

// FromIP is invalid for a nil IP, and never IPv4-mapped.
func FromIP(ip net.IP) netip.Addr {
	address, _ := netip.AddrFromSlice(ip)
	return address.Unmap()
}

// FromIPNet keeps the host bits. It is invalid for nil.
func FromIPNet(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.Prefix{}
	}
	length, _ := network.Mask.Size()
	return netip.PrefixFrom(FromIP(network.IP), length)
}

// IPNet keeps the host bits.
func IPNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}

// MAC is zero for a device without a hardware address.
func MAC(address net.HardwareAddr) (mac [6]byte) {
	copy(mac[:], address)
	return mac
}

// Hardware is nil for the zero MAC.
func Hardware(mac [6]byte) net.HardwareAddr {
	if mac == ([6]byte{}) {
		return nil
	}
	return mac[:]
}
