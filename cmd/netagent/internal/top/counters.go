package top

import (
	"errors"
	"net/netip"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/shaping"
	"netagent/pkg/netutil/spec"
)

// routerCounters are what the kernel counts anyway, over a router's namespaces.
type routerCounters struct {
	at                                         time.Time
	inBytes, outBytes, packets                 uint64
	firewallDrops, conntrackDrops, deviceDrops uint64
	// limitDrops are by floating IP or gateway address.
	limitDrops  map[netip.Addr]uint64
	connections int
	err         error
}

// readRouters has an entry for each layout, which is zero for a network.
func readRouters(layouts []inspect.Layout) []routerCounters {
	all := make([]routerCounters, len(layouts))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, layout := range layouts {
		if layout.Kind != inspect.KindRouter {
			continue
		}
		group.Go(func() error {
			counters := &all[i]
			counters.at, counters.limitDrops = time.Now(), map[netip.Addr]uint64{}
			for _, ns := range layout.Namespaces() {
				err := panics.Catch(func() error { return counters.add(spec.Namespace(ns), layout.Devices) })
				counters.err = errors.Join(counters.err, err)
			}
			return nil
		})
	}
	_ = group.Wait()
	return all
}

func (c *routerCounters) add(ns spec.Namespace, devices []inspect.Device) error {
	kernel, err := namespace.Netlink(ns)
	if err != nil {
		return err
	}
	defer kernel.Close()
	usage, usageErr := conntrack.UsageOf(ns)
	c.connections += usage.Entries
	links, linksErr := namespace.Links(kernel)
	for _, link := range links {
		counted := link.Attrs().Statistics
		at := slices.IndexFunc(devices, func(d inspect.Device) bool { return d.Namespace == string(ns) && d.Name == link.Attrs().Name })
		if at < 0 || counted == nil || devices[at].Side == inspect.Peers {
			continue
		}
		c.packets += counted.RxPackets
		c.deviceDrops += counted.RxDropped + counted.TxDropped
		if devices[at].Side == inspect.Outside {
			c.inBytes += counted.RxBytes
			c.outBytes += counted.TxBytes
		}
	}
	limitDrops, limitsErr := shaping.Drops(kernel, links)
	for address, packets := range limitDrops {
		c.limitDrops[address] += packets
	}
	netfilter, err := namespace.OpenNetfilter(ns)
	if err != nil {
		return err
	}
	defer netfilter.Close()
	// A kernel without nftables or conntrack refuses the question, and has dropped nothing by them.
	firewallDrops, _ := firewall.Drops(netfilter)
	conntrackDrops, _ := conntrack.Drops(netfilter)
	c.firewallDrops += firewallDrops
	c.conntrackDrops += conntrackDrops
	return errors.Join(usageErr, linksErr, limitsErr)
}
