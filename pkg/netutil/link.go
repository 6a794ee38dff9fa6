package netutil

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// ownPrefixes start the names of the only devices that are ever removed.
var ownPrefixes = []string{"tap", "ns-", "qr-", "qg-", "ha-", "sg-", "fg-", "rfp-", "fpr-"}

// deviceSuffix returns what follows the prefix, which a port's device, outer end and switch port have in common.
func deviceSuffix(name string) (suffix string, ours bool) {
	for _, prefix := range ownPrefixes {
		if suffix, found := strings.CutPrefix(name, prefix); found {
			return suffix, true
		}
	}
	return "", false
}

// isRouterLink is true of the veths between namespaces, which no interface driver knows.
func isRouterLink(name string) bool {
	return strings.HasPrefix(name, "rfp-") || strings.HasPrefix(name, "fpr-")
}

func (p *pass) readLinks() error {
	links, err := namespace.Links(p.kernel)
	p.links = make(map[string]netlink.Link, len(links))
	for _, link := range links {
		p.links[link.Attrs().Name] = link
	}
	return err
}

// staleLinks returns our devices that the plan lacks.
func (p *pass) staleLinks() (stale []netlink.Link) {
	for _, name := range slices.Sorted(maps.Keys(p.links)) {
		if _, ours := deviceSuffix(name); ours && p.plan.Link(name) == nil {
			stale = append(stale, p.links[name])
		}
	}
	return stale
}

// removeStaleLinks comes before plugging, since a port that changes its kind keeps its name on the switch.
func (p *pass) removeStaleLinks() error {
	stale := p.staleLinks()
	if len(stale) == 0 || !p.write {
		p.removeLinks()
		return nil
	}
	addresses, err := namespace.Addresses(p.kernel)
	if err != nil {
		return err
	}
	held := map[string][]netip.Addr{}
	for _, link := range stale {
		name := link.Attrs().Name
		for _, address := range addresses {
			if address.LinkIndex == link.Attrs().Index {
				held[name] = append(held[name], addr.FromIP(address.IP))
				p.journal.NoteAddress(addr.FromIP(address.IP))
			}
		}
	}
	p.removeLinks()
	if err := p.readLinks(); err != nil {
		return err
	}
	for name, addresses := range held {
		if p.links[name] == nil {
			p.endFlowsOf(addresses...)
		}
	}
	// One that could not be unplugged is about to lose its filters.
	for _, link := range p.staleLinks() {
		if namespace.IsUp(link) {
			p.do(step{spec.Changed(spec.KindLink, link.Attrs().Name+" down"), func() error { return p.kernel.LinkSetDown(link) }})
		}
	}
	return nil
}

func (p *pass) removeLinks() {
	var ports []netlink.Link
	var steps []step
	for _, link := range p.staleLinks() {
		if name := link.Attrs().Name; isRouterLink(name) {
			steps = append(steps, step{spec.Removed(spec.KindLink, name), func() error { return deleteLink(p.plan.Namespace, link) }})
		} else {
			ports = append(ports, link)
		}
	}
	unplugs, err := p.host.driver.unplug(p, ports)
	if err != nil {
		p.fail(err)
		return
	}
	p.doTogether(append(steps, unplugs...))
}

func (p *pass) plugLinks() error {
	var all []step
	for _, link := range p.plan.Links {
		var steps []step
		var err error
		switch device := p.links[link.Name]; {
		case link.Port != nil:
			steps, err = p.host.driver.plug(p, link, device)
		case link.Peer != nil:
			steps, err = p.joinPeer(link, device)
		case device == nil:
			steps = []step{{spec.Added(spec.KindLink, link.Name), func() error { return errors.New("its other end has not been made") }}}
		}
		if err != nil {
			p.fail(fmt.Errorf("plug %s: %w", link.Name, err))
		}
		all = append(all, steps...)
	}
	p.doTogether(all)
	if len(all) == 0 || !p.write {
		return nil
	}
	return p.readLinks()
}

// joinPeer makes a veth to another namespace. An end whose partner is elsewhere was left by a namespace that has
// lost its name but still lives, and is replaced.
func (p *pass) joinPeer(link spec.Link, device netlink.Link) ([]step, error) {
	peer := *link.Peer
	far, err := findLink(peer.Namespace, peer.Name)
	if err != nil || arePair(device, far) {
		return nil, err
	}
	detail := fmt.Sprintf("%s, joined to %s in %s", link.Name, peer.Name, peer.Namespace)
	return []step{{spec.Added(spec.KindLink, detail), func() error {
		if device != nil {
			if err := deleteLink(p.plan.Namespace, device); err != nil {
				return err
			}
		}
		if _, ours := deviceSuffix(peer.Name); ours && far != nil {
			if err := deleteLink(peer.Namespace, far); err != nil {
				return err
			}
		}
		return addVeth(p.kernel.LinkAdd, link, peer)
	}}}, nil
}

func (p *pass) configureLinks() error {
	if loopback := p.links["lo"]; loopback != nil && !namespace.IsUp(loopback) {
		p.do(step{spec.Changed(spec.KindLink, "lo up"), func() error { return p.kernel.LinkSetUp(loopback) }})
	}
	for _, link := range p.plan.Links {
		if device := p.links[link.Name]; device != nil {
			p.configureLink(link, device)
		}
	}
	return nil
}

// configureLink raises a device last, and only if all else is right, so that it never speaks under a wrong setting.
func (p *pass) configureLink(link spec.Link, device netlink.Link) {
	actual := device.Attrs()
	change := func(what string, set func() error) bool {
		return p.do(step{spec.Changed(spec.KindLink, link.Name+" "+what), set})
	}
	ok := true
	if mac := addr.Hardware(link.MAC); mac != nil && link.MAC != addr.MAC(actual.HardwareAddr) {
		ok = change("MAC "+mac.String(), func() error { return p.kernel.LinkSetHardwareAddr(device, mac) })
		if ok {
			actual.HardwareAddr = mac
		}
	}
	if link.MTU != 0 && link.MTU != actual.MTU {
		change(fmt.Sprint("MTU ", link.MTU), func() error { return p.kernel.LinkSetMTU(device, link.MTU) })
	}
	ok = p.setSysctls(link.Sysctls) && ok
	if !ok || namespace.IsUp(device) {
		return
	}
	raised := change("up", func() error {
		// The kernel would add the same address, but only when it sees a carrier, and then hold it back for DAD.
		if address, wanted := p.linkLocal(link, device); wanted && p.deviceHasIPv6(link.Name) {
			if err := ignore(p.kernel.AddrAdd(device, newAddress(address)), unix.EEXIST); err != nil {
				return err
			}
		}
		return p.kernel.LinkSetUp(device)
	})
	if raised {
		p.announce(link.Name, link.Proxied...)
	}
}
