package netutil

import (
	"errors"
	"io/fs"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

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
func findLink(n spec.Namespace, name string) (netlink.Link, error) {
	kernel, err := namespace.Netlink(n)
	if err != nil {
		return nil, unless(err, fs.ErrNotExist)
	}
	defer kernel.Close()
	return foundLink(kernel.LinkByName(name))
}

// deleteLink uses a handle of its own, so that several of these slow calls can wait side by side.
func deleteLink(n spec.Namespace, link netlink.Link) error {
	kernel, err := namespace.Netlink(n)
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

func isUp(link netlink.Link) bool { return link.Attrs().Flags&net.FlagUp != 0 }

func isVeth(link netlink.Link) bool { return link != nil && link.Type() == "veth" }
