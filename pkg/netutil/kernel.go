package netutil

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// netlinkTimeout bounds the wait for each of the kernel's answers.
const netlinkTimeout = 10 * time.Second

// The library applies this only to the sockets that it opens for a single call.
func init() { _ = netlink.SetSocketTimeout(netlinkTimeout) }

// newRouteHandle opens a handle in the calling thread's namespace, of the routing family only: for any other, it
// would talk to the host.
func newRouteHandle() (*netlink.Handle, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	if err := handle.SetSocketTimeout(netlinkTimeout); err != nil {
		handle.Close()
		return nil, err
	}
	return handle, nil
}

// wholeDump repeats a dump that a concurrent change interrupted.
func wholeDump[T any](list func() ([]T, error)) (items []T, err error) {
	for range 5 {
		if items, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}

// dump lists one kind of object. A nil handle, for a missing namespace, lists nothing.
func dump[T any](kernel *netlink.Handle, what string, list func() ([]T, error)) (items []T, err error) {
	if kernel == nil {
		return nil, nil
	}
	if items, err = wholeDump(list); err != nil {
		return nil, fmt.Errorf("list %s: %w", what, err)
	}
	return items, nil
}

func dumpLinks(kernel *netlink.Handle) ([]netlink.Link, error) {
	return dump(kernel, "links", kernel.LinkList)
}

func dumpAddresses(kernel *netlink.Handle) ([]netlink.Addr, error) {
	return dump(kernel, "addresses", func() ([]netlink.Addr, error) { return kernel.AddrList(nil, netlink.FAMILY_ALL) })
}

// dumpRoutes lists the IP routes of every table but the local one.
func dumpRoutes(kernel *netlink.Handle) ([]netlink.Route, error) {
	return dump(kernel, "routes", func() (routes []netlink.Route, err error) {
		anyTable := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
		err = kernel.RouteListFilteredIter(netlink.FAMILY_ALL, anyTable, netlink.RT_FILTER_TABLE, func(route netlink.Route) bool {
			if isIPFamily(route.Family) && route.Table != unix.RT_TABLE_LOCAL {
				routes = append(routes, route)
			}
			return true
		})
		return routes, err
	})
}

func dumpRules(kernel *netlink.Handle) ([]netlink.Rule, error) {
	return dump(kernel, "rules", func() ([]netlink.Rule, error) { return kernel.RuleList(netlink.FAMILY_ALL) })
}

func namesByIndex(links map[string]netlink.Link) map[int]string {
	names := make(map[int]string, len(links))
	for name, link := range links {
		names[link.Attrs().Index] = name
	}
	return names
}

func isIPFamily(family int) bool { return family == unix.AF_INET || family == unix.AF_INET6 }

// foundLink turns "not found" into a nil link.
func foundLink(link netlink.Link, err error) (netlink.Link, error) {
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil, nil
	}
	return link, err
}

// hostLink looks a device up outside all named namespaces. It is nil if missing.
func hostLink(name string) (netlink.Link, error) { return foundLink(netlink.LinkByName(name)) }

// link is nil if the device or the namespace is missing.
func (n Namespace) link(name string) (netlink.Link, error) {
	kernel, err := n.routeHandle()
	if err != nil {
		return nil, unless(err, fs.ErrNotExist)
	}
	defer kernel.Close()
	return foundLink(kernel.LinkByName(name))
}

// deleteLink uses a handle of its own, so that several of these slow calls can wait side by side.
func (n Namespace) deleteLink(link netlink.Link) error {
	kernel, err := n.routeHandle()
	if err != nil {
		return err
	}
	defer kernel.Close()
	return unless(kernel.LinkDel(link), unix.ENODEV)
}

// unless drops an error that is as good as success.
func unless(err error, harmless ...error) error {
	for _, target := range harmless {
		if errors.Is(err, target) {
			return nil
		}
	}
	return err
}

func addressOfIP(ip net.IP) netip.Addr {
	address, _ := netip.AddrFromSlice(ip)
	return address.Unmap()
}

func prefixOfIPNet(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.Prefix{}
	}
	length, _ := network.Mask.Size()
	return netip.PrefixFrom(addressOfIP(network.IP), length)
}

func ipNetOfPrefix(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}

func macOfHardware(address net.HardwareAddr) (mac [6]byte) {
	copy(mac[:], address)
	return mac
}

// hardwareOfMAC is nil for the zero MAC.
func hardwareOfMAC(mac [6]byte) net.HardwareAddr {
	if mac == ([6]byte{}) {
		return nil
	}
	return mac[:]
}

func isUp(link netlink.Link) bool { return link.Attrs().Flags&net.FlagUp != 0 }

func isVeth(link netlink.Link) bool { return link != nil && link.Type() == "veth" }
