package netutil

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// deviceAddress is an address on a link that exists.
type deviceAddress struct {
	device netlink.Link
	prefix netip.Prefix
}

func newAddress(prefix netip.Prefix) *netlink.Addr {
	address := &netlink.Addr{IPNet: addr.IPNet(prefix)}
	switch {
	case prefix.Addr().Is6():
		address.Flags = unix.IFA_F_NODAD // Neutron hands each address out once
	case prefix.Bits() == 31:
		address.Broadcast = net.IPv4zero.To4() // RFC 3021
	default:
		hostBits := ^uint32(0) >> prefix.Bits()
		address.Broadcast = binary.BigEndian.AppendUint32(nil, binary.BigEndian.Uint32(address.IP)|hostBits)
	}
	return address
}

// linkLocal returns the address that the kernel derives for a device, and whether the plan lets it have that.
func (p *pass) linkLocal(link spec.Link, device netlink.Link) (address netip.Prefix, wanted bool) {
	address = netip.PrefixFrom(addr.LinkLocal(addr.MAC(device.Attrs().HardwareAddr)), 64)
	if device.Attrs().EncapType != "ether" || slices.Contains(link.KeptAddresses, address) {
		return address, false
	}
	wanted = true
	for _, sysctl := range slices.Concat(p.plan.Sysctls, link.Sysctls) {
		directory, name := path.Split(sysctl.Path)
		if scope := path.Base(directory); name == "addr_gen_mode" && (scope == "all" || scope == "default" || scope == link.Name) {
			wanted = sysctl.Value == 0
		}
	}
	return address, wanted
}

func (p *pass) reconcileAddresses() error {
	all, err := namespace.Addresses(p.kernel)
	if err != nil {
		return err
	}
	held := map[int][]netlink.Addr{}
	for _, address := range all {
		held[address.LinkIndex] = append(held[address.LinkIndex], address)
	}
	var unwanted []deviceAddress
	for _, link := range p.plan.Links {
		if device := p.links[link.Name]; device != nil {
			unwanted = append(unwanted, p.addAddresses(link, device, held[device.Attrs().Index])...)
			continue
		}
		for _, prefix := range link.Addresses {
			p.doItem(prefix.Addr(), step{addressChange(spec.ActionAdd, prefix, link.Name), func() error { return unix.ENODEV }})
		}
	}
	var removed []netip.Addr
	for _, address := range unwanted {
		if p.removeAddress(address) {
			removed = append(removed, address.prefix.Addr())
		}
	}
	p.endFlowsOf(removed...)
	return nil
}

func addressChange(action spec.Action, prefix netip.Prefix, device string) spec.Change {
	return spec.Change{Kind: spec.KindAddress, Action: action, Detail: fmt.Sprintf("%s on %s", prefix, device)}
}

// addAddresses returns the addresses to remove once every link has its new ones.
func (p *pass) addAddresses(link spec.Link, device netlink.Link, held []netlink.Addr) (unwanted []deviceAddress) {
	flags := make(map[netip.Prefix]int, len(held))
	heldIPv6 := map[netip.Addr]netip.Prefix{}
	for _, address := range held {
		prefix := addr.FromIPNet(address.IPNet)
		flags[prefix] = address.Flags
		if prefix.Addr().Is6() {
			heldIPv6[prefix.Addr()] = prefix
		}
	}
	wanted := link.Addresses
	linkLocal, wantsLinkLocal := p.linkLocal(link, device)
	// A device that is still down gets it when it is raised.
	if _, has := flags[linkLocal]; wantsLinkLocal && (has || namespace.IsUp(device) && p.deviceHasIPv6(link.Name)) {
		wanted = append(slices.Clip(wanted), linkLocal)
	}
	settled := make(map[netip.Prefix]bool, len(wanted))
	for _, prefix := range wanted {
		if settled[prefix] {
			continue
		}
		settled[prefix] = true
		flag, has := flags[prefix]
		// IPv6 has room for one prefix length an address, and never tries again after DAD has failed.
		if other, found := heldIPv6[prefix.Addr()]; found && (other != prefix || flag&unix.IFA_F_DADFAILED != 0) {
			p.removeAddress(deviceAddress{device, other})
			settled[other] = true
			has = false
		}
		if !has || flag&unix.IFA_F_PERMANENT == 0 {
			if !p.addAddress(deviceAddress{device, prefix}) || !p.write {
				continue
			}
			if link.Announce && prefix != linkLocal {
				p.announce(link.Name, prefix.Addr())
			}
		}
		if !prefix.IsSingleIP() && (p.write || namespace.IsUp(device)) {
			p.connected = append(p.connected, deviceAddress{device, prefix})
		}
	}
	kept := make(map[netip.Addr]bool, len(link.KeptAddresses))
	for _, prefix := range link.KeptAddresses {
		kept[prefix.Addr()] = true
	}
	for _, address := range held {
		prefix := addr.FromIPNet(address.IPNet)
		learned := prefix.Addr().Is6() && address.Flags&unix.IFA_F_PERMANENT == 0
		if !settled[prefix] && !kept[prefix.Addr()] && prefix != linkLocal && !learned && link.Name != "lo" {
			unwanted = append(unwanted, deviceAddress{device, prefix})
		}
	}
	return unwanted
}

func (p *pass) addAddress(address deviceAddress) bool {
	prefix := address.prefix
	return p.doItem(prefix.Addr(), step{addressChange(spec.ActionAdd, prefix, address.device.Attrs().Name), func() error {
		if !prefix.IsValid() || prefix.Addr().Is4In6() || prefix.Addr().IsUnspecified() {
			return errors.New("not an address that a device can have")
		}
		return p.kernel.AddrReplace(address.device, newAddress(prefix))
	}})
}

func (p *pass) removeAddress(address deviceAddress) bool {
	return p.doItem(address.prefix.Addr(), step{addressChange(spec.ActionRemove, address.prefix, address.device.Attrs().Name), func() error {
		p.journal.NoteAddress(address.prefix.Addr())
		err := p.kernel.AddrDel(address.device, &netlink.Addr{IPNet: addr.IPNet(address.prefix)})
		if errors.Is(err, unix.EADDRNOTAVAIL) {
			return p.removePeerAddress(address)
		}
		return err
	}})
}

// removePeerAddress handles a point-to-point address, which the kernel knows by its peer. Any other is gone already.
func (p *pass) removePeerAddress(address deviceAddress) error {
	all, err := namespace.Addresses(p.kernel)
	for _, held := range all {
		if held.Peer != nil && held.LinkIndex == address.device.Attrs().Index && addr.FromIPNet(held.IPNet) == address.prefix {
			return p.kernel.AddrDel(address.device, &netlink.Addr{IPNet: held.IPNet, Peer: held.Peer})
		}
	}
	return err
}

// endFlowsOf ends the flows of removed addresses, except those that only moved within the namespace.
func (p *pass) endFlowsOf(removed ...netip.Addr) {
	if len(removed) == 0 || !p.write {
		return
	}
	gone := make(map[netip.Addr]bool, len(removed))
	for _, address := range removed {
		gone[address] = true
	}
	for _, link := range p.plan.Links {
		for _, prefix := range slices.Concat(link.Addresses, link.KeptAddresses) {
			delete(gone, prefix.Addr())
		}
	}
	for _, address := range removed {
		if gone[address] && !address.IsLinkLocalUnicast() {
			p.endedFlows = append(p.endedFlows, conntrack.OfAddress(address))
		}
	}
}
