package bridges

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io/fs"
	"slices"

	"github.com/vishvananda/netlink"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// stance is how the host stands to a network's bridge.
type stance int

const (
	// refused bridges get no port of ours, and are left alone.
	refused stance = iota
	// sealed bridges pass nothing between their ports and the host.
	sealed
	// joined is a guests' bridge on which the operator has given the host an address. The host learns nothing more.
	joined
	// shared is an external bridge, on which the host keeps what it has.
	shared
	// routed bridges have the host for their gateway.
	routed
)

// site is a network with what the host has for it.
type site struct {
	Network
	stance stance
	// bridge is nil until it is made.
	bridge netlink.Link
	// hostPorts are the forwarded ports on which the host itself listens.
	hostPorts []hostPort
}

func (p *pass) judgeAll() {
	for _, network := range p.networks {
		s := &site{Network: network, bridge: p.host.byName[network.Bridge]}
		s.stance = p.judge(s)
		if s.bridge != nil && s.stance != refused {
			p.examinePorts(s)
		}
		if s.stance == routed && p.routing {
			p.examineUplink(s)
		}
		p.sites = append(p.sites, s)
	}
}

func (p *pass) judge(s *site) stance {
	switch {
	case s.bridge == nil && s.Named:
		p.report(s, "there is no bridge %s; netagent makes none that the file names, and waits for it", s.Bridge)
		return refused
	case s.bridge == nil && p.keeper.foreign[s.Bridge]:
		p.report(s, "the bridge %s has gone; netagent waits for it, or makes its own at the next reload", s.Bridge)
		return refused
	case s.bridge != nil && !isBridge(s.bridge):
		p.report(s, "%[1]s is not a bridge; to lead out through a device of the host, write `uplink: %[1]s`", s.Bridge)
		return refused
	case s.Uplink != nil:
		return p.judgeRouted(s)
	case s.bridge == nil:
		return sealed
	}
	own := isOwnBridge(s.bridge)
	p.keeper.foreign[s.Bridge] = !own
	if s.Named && !namespace.IsUp(s.bridge) {
		p.report(s, "the bridge %s is down", s.Bridge)
	}
	use := p.host.configuredUse(s.bridge)
	switch {
	case s.External && (!own || cmp.Or(use, p.host.soleNIC(s.bridge)) != ""):
		return shared
	case s.Named:
		use = cmp.Or(use, p.host.learnedUse(s.bridge, s.Network), p.host.soleNIC(s.bridge), p.keeper.inUse[s.Bridge])
	case use != "":
		p.remark(s, "the bridge %s carries %s, so guests can reach the host", s.Bridge, use)
		return joined
	}
	if use == "" {
		return sealed
	}
	p.keeper.inUse[s.Bridge] = use
	p.report(s, "it is not served, as the bridge %s carries %s; name another bridge, or write `router:external: true` to share this one, and reload", s.Bridge, use)
	return refused
}

func (p *pass) examinePorts(s *site) {
	for _, port := range p.host.ports[s.bridge.Attrs().Index] {
		device := port.Attrs()
		if held := p.host.ipv4(port); len(held) > 0 {
			p.remark(s, "%s has the address %s, which is dead on a port of %s; take it out of the bridge, and write `uplink: %[1]s`", device.Name, held[0], s.Bridge)
		}
		if isNIC(port) && device.MTU < s.MTU {
			p.remark(s, "%s has an MTU of %d, and drops the larger packets of a network with %d", device.Name, device.MTU, s.MTU)
		}
	}
}

