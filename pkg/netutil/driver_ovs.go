package netutil

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/wait"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/ovsdb"
	"netagent/pkg/netutil/spec"
)

// ovsDriver is OpenVSwitch.
type ovsDriver struct {
	db      *ovsdb.Client
	bridge  string
	useVeth bool
}

func newOVSDriver(options Options, h *Host) *ovsDriver {
	return &ovsDriver{bridge: options.Bridge, useVeth: options.UseVeth, db: ovsdb.New(ovsdb.Options{
		Remote: options.OVSDB, Timeout: options.OVSDBTimeout,
		KeyFile: options.OVSDBKeyFile, CertFile: options.OVSDBCertFile, CAFile: options.OVSDBCAFile,
		Logger: h.log, PortWired: h.announceWired,
		Connected: func() {
			h.watcher.markAllDirty()
			wait.Signal(h.plugsChanged)
		},
		PortChanged: func(name string) {
			h.watcher.markPortDirty(name)
			wait.Signal(h.plugsChanged)
		},
	})}
}

func (d *ovsDriver) run(ctx context.Context) { d.db.Run(ctx) }

func (d *ovsDriver) ready(ctx context.Context) error {
	if err := d.db.Ready(ctx); err != nil {
		return err
	}
	if _, found := d.db.Bridge(d.bridge); !found {
		return fmt.Errorf("bridge %s does not exist in Open vSwitch", d.bridge)
	}
	return nil
}

func (d *ovsDriver) namespaces(ctx context.Context) (owners []spec.Namespace) {
	_ = d.db.Ready(ctx) // what was last known will do
	for _, owner := range d.db.Owners() {
		owners = append(owners, spec.Namespace(owner))
	}
	return owners
}

// noteSwitch takes a step's outcome. Once Open vSwitch has let one wait run out, the pass does not wait for it again:
// the waits of many ports would add up, and hold back the repair of all else.
func (p *pass) noteSwitch(err error) {
	if errors.Is(err, ovsdb.ErrSwitchSilent) {
		p.giveUpSwitch(ovsdb.ErrSwitchSilent)
	}
}

// rowName goes by what the device is and not by the options, which may have changed since it was plugged.
func rowName(device netlink.Link) string {
	if isVeth(device) {
		return outerName(device.Attrs().Name)
	}
	return device.Attrs().Name
}

// rowOf returns a device's port on the switch, unless the port has moved on to another namespace.
func (d *ovsDriver) rowOf(ns spec.Namespace, device netlink.Link) (ovsdb.Port, bool) {
	row, found := d.db.Port(rowName(device))
	return row, found && (row.Owner == "" || row.Owner == string(ns))
}

func identifies(row ovsdb.Port, link spec.Link) bool {
	return row.ID == link.Port.ID && strings.EqualFold(row.MAC, addr.Hardware(link.MAC).String())
}

func (d *ovsDriver) plug(p *pass, link spec.Link, device netlink.Link) (steps []step, err error) {
	ctx := p.switchCtx
	ns := p.plan.Namespace
	plugAnew := func(action spec.Action, detail string) []step {
		return []step{{spec.Change{Kind: spec.KindPort, Action: action, Detail: detail}, func() error { return d.plugAnew(ctx, ns, link, device) }}}
	}
	if device == nil {
		return plugAnew(spec.ActionAdd, link.Name), nil
	}
	// On the host is a veth's outer end or, for an internal port, normally nothing.
	onHost, err := hostLink(rowName(device))
	if err != nil {
		return nil, err
	}
	if arePair(device, onHost) {
		steps = reconcileOuterEnd(onHost, link)
	}
	p.ovsdbErr = d.db.Ready(ctx)
	if p.ovsdbErr != nil {
		return steps, nil //nolint:nilerr // the device works without the database, and is compared when that is back
	}
	row, found := d.rowOf(ns, device)
	switch {
	case !found && arePair(device, onHost) && row.Owner == "":
		return append(steps, step{spec.Added(spec.KindPort, link.Name+" to "+d.bridge), func() error {
			return d.addRow(ctx, ns, link, false)
		}}), nil
	case !found:
		return plugAnew(spec.ActionChange, link.Name+", which was not on "+d.bridge), nil
	case row.Internal && onHost != nil:
		// The userspace datapath makes new devices when it restarts, and the old ones lead nowhere.
		return plugAnew(spec.ActionChange, link.Name+", which ovs-vswitchd had left behind"), nil
	case !identifies(row, link):
		steps = append(steps, step{spec.Changed(spec.KindPort, "the external_ids of "+row.Name), func() error {
			return d.db.SetIdentity(ctx, row, link.Port.ID, addr.Hardware(link.MAC).String())
		}})
	}
	if row.Owner == "" {
		p.ownerMissing = true
		steps = append(steps, step{make: func() error { return d.db.SetOwner(ctx, row, string(ns)) }})
	}
	return steps, nil
}

