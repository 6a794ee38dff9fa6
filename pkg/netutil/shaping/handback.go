package shaping

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// policedPacketSize is the stock agent's, and lets an offloaded segment pass.
const policedPacketSize = 64 << 10

// HandBack turns a namespace's limits into the policing filters that the stock agent writes, with no moment in which
// neither holds, and removes the classes and devices that the stock agent does not know.
func HandBack(ns spec.Namespace) ([]spec.Change, error) {
	handle, err := namespace.Netlink(ns)
	if err != nil {
		return nil, namespace.IgnoreMissing(err)
	}
	defer handle.Close()
	p := pass{ns: ns, handle: handle, write: true, devices: map[string]netlink.Link{}, qdiscs: map[int][]netlink.Qdisc{}}
	if err := p.observe(false); err != nil {
		return nil, fmt.Errorf("read the limits of %s: %w", ns, err)
	}
	needed := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(p.devices)) {
		if device := p.devices[name]; !isOurIFB(device) {
			outboundErr, inboundErr := p.handBackOutbound(device), p.handBackInbound(device)
			needed[ifbName(name)] = inboundErr != nil
			p.errs = append(p.errs, outboundErr, inboundErr)
		}
	}
	p.removeIFBs(needed)
	return p.changes, errors.Join(p.errs...)
}

// shaped is an HTB of ours as the kernel has it.
type shaped struct {
	htbTree
	root    netlink.Qdisc
	filters []netlink.Filter
}

// observeShaped returns nil for a device that has no HTB of ours.
func (p *pass) observeShaped(device netlink.Link, inbound bool) (s *shaped, err error) {
	root := p.qdiscAt(device, netlink.HANDLE_ROOT)
	if !isOurRoot(root) {
		return nil, nil
	}
	s = &shaped{htbTree: htbTree{pass: p, device: device, inbound: inbound, classes: map[uint32]*netlink.HtbClass{}}, root: root}
	s.filters, err = s.observe()
	return s, err
}

// classOf is nil for an address that has no limit here.
func (s *shaped) classOf(address netip.Addr) *netlink.HtbClass {
	for _, filter := range s.filters {
		if u32, limited := addressFilter(filter, s.inbound); limited == address && address.IsValid() && s.classes[u32.ClassId] != nil {
			return s.classes[u32.ClassId]
		}
	}
	return nil
}

// handBackOutbound leaves the HTB itself while it holds a filter, as the stock agent uses whichever it finds.
func (p *pass) handBackOutbound(device netlink.Link) error {
	tree, err := p.observeShaped(device, false)
	if tree == nil || err != nil {
		return err
	}
	ours := func(u32 *netlink.U32) bool { return tree.classes[u32.ClassId] != nil }
	if err := p.police(device, tree.root.Attrs().Handle, tree, ours); err != nil {
		return err
	}
	for _, class := range tree.classes {
		if err := p.handle.ClassDel(class); err != nil {
			return fmt.Errorf("remove a class on %s: %w", device.Attrs().Name, err)
		}
	}
	return p.removeIfEmpty(device, tree.root, tree.root.Attrs().Handle)
}

func (p *pass) handBackInbound(device netlink.Link) error {
	ifb, qdisc := p.devices[ifbName(device.Attrs().Name)], p.qdiscAt(device, netlink.HANDLE_INGRESS)
	if ifb == nil || qdisc == nil {
		return nil
	}
	tree, err := p.observeShaped(ifb, true)
	if err != nil {
		return err
	}
	if tree == nil {
		tree = &shaped{htbTree: htbTree{inbound: true}}
	}
	ours := func(u32 *netlink.U32) bool { return u32.RedirIndex == ifb.Attrs().Index }
	if err := p.police(device, inboundParent(qdisc), tree, ours); err != nil || qdisc.Type() != "ingress" {
		return err
	}
	return p.removeIfEmpty(device, qdisc, inboundParent(qdisc))
}

// police replaces each of our filters under a parent. The first filter that matches wins, so the two never add up.
func (p *pass) police(device netlink.Link, parent uint32, tree *shaped, ours func(*netlink.U32) bool) error {
	filters, err := p.filters(device, parent)
	if err != nil {
		return err
	}
	// The stock agent refuses to change an address that has two filters.
	policed := map[netip.Addr]bool{}
	for _, filter := range filters {
		if u32, address := addressFilter(filter, tree.inbound); isStockFilter(filter) && !ours(u32) {
			policed[address] = true
		}
	}
	for _, filter := range filters {
		u32, address := addressFilter(filter, tree.inbound)
		if u32 == nil || !ours(u32) {
			continue
		}
		limit := describeLimited(address, tree.inbound, device.Attrs().Name)
		change := spec.Removed(spec.KindLimit, limit)
		if class := tree.classOf(address); class != nil && !policed[address] {
			policing := newAddressFilter(device.Attrs().Index, parent, address, tree.inbound)
			policing.Police = policeAs(class)
			switch err := p.handle.FilterAdd(policing); {
			case errors.Is(err, unix.ENOENT):
				change.Detail += ": this kernel lacks tc police, without which the stock agent cannot limit"
			case err != nil:
				return fmt.Errorf("police %s: %w", limit, err)
			default:
				change = spec.Changed(spec.KindLimit, limit+" into the stock agent's filter")
			}
		}
		if err := p.deleteFilter(filter, parent); err != nil {
			return fmt.Errorf("remove the filter %s: %w", limit, err)
		}
		p.changes = append(p.changes, change)
	}
	return nil
}

func policeAs(class *netlink.HtbClass) *netlink.PoliceAction {
	burstTime := time.Duration(class.Buffer) * schedulerTick
	police := netlink.NewPoliceAction()
	police.Rate = uint32(min(class.Rate, math.MaxUint32))
	police.Burst = uint32(min(float64(police.Rate)*burstTime.Seconds(), math.MaxUint32))
	police.Mtu = policedPacketSize
	police.ExceedAction = netlink.TC_POLICE_SHOT
	return police
}

func (p *pass) removeIfEmpty(device netlink.Link, qdisc netlink.Qdisc, parent uint32) error {
	filters, err := p.filters(device, parent)
	if err != nil || len(filters) > 0 {
		return err
	}
	return p.handle.QdiscDel(&netlink.GenericQdisc{QdiscAttrs: *qdisc.Attrs(), QdiscType: qdisc.Type()})
}
