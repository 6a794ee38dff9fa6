package shaping

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	// Offsets in an IPv4 header.
	sourceOffset, destinationOffset = 12, 16
	// schedulerTick is the unit in which the kernel takes a burst.
	schedulerTick = 64 * time.Nanosecond
	// A class queues limitQueueTime of traffic, but at least one offloaded segment. HTB's default of a thousand
	// packets would delay a slow tenant's traffic by seconds.
	limitQueueTime = 50 * time.Millisecond
	minLimitQueue  = 72 << 10
)

// shape makes the HTB at the root of device hold the limits, which are those of the link called name.
func (p *pass) shape(name string, device netlink.Link, inbound bool, limits limitSet) {
	handle := netlink.MakeHandle(limitMajor, 0)
	root := p.qdiscAt(device, netlink.HANDLE_ROOT)
	ours := isOurRoot(root)
	where := "qdisc on " + device.Attrs().Name
	if root != nil && !ours && !p.isStockRoot(device, root) {
		p.cannotAdd(name, fmt.Errorf("a foreign %s qdisc is in the way", root.Type()), limits)
		return
	}
	if root != nil && (!ours || len(limits) == 0) {
		stale := &netlink.GenericQdisc{QdiscAttrs: *root.Attrs(), QdiscType: root.Type()}
		if !p.do(spec.ActionRemove, where, netip.Addr{}, func() error { return p.handle.QdiscDel(stale) }) {
			return
		}
	}
	if len(limits) == 0 {
		return
	}
	tree := htbTree{pass: p, name: name, device: device, inbound: inbound, classes: map[uint32]*netlink.HtbClass{}}
	var filters []netlink.Filter
	var err error
	if ours {
		filters, err = tree.observe()
	} else if p.write {
		// It has no default class, so other traffic passes it by.
		err = p.handle.QdiscAdd(netlink.NewHtb(netlink.QdiscAttrs{LinkIndex: device.Attrs().Index, Handle: handle, Parent: netlink.HANDLE_ROOT}))
	}
	if err != nil {
		p.cannotAdd(name, fmt.Errorf("%s: %w", where, err), limits)
		return
	}
	tree.reconcile(filters, limits)
}

func isOurRoot(root netlink.Qdisc) bool {
	return root != nil && root.Type() == "htb" && root.Attrs().Handle == netlink.MakeHandle(limitMajor, 0)
}

// isStockRoot recognises the stock agent's HTB: it has no classes, and only holds policing filters.
func (p *pass) isStockRoot(device netlink.Link, root netlink.Qdisc) bool {
	if root.Type() != "htb" {
		return false
	}
	classes, classErr := p.handle.ClassList(device, root.Attrs().Handle)
	filters, filterErr := p.filters(device, root.Attrs().Handle)
	return classErr == nil && filterErr == nil && len(classes) == 0 &&
		!slices.ContainsFunc(filters, func(filter netlink.Filter) bool { return !isStockFilter(filter) })
}

// stockClass names no class, and so lets a packet pass.
const stockClass = 1

func isStockFilter(filter netlink.Filter) bool {
	u32, isU32 := filter.(*netlink.U32)
	return isU32 && u32.Priority == stockPriority && u32.ClassId == stockClass
}

// htbTree is one of our HTBs: for each address a filter, a class and the class's queue.
type htbTree struct {
	pass    *pass
	name    string
	device  netlink.Link
	inbound bool
	classes map[uint32]*netlink.HtbClass
}

func (t *htbTree) observe() ([]netlink.Filter, error) {
	handle := netlink.MakeHandle(limitMajor, 0)
	classes, err := namespace.WholeDump(func() ([]netlink.Class, error) { return t.pass.handle.ClassList(t.device, handle) })
	if err != nil {
		return nil, err
	}
	for _, class := range classes {
		if htb, isHTB := class.(*netlink.HtbClass); isHTB {
			t.classes[htb.Handle] = htb
		}
	}
	return t.pass.filters(t.device, handle)
}

func (t *htbTree) reconcile(filters []netlink.Filter, limits limitSet) {
	p := t.pass
	root := netlink.MakeHandle(limitMajor, 0)
	classOf := map[netip.Addr]uint32{}
	used := map[uint32]bool{}
	for _, filter := range filters {
		u32, address := addressFilter(filter, t.inbound)
		_, wanted := limits[address]
		if wanted && u32.Priority == stockPriority && t.classes[u32.ClassId] != nil && classOf[address] == 0 && !used[u32.ClassId] {
			classOf[address] = u32.ClassId
			used[u32.ClassId] = true
			continue
		}
		p.do(spec.ActionRemove, describeLimited(address, t.inbound, t.name), address, func() error { return p.deleteFilter(filter, root) })
	}
	for _, id := range slices.Sorted(maps.Keys(t.classes)) {
		if !used[id] {
			detail := "class " + netlink.HandleStr(id) + " on " + t.device.Attrs().Name
			p.do(spec.ActionRemove, detail, netip.Addr{}, func() error { return p.handle.ClassDel(t.classes[id]) })
		}
	}
	for _, address := range limits.sorted() {
		limit := limits[address]
		if id := classOf[address]; id != 0 {
			found, wanted := t.classes[id], t.class(id, limit)
			if found.Rate != wanted.Rate || found.Ceil != wanted.Ceil || found.Buffer != wanted.Buffer || p.qdiscAt(t.device, id) == nil {
				p.do(spec.ActionChange, describeLimit(limit, t.name), address, func() error { return t.setClass(wanted) })
			}
			continue
		}
		p.do(spec.ActionAdd, describeLimit(limit, t.name), address, func() error {
			filter := newAddressFilter(t.device.Attrs().Index, root, address, t.inbound)
			filter.ClassId = freeClass(address, used)
			if filter.ClassId == 0 {
				return errors.New("too many limits on one device")
			}
			used[filter.ClassId] = true
			if err := t.setClass(t.class(filter.ClassId, limit)); err != nil {
				return err
			}
			return p.handle.FilterAdd(filter)
		})
	}
}

