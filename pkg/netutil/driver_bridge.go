package netutil

import (
	"context"
	"fmt"

	"github.com/vishvananda/netlink"

	"netagent/pkg/netutil/bridges"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// bridgeDriver is both LinuxBridge and OwnBridges.
type bridgeDriver struct {
	// keeper is nil under LinuxBridge.
	keeper *bridges.Keeper
}

func (*bridgeDriver) run(context.Context)                         {}
func (*bridgeDriver) ready(context.Context) error                 { return nil }
func (*bridgeDriver) namespaces(context.Context) []spec.Namespace { return nil }
func (*bridgeDriver) onDeadVLAN(string) bool                      { return false }

// plug leaves a port on no bridge while its network has none, so that a router's other networks go on working.
func (d *bridgeDriver) plug(p *pass, link spec.Link, device netlink.Link) (_ []step, err error) {
	var place bridges.Place
	if d.keeper != nil {
		if link.Port.NetworkID == "" || !bridges.DeviceName.MatchString(bridges.DefaultName(link.Port.NetworkID)) {
			return nil, fmt.Errorf("no bridge can be named after the network %q", link.Port.NetworkID)
		}
		place, err = d.keeper.Place(link.Port.NetworkID)
		if err != nil {
			return nil, err
		}
	}
	outerEnd := link
	outerEnd.MTU = place.MTU(link.MTU)
	if device == nil {
		return []step{{spec.Added(spec.KindPort, link.Name), func() error {
			outer, err := addPortVeth(p.plan.Namespace, link)
			if err != nil || d.keeper == nil {
				return err
			}
			return d.attach(outer, outerEnd, place)
		}}}, nil
	}
	outer, err := hostLink(outerName(link.Name))
	switch {
	case !arePair(device, outer):
		return nil, err // another driver's work, and adopted as it is
	case d.keeper == nil || place.Holds(outer):
		return reconcileOuterEnd(outer, outerEnd), nil
	}
	return []step{{spec.Changed(spec.KindPort, link.Name+" onto "+place.String()), func() error {
		err := d.attach(outer, outerEnd, place)
		p.host.announceWired(link.Name)
		return err
	}}}, nil
}

// attach sets the MTU first, which the bridge would take.
func (d *bridgeDriver) attach(outer netlink.Link, link spec.Link, place bridges.Place) error {
	for _, s := range reconcileOuterEnd(outer, link) {
		if err := s.make(); err != nil {
			return err
		}
	}
	return d.keeper.Attach(outer, place)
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
		if link.Port == nil || p.links[link.Name] != nil || p.plan.Link(link.Name) != nil || !p.host.watcher.holdsPort(p.plan.Namespace, link.Name) {
			continue
		}
		steps = append(steps, step{make: func() error {
			if err := deleteOuterEnd(outerName(link.Name)); err != nil {
				return fmt.Errorf("remove the outer end of %s: %w", link.Name, err)
			}
			return d.removeIfEmpty(netlink.LinkByName(bridges.DefaultName(link.Port.NetworkID)))
		}})
	}
	return steps, nil
}

// removeIfEmpty takes the result of looking a bridge up. One that is not found needs no removing.
func (d *bridgeDriver) removeIfEmpty(bridge netlink.Link, lookup error) error {
	if d.keeper == nil || lookup != nil {
		return nil //nolint:nilerr // see above
	}
	return d.keeper.RemoveIfEmpty(bridge)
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
