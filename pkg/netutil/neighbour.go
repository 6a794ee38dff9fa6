package netutil

import (
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// neighbourKey is a neighbour less its MAC.
func neighbourKey(n spec.Neighbour) spec.Neighbour {
	return spec.Neighbour{Device: n.Device, Address: n.Address, Proxy: n.Proxy}
}

func describeNeighbour(n spec.Neighbour) string {
	if n.Proxy {
		return fmt.Sprintf("proxy for %s on %s", n.Address, n.Device)
	}
	return fmt.Sprintf("%s at %s on %s", n.Address, addr.Hardware(n.MAC), n.Device)
}

// readNeighbours lists the permanent and proxy entries on these devices.
func readNeighbours(kernel *netlink.Handle, links map[string]netlink.Link) (held []spec.Neighbour, err error) {
	names := namesByIndex(links)
	for _, list := range []func(int, int) ([]netlink.Neigh, error){kernel.NeighList, kernel.NeighProxyList} {
		entries, err := namespace.Dump(kernel, "neighbours", func() ([]netlink.Neigh, error) { return list(0, netlink.FAMILY_ALL) })
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			proxy := entry.Flags&netlink.NTF_PROXY != 0
			if name := names[entry.LinkIndex]; name != "" && isIPFamily(entry.Family) && (proxy || entry.State&netlink.NUD_PERMANENT != 0) {
				held = append(held, spec.Neighbour{Device: name, Address: addr.FromIP(entry.IP), MAC: addr.MAC(entry.HardwareAddr), Proxy: proxy})
			}
		}
	}
	return held, nil
}

func (p *pass) reconcileNeighbours() error {
	// To list one namespace's neighbours, the kernel walks those of all.
	if p.created && len(p.plan.Neighbours) == 0 {
		return nil
	}
	held, err := readNeighbours(p.kernel, p.links)
	if err != nil {
		return err
	}
	present := make(map[spec.Neighbour]bool, len(held))
	for _, neighbour := range held {
		present[neighbour] = true
	}
	wanted := make(map[spec.Neighbour]bool, len(p.plan.Neighbours))
	for _, neighbour := range p.plan.Neighbours {
		if neighbour.Proxy {
			neighbour = neighbourKey(neighbour)
		}
		// Of two entries for one address the first counts, or they would replace each other for ever.
		if !present[neighbour] && !wanted[neighbourKey(neighbour)] {
			p.writeNeighbour(spec.ActionAdd, neighbour, p.kernel.NeighSet)
		}
		wanted[neighbourKey(neighbour)] = true
	}
	for _, neighbour := range held {
		if !wanted[neighbourKey(neighbour)] && p.plan.Link(neighbour.Device) != nil {
			p.writeNeighbour(spec.ActionRemove, neighbour, func(entry *netlink.Neigh) error { return ignore(p.kernel.NeighDel(entry), unix.ENOENT) })
		}
	}
	return nil
}

func (p *pass) writeNeighbour(action spec.Action, neighbour spec.Neighbour, write func(*netlink.Neigh) error) {
	p.doItem(neighbour.Address, step{spec.Change{Kind: spec.KindNeighbour, Action: action, Detail: describeNeighbour(neighbour)}, func() error {
		device := p.links[neighbour.Device]
		if device == nil {
			return unix.ENODEV
		}
		entry := &netlink.Neigh{
			LinkIndex: device.Attrs().Index, IP: neighbour.Address.AsSlice(), HardwareAddr: addr.Hardware(neighbour.MAC),
			State: netlink.NUD_PERMANENT,
		}
		if neighbour.Proxy {
			entry.Flags = netlink.NTF_PROXY
		}
		return write(entry)
	}})
}
