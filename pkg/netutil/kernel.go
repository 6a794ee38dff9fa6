package netutil

import (
	"errors"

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

// hostLink looks a device up outside all named namespaces. It is nil if missing.
func hostLink(name string) (netlink.Link, error) {
	return namespace.LinkByName(new(netlink.Handle), name)
}

// findLink is nil if the device or the namespace is missing.
func findLink(ns spec.Namespace, name string) (netlink.Link, error) {
	kernel, err := namespace.Netlink(ns)
	if err != nil {
		return nil, namespace.IgnoreMissing(err)
	}
	defer kernel.Close()
	return namespace.LinkByName(kernel, name)
}

// deleteLink uses a handle of its own, so that several of these slow calls can wait side by side.
func deleteLink(ns spec.Namespace, link netlink.Link) error {
	kernel, err := namespace.Netlink(ns)
	if err != nil {
		return err
	}
	defer kernel.Close()
	return ignore(kernel.LinkDel(link), unix.ENODEV)
}

func isVeth(link netlink.Link) bool { return link != nil && link.Type() == "veth" }

// ignore drops an error that is as good as success.
func ignore(err, harmless error) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}
