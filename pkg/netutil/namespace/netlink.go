package namespace

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

// NetlinkTimeout bounds the wait for each of the kernel's answers.
const NetlinkTimeout = 10 * time.Second

// The library applies this only to the sockets that it opens for a single call.
func init() { _ = netlink.SetSocketTimeout(NetlinkTimeout) }

// NewHandle opens a handle in the calling thread's namespace, of the routing family only: for any other, it
// would talk to the host.
func NewHandle() (*netlink.Handle, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	if err := handle.SetSocketTimeout(NetlinkTimeout); err != nil {
		handle.Close()
		return nil, err
	}
	return handle, nil
}

// Netlink opens a routing handle in the namespace. The error matches fs.ErrNotExist if that is missing.
func Netlink(ns spec.Namespace) (handle *netlink.Handle, err error) {
	err = Do(ns, func() error {
		handle, err = NewHandle()
		return err
	})
	return handle, err
}

// WholeDump repeats a dump that a concurrent change interrupted.
func WholeDump[T any](list func() ([]T, error)) (items []T, err error) {
	for range 5 {
		items, err = list()
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}

// Dump lists one kind of object. A nil handle, for a missing namespace, lists nothing.
func Dump[T any](kernel *netlink.Handle, what string, list func() ([]T, error)) (items []T, err error) {
	if kernel == nil {
		return nil, nil
	}
	items, err = WholeDump(list)
	if err != nil {
		return nil, fmt.Errorf("list %s: %w", what, err)
	}
	return items, nil
}

// Links lists the devices.
func Links(kernel *netlink.Handle) ([]netlink.Link, error) {
	return Dump(kernel, "links", kernel.LinkList)
}

// Addresses lists every device's addresses.
func Addresses(kernel *netlink.Handle) ([]netlink.Addr, error) {
	return Dump(kernel, "addresses", func() ([]netlink.Addr, error) { return kernel.AddrList(nil, netlink.FAMILY_ALL) })
}

// Routes lists the IP routes of every table but the local one.
func Routes(kernel *netlink.Handle) ([]netlink.Route, error) {
	return Dump(kernel, "routes", func() (routes []netlink.Route, err error) {
		anyTable := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
		err = kernel.RouteListFilteredIter(netlink.FAMILY_ALL, anyTable, netlink.RT_FILTER_TABLE, func(route netlink.Route) bool {
			if (route.Family == unix.AF_INET || route.Family == unix.AF_INET6) && route.Table != unix.RT_TABLE_LOCAL {
				routes = append(routes, route)
			}
			return true
		})
		return routes, err
	})
}

// Rules lists the policy routing rules.
func Rules(kernel *netlink.Handle) ([]netlink.Rule, error) {
	return Dump(kernel, "rules", func() ([]netlink.Rule, error) { return kernel.RuleList(netlink.FAMILY_ALL) })
}

// LinkByName is nil if the device is missing.
func LinkByName(kernel *netlink.Handle, name string) (netlink.Link, error) {
	link, err := kernel.LinkByName(name)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil, nil
	}
	return link, err
}

// IsUp reports whether a device is administratively up.
func IsUp(link netlink.Link) bool { return link.Attrs().Flags&net.FlagUp != 0 }