// freeClass starts from the address's last two bytes, which makes `tc -s class` easier to read.
func freeClass(address netip.Addr, used map[uint32]bool) uint32 {
	minor := binary.BigEndian.Uint16(address.AsSlice()[2:])
	for range math.MaxUint16 {
		if id := netlink.MakeHandle(limitMajor, minor); minor != 0 && !used[id] {
			return id
		}
		minor++
	}
	return 0
}

func (t *htbTree) class(id uint32, limit spec.RateLimit) *netlink.HtbClass {
	burstSeconds := 0.8
	if limit.BurstKbit != 0 {
		burstSeconds = float64(limit.BurstKbit) / float64(limit.Kbps)
	}
	// Below a millisecond's worth, timers are too coarse to reach the rate.
	ticks := uint32(min(max(burstSeconds, 0.001)/schedulerTick.Seconds(), math.MaxUint32))
	bytesPerSecond := min(limit.Kbps, math.MaxUint32) * 1000 / 8
	return &netlink.HtbClass{
		ClassAttrs: netlink.ClassAttrs{LinkIndex: t.device.Attrs().Index, Parent: netlink.MakeHandle(limitMajor, 0), Handle: id},
		Rate:       bytesPerSecond, Ceil: bytesPerSecond, Buffer: ticks, Cbuffer: ticks,
		// Classes never borrow, so any quantum that the kernel does not warn of will do.
		Quantum: 1 << 16,
	}
}

func (t *htbTree) setClass(class *netlink.HtbClass) error {
	if err := t.pass.handle.ClassReplace(class); err != nil {
		return err
	}
	// The library cannot give a bfifo its size.
	size := uint32(min(max(float64(class.Rate)*limitQueueTime.Seconds(), minLimitQueue), math.MaxInt32))
	request := nl.NewNetlinkRequest(unix.RTM_NEWQDISC, unix.NLM_F_CREATE|unix.NLM_F_REPLACE|unix.NLM_F_ACK)
	request.AddData(&nl.TcMsg{Family: nl.FAMILY_ALL, Ifindex: int32(class.LinkIndex), Parent: class.Handle})
	request.AddData(nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("bfifo")))
	request.AddData(nl.NewRtAttr(nl.TCA_OPTIONS, nl.Uint32Attr(size)))
	return namespace.Do(t.pass.ns, func() error {
		_, err := request.Execute(unix.NETLINK_ROUTE, 0)
		return err
	})
}

func addressOffset(inbound bool) int32 {
	if inbound {
		return destinationOffset
	}
	return sourceOffset
}

func newAddressFilter(index int, parent uint32, address netip.Addr, inbound bool) *netlink.U32 {
	key := netlink.TcU32Key{Mask: math.MaxUint32, Val: binary.BigEndian.Uint32(address.AsSlice()), Off: addressOffset(inbound)}
	return &netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: parent, Priority: stockPriority, Protocol: unix.ETH_P_IP},
		ClassId:     stockClass,
		Sel:         &netlink.TcU32Sel{Flags: nl.TC_U32_TERMINAL, Keys: []netlink.TcU32Key{key}},
	}
}

// addressFilter is the inverse of newAddressFilter. The address is invalid for a filter of any other shape.
func addressFilter(filter netlink.Filter, inbound bool) (*netlink.U32, netip.Addr) {
	u32, isU32 := filter.(*netlink.U32)
	if !isU32 || u32.Sel == nil || len(u32.Sel.Keys) != 1 {
		return u32, netip.Addr{}
	}
	key := u32.Sel.Keys[0]
	if key.Mask != math.MaxUint32 || key.Off != addressOffset(inbound) {
		return u32, netip.Addr{}
	}
	return u32, netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, key.Val)))
}

func (p *pass) deleteFilter(filter netlink.Filter, parent uint32) error {
	attrs := *filter.Attrs()
	attrs.Parent = parent
	return p.handle.FilterDel(&netlink.GenericFilter{FilterAttrs: attrs, FilterType: filter.Type()})
}
