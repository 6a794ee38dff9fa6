package netutil

import (
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// key is a neighbour less its MAC.
func (n Neighbour) key() Neighbour {
	return Neighbour{Device: n.Device, Address: n.Address, Proxy: n.Proxy}
}

func (n Neighbour) describe() string {
	if n.Proxy {
		return fmt.Sprintf("proxy for %s on %s", n.Address, n.Device)
	}
	return fmt.Sprintf("%s at %s on %s", n.Address, hardwareOfMAC(n.MAC), n.Device)
}

// readNeighbours lists the permanent and proxy entries on these devices.
func readNeighbours(kernel *netlink.Handle, links map[string]netlink.Link) (held []Neighbour, err error) {
	names := namesByIndex(links)
	for _, list := range []func(int, int) ([]netlink.Neigh, error){kernel.NeighList, kernel.NeighProxyList} {
		entries, err := dump(kernel, "neighbours", func() ([]netlink.Neigh, error) { return list(0, netlink.FAMILY_ALL) })
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			proxy := entry.Flags&netlink.NTF_PROXY != 0
			if name := names[entry.LinkIndex]; name != "" && isIPFamily(entry.Family) && (proxy || entry.State&netlink.NUD_PERMANENT != 0) {
				held = append(held, Neighbour{name, addressOfIP(entry.IP), macOfHardware(entry.HardwareAddr), proxy})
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
	present := make(map[Neighbour]bool, len(held))
	for _, neighbour := range held {
		present[neighbour] = true
	}
	wanted := make(map[Neighbour]bool, len(p.plan.Neighbours))
	for _, neighbour := range p.plan.Neighbours {
		if neighbour.Proxy {
			neighbour = neighbour.key()
		}
		// Of two entries for one address the first counts, or they would replace each other for ever.
		if !present[neighbour] && !wanted[neighbour.key()] {
			p.writeNeighbour("add", neighbour, p.kernel.NeighSet)
		}
		wanted[neighbour.key()] = true
	}
	for _, neighbour := range held {
		if !wanted[neighbour.key()] && p.plan.lists(neighbour.Device) {
			p.writeNeighbour("remove", neighbour, func(entry *netlink.Neigh) error { return unless(p.kernel.NeighDel(entry), unix.ENOENT) })
		}
	}
	return nil
}

func (p *pass) writeNeighbour(action string, neighbour Neighbour, write func(*netlink.Neigh) error) {
	p.doItem(neighbour.Address, step{Change{"neighbour", action, neighbour.describe()}, func() error {
		device := p.links[neighbour.Device]
		if device == nil {
			return unix.ENODEV
		}
		entry := &netlink.Neigh{
			LinkIndex: device.Attrs().Index, IP: neighbour.Address.AsSlice(), HardwareAddr: hardwareOfMAC(neighbour.MAC),
			State: netlink.NUD_PERMANENT,
		}
		if neighbour.Proxy {
			entry.Flags = netlink.NTF_PROXY
		}
		return write(entry)
	}})
}
