// Package shaping holds addresses' traffic to their rate limits, with tc.
package shaping

import (
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Outbound limits are classes of an HTB at the device's root. Inbound packets cannot be queued where they arrive, so
// those of a limited address take a detour through an ifb device, which has an HTB of its own.
const (
	// limitMajor is the handle of our HTBs. A filter of ours may also have it as its priority, from an older release.
	limitMajor = 0x4e41
	// stockPriority is that of the stock agent's policing filters. Ours have it too, so that a stock agent finds them by
	// their address and replaces or removes them, even if nothing has prepared the hand-back.
	stockPriority = 1
	ifbPrefix     = "ifb-"
)

func ifbName(device string) string {
	return fmt.Sprintf("%s%08x", ifbPrefix, crc32.ChecksumIEEE([]byte(device)))
}

// pass is one reconcile of a namespace's limits.
type pass struct {
	ns      spec.Namespace
	handle  *netlink.Handle
	write   bool
	devices map[string]netlink.Link
	qdiscs  map[int][]netlink.Qdisc

	changes []spec.Change
	errs    []error
}

// Reconcile returns how the links' rate limits differ from the plan and, with write, ends the difference.
// A namespace without limits costs one netlink dump. Without write, a nil handle stands for a missing namespace.
func Reconcile(ns spec.Namespace, handle *netlink.Handle, links []spec.Link, write bool) ([]spec.Change, error) {
	p := pass{ns: ns, handle: handle, write: write, devices: map[string]netlink.Link{}, qdiscs: map[int][]netlink.Qdisc{}}
	if handle != nil {
		if err := p.observe(slices.ContainsFunc(links, func(l spec.Link) bool { return len(l.Limits) > 0 })); err != nil {
			return nil, fmt.Errorf("read the limits of %s: %w", ns, err)
		}
	}
	needed := map[string]bool{}
	for _, link := range links {
		inbound, outbound := p.split(link)
		needed[ifbName(link.Name)] = len(inbound) > 0
		device := p.devices[link.Name]
		if device == nil {
			p.cannotAdd(link.Name, errors.New("the device is missing"), inbound, outbound)
			continue
		}
		p.shape(link.Name, device, false, outbound)
		p.limitInbound(link.Name, device, inbound)
	}
	p.removeIFBs(needed)
	return p.changes, errors.Join(p.errs...)
}

func isOurIFB(device netlink.Link) bool {
	return device.Type() == "ifb" && strings.HasPrefix(device.Attrs().Name, ifbPrefix)
}

func (p *pass) removeIFBs(needed map[string]bool) {
	for _, name := range slices.Sorted(maps.Keys(p.devices)) {
		if device := p.devices[name]; isOurIFB(device) && !needed[name] {
			p.do(spec.ActionRemove, "device "+name, netip.Addr{}, func() error { return p.handle.LinkDel(device) })
		}
	}
}

func (p *pass) observe(anyWanted bool) error {
	qdiscs, err := namespace.WholeDump(func() ([]netlink.Qdisc, error) { return p.handle.QdiscList(nil) })
	if err != nil {
		return err
	}
	for _, qdisc := range qdiscs {
		// The kernel's default qdiscs have no handle.
		if attrs := qdisc.Attrs(); attrs.Handle != 0 {
			p.qdiscs[attrs.LinkIndex] = append(p.qdiscs[attrs.LinkIndex], qdisc)
		}
	}
	if len(p.qdiscs) == 0 && !anyWanted {
		return nil
	}
	devices, err := namespace.WholeDump(p.handle.LinkList)
	for _, device := range devices {
		p.devices[device.Attrs().Name] = device
	}
	return err
}

// limitSet is the limits of one direction, by address.
type limitSet map[netip.Addr]spec.RateLimit

func (s limitSet) sorted() []netip.Addr { return slices.SortedFunc(maps.Keys(s), netip.Addr.Compare) }

func (p *pass) split(link spec.Link) (inbound, outbound limitSet) {
	inbound, outbound = limitSet{}, limitSet{}
	for _, limit := range link.Limits {
		switch {
		case limit.Kbps == 0:
		case !limit.Address.Is4():
			p.fail(limit.Address, fmt.Errorf("limit %s on %s: only IPv4 can be limited", limit.Address, link.Name))
		case limit.Inbound:
			inbound[limit.Address] = limit
		default:
			outbound[limit.Address] = limit
		}
	}
	return inbound, outbound
}

func (p *pass) fail(address netip.Addr, err error) {
	p.errs = append(p.errs, &spec.ItemError{Kind: spec.KindLimit, Address: address, Err: err})
}

// do notes a change and, if the pass writes, makes it. It reports whether that went well.
func (p *pass) do(action spec.Action, detail string, address netip.Addr, change func() error) bool {
	if p.write {
		if err := change(); err != nil {
			p.fail(address, fmt.Errorf("%s limit %s: %w", action, detail, err))
			return false
		}
	}
	p.changes = append(p.changes, spec.Change{Kind: spec.KindLimit, Action: action, Detail: detail})
	return true
}

// cannotAdd accounts for limits that have no place yet.
func (p *pass) cannotAdd(device string, cause error, sets ...limitSet) {
	for _, limits := range sets {
		for _, address := range limits.sorted() {
			p.do(spec.ActionAdd, describeLimit(limits[address], device), address, func() error { return cause })
		}
	}
}

func describeLimited(address netip.Addr, inbound bool, device string) string {
	if inbound {
		return fmt.Sprintf("to %s on %s", address, device)
	}
	return fmt.Sprintf("from %s on %s", address, device)
}

func describeLimit(l spec.RateLimit, device string) string {
	return fmt.Sprintf("%d kbit/s %s", l.Kbps, describeLimited(l.Address, l.Inbound, device))
}

func (p *pass) qdiscAt(device netlink.Link, parent uint32) netlink.Qdisc {
	for _, qdisc := range p.qdiscs[device.Attrs().Index] {
		if qdisc.Attrs().Parent == parent {
			return qdisc
		}
	}
	return nil
}

func (p *pass) filters(device netlink.Link, parent uint32) ([]netlink.Filter, error) {
	return namespace.WholeDump(func() ([]netlink.Filter, error) { return p.handle.FilterList(device, parent) })
}

func (p *pass) limitInbound(name string, device netlink.Link, limits limitSet) {
	ifbIndex := 0
	if len(limits) > 0 {
		ifb, err := p.ensureIFB(name)
		if err != nil {
			p.cannotAdd(name, err, limits)
			return
		}
		ifbIndex = ifb.Attrs().Index
		p.shape(name, ifb, true, limits)
		if !namespace.IsUp(ifb) && !p.do(spec.ActionChange, "device "+ifbName(name)+" up", netip.Addr{}, func() error { return p.setIFBUp(ifb) }) {
			return
		}
	}
	if err := p.redirect(name, device, ifbIndex, limits); err != nil {
		p.errs = append(p.errs, fmt.Errorf("read the filters of %s: %w", name, err))
	}
}

// ensureIFB makes a missing device up if the pass does not write, so that all that would follow is listed.
func (p *pass) ensureIFB(device string) (netlink.Link, error) {
	name := ifbName(device)
	if ifb := p.devices[name]; ifb != nil {
		return ifb, nil
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	// The default of 32 packets overflows on one burst.
	attrs.TxQLen = 1000
	if !p.write {
		attrs.Index = -1
		return &netlink.Ifb{LinkAttrs: attrs}, nil
	}
	if err := p.handle.LinkAdd(&netlink.Ifb{LinkAttrs: attrs}); err != nil {
		return nil, fmt.Errorf("add ifb device: %w", err)
	}
	return p.handle.LinkByName(name)
}

func (p *pass) setIFBUp(ifb netlink.Link) error {
	// It needs no link-local address. A kernel without IPv6 has no such file.
	_ = namespace.Do(p.ns, func() error { return namespace.WriteSysctl(spec.DisableIPv6(ifb.Attrs().Name)) })
	return p.handle.LinkSetUp(ifb)
}

// inboundParent takes nil for an ingress qdisc that is still to be made. Both names would do for that kind, but tc
// lists a filter in the words that the stock agent looks for only under the qdisc's own.
func inboundParent(qdisc netlink.Qdisc) uint32 {
	if qdisc != nil && qdisc.Type() != "ingress" {
		return netlink.HANDLE_MIN_INGRESS
	}
	return netlink.MakeHandle(0xffff, 0)
}

// redirect sends the limited addresses' inbound packets to the ifb device. A foreign clsact qdisc is shared.
func (p *pass) redirect(name string, device netlink.Link, ifbIndex int, limits limitSet) error {
	index := device.Attrs().Index
	qdisc := p.qdiscAt(device, netlink.HANDLE_INGRESS)
	parent := inboundParent(qdisc)
	var filters []netlink.Filter
	var err error
	if qdisc != nil {
		filters, err = p.filters(device, parent)
		if err != nil {
			return err
		}
	} else if len(limits) > 0 {
		qdisc = &netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Handle: parent, Parent: netlink.HANDLE_INGRESS}}
		if !p.do(spec.ActionAdd, "ingress qdisc on "+name, netip.Addr{}, func() error { return p.handle.QdiscAdd(qdisc) }) {
			return nil
		}
	} else {
		return nil
	}

	foreign := qdisc.Type() != "ingress"
	inPlace := map[netip.Addr]bool{}
	hadOurs, sharesPriority := false, false
	for _, filter := range filters {
		u32, address := addressFilter(filter, true)
		_, wanted := limits[address]
		ours := isStockFilter(filter)
		hadOurs = hadOurs || ours
		switch {
		case ours && wanted && u32.RedirIndex == ifbIndex && !inPlace[address]:
			inPlace[address] = true
		case ours || u32 != nil && u32.Priority == limitMajor:
			p.do(spec.ActionRemove, "filter "+describeLimited(address, true, name), address, func() error { return p.deleteFilter(filter, parent) })
		default:
			foreign = true
			sharesPriority = sharesPriority || filter.Attrs().Priority == stockPriority
		}
	}
	for _, address := range limits.sorted() {
		if !inPlace[address] {
			filter := newAddressFilter(index, parent, address, true)
			filter.Actions = []netlink.Action{netlink.NewMirredAction(ifbIndex)}
			p.do(spec.ActionAdd, "filter "+describeLimited(address, true, name), address, func() error { return p.handle.FilterAdd(filter) })
		}
	}
	if len(limits) == 0 && !foreign {
		p.do(spec.ActionRemove, "ingress qdisc on "+name, netip.Addr{}, func() error { return p.handle.QdiscDel(qdisc) })
	} else if len(limits) == 0 && hadOurs && !sharesPriority && p.write {
		// The kernel may keep the emptied priority, which does nothing.
		_ = p.deleteFilter(&netlink.U32{FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Priority: stockPriority, Protocol: unix.ETH_P_IP}}, parent)
	}
	return nil
}
