package netutil

import (
	"fmt"
	"io/fs"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// outerName names the end of a port's veth that stays on the host.
func outerName(device string) string {
	suffix, _ := deviceSuffix(device)
	return "tap" + suffix
}

func arePair(a, b netlink.Link) bool {
	return isVeth(a) && isVeth(b) && a.Attrs().ParentIndex == b.Attrs().Index && b.Attrs().ParentIndex == a.Attrs().Index
}

// addVeth makes the far end in its namespace at once: moving it there would take 18 ms.
func addVeth(add func(netlink.Link) error, near spec.Link, far spec.Peer) error {
	target, err := namespace.Open(far.Namespace)
	if err != nil {
		return err
	}
	defer target.Close()
	attributes := netlink.NewLinkAttrs()
	attributes.Name = near.Name
	attributes.MTU = near.MTU
	attributes.HardwareAddr = addr.Hardware(near.MAC)
	veth := netlink.NewVeth(attributes)
	veth.PeerName = far.Name
	veth.PeerHardwareAddr = addr.Hardware(far.MAC)
	veth.PeerNamespace = netlink.NsFd(target)
	return add(veth)
}

// addPortVeth makes a port's veth and returns the outer end, which is up. An older outer end leads to a namespace
// that the port has left, and goes.
func addPortVeth(ns spec.Namespace, link spec.Link) (netlink.Link, error) {
	name := outerName(link.Name)
	if err := deleteOuterEnd(name); err != nil {
		return nil, err
	}
	if err := addVeth(netlink.LinkAdd, spec.Link{Name: name, MTU: link.MTU}, spec.Peer{Namespace: ns, Name: link.Name, MAC: link.MAC}); err != nil {
		return nil, err
	}
	outer, err := netlink.LinkByName(name)
	if err != nil {
		return nil, err
	}
	return outer, setUpWithoutIPv6(outer)
}

func deleteOuterEnd(name string) error {
	outer, err := hostLink(name)
	if !isVeth(outer) {
		return err
	}
	return ignore(netlink.LinkDel(outer), unix.ENODEV)
}

// setUpWithoutIPv6 brings a device of the host up without IPv6, through which tenants could reach the host itself.
func setUpWithoutIPv6(device netlink.Link) error {
	if err := ignore(namespace.WriteSysctl(spec.DisableIPv6(device.Attrs().Name)), fs.ErrNotExist); err != nil {
		return err
	}
	return netlink.LinkSetUp(device)
}

// reconcileOuterEnd keeps an outer end up and at its link's MTU.
func reconcileOuterEnd(outer netlink.Link, link spec.Link) []step {
	name := outer.Attrs().Name
	mtuDiffers := link.MTU != 0 && outer.Attrs().MTU != link.MTU
	if namespace.IsUp(outer) && !mtuDiffers {
		return nil
	}
	return []step{{spec.Changed(spec.KindLink, fmt.Sprintf("%s on the host up, with the MTU of %s", name, link.Name)), func() error {
		// The MTU goes first: one that rises past 1280 turns IPv6 on again.
		if mtuDiffers {
			if err := netlink.LinkSetMTU(outer, link.MTU); err != nil {
				return err
			}
		}
		return setUpWithoutIPv6(outer)
	}}}
}

// disableTxChecksum is `ethtool -K DEVICE tx off` in the calling thread's namespace.
func disableTxChecksum(device string) error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request := struct {
		name [unix.IFNAMSIZ]byte
		data *[2]uint32
		_    [16]byte
	}{data: &[2]uint32{unix.ETHTOOL_STXCSUM, 0}}
	copy(request.name[:unix.IFNAMSIZ-1], device)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return fmt.Errorf("turn checksum offload off on %s: %w", device, errno)
	}
	return nil
}