// settle makes a bridge what its stance asks, and returns the place for the network's ports.
func (p *pass) settle(s *site) int {
	if s.stance == refused {
		if isBridge(s.bridge) && s.Uplink == nil {
			p.unseal(s.bridge)
		}
		return nowhere
	}
	if s.bridge == nil && !p.do(spec.Added(spec.KindLink, s.Bridge), func() (err error) {
		s.bridge, err = addBridge(s.Bridge, s.MTU)
		return err
	}) {
		return nowhere
	}
	// A guest's tap gets the MTU of its bridge. This comes first, as one that rises past 1280 turns IPv6 on again.
	if isOwnBridge(s.bridge) && (s.stance == sealed || s.stance == routed) && s.MTU != 0 && s.bridge.Attrs().MTU != s.MTU {
		p.do(spec.Changed(spec.KindLink, "MTU of "+s.Bridge), func() error { return netlink.LinkSetMTU(s.bridge, s.MTU) })
	}
	switch s.stance {
	case sealed, joined:
		p.seal(s.bridge, s.stance == sealed)
	case shared:
		p.unseal(s.bridge)
	}
	if isOwnBridge(s.bridge) && s.stance != routed {
		p.answerARP(s.bridge, s.stance != sealed)
	}
	if !s.Named && !namespace.IsUp(s.bridge) {
		p.do(spec.Changed(spec.KindLink, s.Bridge+" up"), func() error { return netlink.LinkSetUp(s.bridge) })
	}
	return s.bridge.Attrs().Index
}

const neverAnswer = 8

func arpIgnore(bridge string, value int) spec.Sysctl {
	return spec.Sysctl{Path: "ipv4/conf/" + bridge + "/arp_ignore", Value: value}
}

// answerARP is for our own bridges, on which a kernel without tc's filters still answers for none of the host's addresses.
func (p *pass) answerARP(bridge netlink.Link, answer bool) {
	if answer {
		const onlyForItsOwn = 1
		p.set(arpIgnore(bridge.Attrs().Name, onlyForItsOwn))
	} else {
		p.set(arpIgnore(bridge.Attrs().Name, neverAnswer))
	}
}

// set passes over a setting that is missing, as IPv6's are on some hosts and below an MTU of 1280.
func (p *pass) set(setting spec.Sysctl) {
	value, err := p.sysctls.Read(setting.Path)
	if err == nil && value != setting.Value {
		p.do(spec.Changed(spec.KindSysctl, setting.Path), func() error { return p.sysctls.Write(setting) })
	}
	p.fail("read "+setting.Path, err)
}

// addBridge leaves it down.
func addBridge(name string, mtu int) (netlink.Link, error) {
	// Snooping would hold back neighbour discovery and VRRP as soon as one guest sent a query.
	bridge := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs(), MulticastSnooping: new(false)}
	bridge.Name = name
	bridge.MTU = mtu
	if err := netlink.LinkAdd(bridge); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	} else if err != nil {
		return nil, fs.ErrNotExist // someone was quicker, and the next pass judges theirs
	}
	err := errors.Join(
		netlink.LinkSetAlias(bridge, ownAlias), namespace.WriteSysctl(arpIgnore(name, neverAnswer)),
		namespace.IgnoreMissing(namespace.WriteSysctl(spec.DisableIPv6(name))))
	if err != nil {
		return nil, err
	}
	return netlink.LinkByName(name)
}

// pinMAC keeps a bridge from taking the MAC of a port, which its neighbours would not learn of.
func pinMAC(bridge netlink.Link) error {
	mac := [6]byte{0x02}
	_, _ = rand.Read(mac[1:])
	return netlink.LinkSetHardwareAddr(bridge, addr.Hardware(mac))
}

// releaseOthers removes our bridges that no network has any more, and gives the others back, once our ports have left.
func (p *pass) releaseOthers() {
	wanted := map[string]bool{}
	for _, s := range p.sites {
		wanted[s.Bridge] = true
	}
	for _, bridge := range p.host.links {
		if !isBridge(bridge) || wanted[bridge.Attrs().Name] || p.host.isGateway(bridge.Attrs().Index) && !p.routing {
			continue
		}
		ports := p.host.ports[bridge.Attrs().Index]
		if p.cleaning && !p.write {
			ports = slices.DeleteFunc(slices.Clone(ports), isOwnPort)
		}
		switch {
		case slices.ContainsFunc(ports, isOwnPort):
		case !isOwnBridge(bridge) || p.host.configuredUse(bridge) != "":
			p.unseal(bridge)
		case len(ports) == 0:
			p.do(spec.Removed(spec.KindLink, bridge.Attrs().Name), func() error { return netlink.LinkDel(bridge) })
		case p.host.soleNIC(bridge) != "":
			p.unseal(bridge)
		}
	}
}