// plugAnew plugs a link whose device is missing or, if one is given, dead.
func (d *ovsDriver) plugAnew(ctx context.Context, ns spec.Namespace, link spec.Link, dead netlink.Link) error {
	if err := d.ready(ctx); err != nil {
		return err
	}
	reusable, err := d.clearRows(ctx, ns, link, dead != nil)
	if err != nil {
		return err
	}
	if dead != nil {
		if err := deleteUnplugged(ns, dead); err != nil {
			return err
		}
	}
	if d.useVeth {
		if _, err := addPortVeth(ns, link); err != nil {
			return err
		}
		return d.addRow(ctx, ns, link, false)
	}
	if !reusable {
		if err := d.addRow(ctx, ns, link, true); err != nil {
			return err
		}
	}
	device, err := netlink.LinkByName(link.Name)
	if err != nil {
		return fmt.Errorf("find the device that ovs-vswitchd made: %w", err)
	}
	target, err := namespace.Open(ns)
	if err != nil {
		return err
	}
	defer target.Close()
	deviceMove.Lock()
	defer deviceMove.Unlock()
	// The move takes the device down, and it gets its MAC only afterwards.
	return netlink.LinkSetNsFd(device, int(target))
}

// clearRows removes what is left of a port's earlier life, wherever its device is. It keeps a row whose device
// waits on the host, and so keeps that port's VLAN.
func (d *ovsDriver) clearRows(ctx context.Context, ns spec.Namespace, link spec.Link, hasDeadDevice bool) (reusable bool, err error) {
	names := []string{link.Name}
	if outer := outerName(link.Name); outer != link.Name {
		names = append(names, outer)
	}
	if hasDeadDevice {
		// Its row may just have been deleted. ovs-vswitchd must see that before it sees a new one.
		if err := d.db.Settle(ctx); err != nil {
			return false, err
		}
	}
	for _, name := range names {
		row, found := d.db.Port(name)
		if !found {
			continue
		}
		// While ovs-vswitchd is down a missing device says nothing about its row.
		if err := d.db.Settle(ctx); err != nil {
			return false, err
		}
		waiting, err := hostLink(name)
		if err != nil {
			return false, err
		}
		if !d.useVeth && row.Internal && waiting != nil && name == link.Name && identifies(row, link) {
			reusable = true
			err = d.db.SetOwner(ctx, row, string(ns))
		} else {
			err = d.deleteRow(ctx, row)
		}
		if err != nil {
			return false, err
		}
	}
	return reusable, nil
}

func (d *ovsDriver) addRow(ctx context.Context, ns spec.Namespace, link spec.Link, internal bool) error {
	row := ovsdb.Port{
		Name: link.Name, Owner: string(ns), ID: link.Port.ID, MAC: addr.Hardware(link.MAC).String(), Internal: internal,
	}
	if !internal {
		row.Name = outerName(link.Name)
		// The userspace datapath forwards packets without finishing the checksums that were left to it.
		if bridge, _ := d.db.Bridge(d.bridge); bridge.Userspace {
			if err := errors.Join(disableTxChecksum(row.Name), namespace.Do(ns, func() error { return disableTxChecksum(link.Name) })); err != nil {
				return err
			}
		}
	}
	return d.db.Add(ctx, d.bridge, row)
}

// deleteRow also removes a veth, by its outer end.
func (d *ovsDriver) deleteRow(ctx context.Context, row ovsdb.Port) error {
	if err := d.db.Delete(ctx, row); err != nil || row.Internal {
		return err
	}
	return deleteOuterEnd(row.Name)
}

// deleteUnplugged removes a device if it outlived its row. The kernel datapath's own go only at its word.
func deleteUnplugged(ns spec.Namespace, device netlink.Link) error {
	return ignore(deleteLink(ns, device), unix.EOPNOTSUPP)
}

func (d *ovsDriver) unplug(p *pass, devices []netlink.Link) (steps []step, err error) {
	ctx := p.switchCtx
	ns := p.plan.Namespace
	down := d.db.Ready(ctx)
	accounted := map[string]bool{}
	for _, link := range p.plan.Links {
		accounted[link.Name] = true
		accounted[outerName(link.Name)] = true
	}
	for _, device := range devices {
		row, found := d.rowOf(ns, device)
		accounted[row.Name] = true
		steps = append(steps, step{spec.Removed(spec.KindPort, device.Attrs().Name), func() error {
			if found {
				if err := d.db.Delete(ctx, row); err != nil {
					return err
				}
			}
			return deleteUnplugged(ns, device)
		}})
	}
	for _, row := range d.db.Owned(string(ns)) {
		if _, ours := deviceSuffix(row.Name); !ours || accounted[row.Name] {
			continue
		}
		steps = append(steps, step{spec.Removed(spec.KindPort, row.Name), func() error { return d.deleteRow(ctx, row) }})
	}
	if down != nil && len(steps) > 0 && p.write {
		return nil, fmt.Errorf("%s: %w", steps[0].Change, down)
	}
	return steps, nil
}

// onDeadVLAN is false while OVSDB is unreachable, since the port may have been wired meanwhile.
func (d *ovsDriver) onDeadVLAN(device string) bool {
	row, found := d.db.Port(device)
	if !found {
		row, _ = d.db.Port(outerName(device))
	}
	return row.Tag == ovsdb.DeadVLAN && d.db.Ready(context.Background()) == nil
}

func (d *ovsDriver) state(ctx context.Context, ns spec.Namespace, device netlink.Link) (PortState, error) {
	if err := d.db.Ready(ctx); err != nil {
		return PortMissing, err
	}
	switch row, found := d.rowOf(ns, device); {
	case !found:
		return PortMissing, nil
	case row.Tag == ovsdb.DeadVLAN:
		return PortUnwired, nil
	}
	return PortWired, nil
}
