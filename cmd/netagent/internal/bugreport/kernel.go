package bugreport

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/vishvananda/netlink"

	"netagent/pkg/inspect"
	"netagent/pkg/netutil/child/environ"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// hostFiles are the system, and the limits that all namespaces share.
var hostFiles = []string{
	"/proc/version", "/etc/os-release", "/proc/loadavg", "/proc/meminfo",
	"/proc/sys/net/netfilter/nf_conntrack_count", "/proc/sys/net/netfilter/nf_conntrack_max",
	"/proc/sys/net/ipv4/neigh/default/gc_thresh3", "/proc/sys/net/ipv6/neigh/default/gc_thresh3", "/proc/sys/fs/inotify/max_user_instances",
}

// sections is a text with headings. What cannot be read has its error in its place.
type sections struct{ strings.Builder }

func (s *sections) add(heading, text string, err error) {
	fmt.Fprintf(s, "# %s\n%s\n", heading, strings.TrimSpace(text))
	if err != nil {
		fmt.Fprintln(s, err)
	}
	fmt.Fprintln(s)
}

func lines[T any](items []T, line func(T) string) string {
	var text strings.Builder
	for _, item := range items {
		fmt.Fprintln(&text, line(item))
	}
	return text.String()
}

func describeHost(ctx context.Context, version string) inspect.Document {
	var s sections
	s.add("netagent", version, nil)
	for _, path := range hostFiles {
		text, err := os.ReadFile(path)
		s.add(path, string(text), err)
	}
	iptables, err := output(ctx, func(start func() error) error { return start() }, "iptables", "--version")
	s.add("iptables", iptables, err)
	namespaces, err := namespace.List()
	s.add("namespaces", lines(namespaces, func(ns spec.Namespace) string { return string(ns) }), err)
	return document("host.txt", s.String(), nil)
}

// describeNamespace reads no IPsec state, which holds keys, and lists no connection.
func describeNamespace(ctx context.Context, ns spec.Namespace) inspect.Document {
	name := "namespaces/" + string(ns) + ".txt"
	kernel, err := namespace.Netlink(ns)
	if err != nil {
		return document(name, "", err)
	}
	defer kernel.Close()
	var s sections
	links, err := namespace.Links(kernel)
	devices := map[int]string{}
	s.add("devices", lines(links, func(link netlink.Link) string {
		l := link.Attrs()
		devices[l.Index] = l.Name
		return fmt.Sprintf("%d %s %s %s mtu %d %s %+v", l.Index, l.Name, link.Type(), l.HardwareAddr, l.MTU, l.Flags, l.Statistics)
	}), err)
	addresses, err := namespace.Addresses(kernel)
	s.add("addresses", lines(addresses, func(a netlink.Addr) string {
		return fmt.Sprintf("%s dev %s flags %#x", a.IPNet, devices[a.LinkIndex], a.Flags)
	}), err)
	routes, err := namespace.Routes(kernel)
	s.add("routes", lines(routes, netlink.Route.String), err)
	rules, err := namespace.Rules(kernel)
	s.add("rules", lines(rules, func(r netlink.Rule) string { return strings.TrimSpace(r.String() + " " + r.IifName) }), err)
	neighbours, err := namespace.Dump(kernel, "neighbours", func() ([]netlink.Neigh, error) { return kernel.NeighList(0, netlink.FAMILY_ALL) })
	s.add("neighbours", lines(neighbours, func(n netlink.Neigh) string {
		return fmt.Sprintf("%s dev %s lladdr %s state %#x", n.IP, devices[n.LinkIndex], n.HardwareAddr, n.State)
	}), err)
	usage, err := conntrack.UsageOf(ns)
	s.add("conntrack", fmt.Sprintf("%d of %d", usage.Entries, usage.Limit), err)
	for _, program := range []string{"iptables-save", "ip6tables-save"} {
		text, err := output(ctx, func(start func() error) error { return namespace.Do(ns, start) }, program, "--counters")
		s.add(program, text, err)
	}
	return document(name, s.String(), nil)
}

func output(ctx context.Context, enter func(start func() error) error, program string, args ...string) (string, error) {
	var text bytes.Buffer
	command := exec.CommandContext(ctx, program, args...)
	command.Env = environ.Minimal()
	command.Stdout, command.Stderr = &text, &text
	if err := enter(command.Start); err != nil {
		return "", err
	}
	err := command.Wait()
	return text.String(), errors.Join(err, ctx.Err())
}
