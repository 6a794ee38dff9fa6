package netutil

import (
	"context"
	"fmt"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// bridgeAlias marks the bridges that were made here. No other is ever removed.
const bridgeAlias = "netagent"

// bridgeDriver is both LinuxBridge and OwnBridges.
type bridgeDriver struct {
	ownBridges bool
	// mu keeps a bridge from being removed as empty while another port joins it.
	mu sync.Mutex
}

func (*bridgeDriver) run(context.Context)                         {}
func (*bridgeDriver) ready(context.Context) error                 { return nil }
func (*bridgeDriver) namespaces(context.Context) []spec.Namespace { return nil }
func (*bridgeDriver) onDeadVLAN(string) bool                      { return false }

func bridgeName(networkID string) string { return fmt.Sprintf("brq%.11s", networkID) }

func (d *bridgeDriver) plug(p *pass, link spec.Link, device netlink.Link) ([]step, error) {
	name := bridgeName(link.Port.NetworkID)
	if d.ownBridges && (link.Port.NetworkID == "" || !deviceName.MatchString(name)) {
		return nil, fmt.Errorf("no bridge can be named after the network %q", link.Port.NetworkID)
	}
	if device == nil {
		return []step{{spec.Added(spec.KindPort, link.Name), func() error {
			outer, err := addPortVeth(p.plan.Namespace, link)
			if err != nil || !d.ownBridges {
				return err
			}
			return d.join(outer, name)
		}}}, nil
	}
	outer, err := hostLink(outerName(link.Name))
	if !arePair(device, outer) {
		return nil, err // another driver's work, and adopted as it is
	}
	steps := reconcileOuterEnd(outer, link)
	if !d.ownBridges {
		return steps, nil
	}
	bridge, err := hostLink(name)
	if err == nil && (bridge == nil || !namespace.IsUp(bridge) || outer.Attrs().MasterIndex != bridge.Attrs().Index) {
		steps = append(steps, step{spec.Changed(spec.KindPort, link.Name+" onto "+name), func() error { return d.join(outer, name) }})
	}
	return steps, err
}

func (d *bridgeDriver) join(outer netlink.Link, name string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	bridge, err := hostLink(name)
	switch {
	case err != nil:
	case bridge == nil:
		bridge, err = addBridge(name)
	case bridge.Attrs().Alias == bridgeAlias:
		err = setUpWithoutIPv6(bridge)
	default:
		err = netlink.LinkSetUp(bridge)
	}
	if err == nil {
		err = netlink.LinkSetMaster(outer, bridge)
	}
	if err != nil {
		return fmt.Errorf("join bridge %s: %w", name, err)
	}
	return nil
}

func addBridge(name string) (netlink.Link, error) {
	// Snooping would hold back neighbour discovery and VRRP as soon as one guest sent a query.
	bridge := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs(), MulticastSnooping: new(false)}
	bridge.Name = name
	if err := netlink.LinkAdd(bridge); err != nil {
		return nil, err
	}
	if err := netlink.LinkSetAlias(bridge, bridgeAlias); err != nil {
		return nil, err
	}
	// Otherwise the host would answer tenants' ARP requests for its own addresses.
	const neverAnswer = 8
	if err := namespace.WriteSysctl(spec.Sysctl{Path: "ipv4/conf/" + name + "/arp_ignore", Value: neverAnswer}); err != nil {
		return nil, err
	}
	return bridge, setUpWithoutIPv6(bridge)
}

func (d *bridgeDriver) unplug(p *pass, devices []netlink.Link) (steps []step, err error) {
	for _, device := range devices {
		name := device.Attrs().Name
		steps = append(steps, step{spec.Removed(spec.KindPort, name), func() error {
			outer, err := hostLink(outerName(name))
			if err != nil {
				return err
			}
			if err := deleteLink(p.plan.Namespace, device); err != nil || !arePair(device, outer) {
				return err
			}
			return d.removeIfEmpty(netlink.LinkByIndex(outer.Attrs().MasterIndex))
		}})
	}
	if p.previous == nil {
		return steps, nil
	}
	// A namespace that lost its name lives on while a socket is open in it, and so do its veths.
	for _, link := range p.previous.Links {
		if link.Port == nil || p.links[link.Name] != nil || listsLink(p.plan, link.Name) || !p.host.watcher.holdsPort(p.plan.Namespace, link.Name) {
			continue
		}
		steps = append(steps, step{make: func() error {
			if err := deleteOuterEnd(outerName(link.Name)); err != nil {
				return fmt.Errorf("remove the outer end of %s: %w", link.Name, err)
			}
			return d.removeIfEmpty(netlink.LinkByName(bridgeName(link.Port.NetworkID)))
		}})
	}
	return steps, nil
}

// removeIfEmpty takes the result of looking a bridge up. One that is not found needs no removing.
func (d *bridgeDriver) removeIfEmpty(bridge netlink.Link, lookup error) error {
	if !d.ownBridges || lookup != nil || bridge.Attrs().Alias != bridgeAlias {
		return nil //nolint:nilerr // see above
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	// The kernel filters by master; the library would fetch every link of the host.
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP)
	request.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
	request.AddData(nl.NewRtAttr(unix.IFLA_MASTER, nl.Uint32Attr(uint32(bridge.Attrs().Index))))
	ports, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	err = ignore(err, netlink.ErrDumpInterrupted)
	if err != nil || len(ports) > 0 {
		return err
	}
	return ignore(netlink.LinkDel(bridge), unix.ENODEV)
}

func (*bridgeDriver) state(_ context.Context, _ spec.Namespace, device netlink.Link) (PortState, error) {
	outer, err := hostLink(outerName(device.Attrs().Name))
	switch {
	case !arePair(device, outer):
		return PortMissing, err
	case outer.Attrs().MasterIndex == 0 || !namespace.IsUp(outer):
		return PortUnwired, nil
	}
	return PortWired, nil
}
