package bridges

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// A seal is a tc filter on each way between a bridge and the host. It drops every protocol, and never sees what
// passes from port to port. Its handle records the settings that the bridge had before.
type seal uint32

const (
	sealMark     seal = 0x4e410000
	sealMarkMask seal = 0xffff0000
	// A seal without sealDrops is only the record.
	sealDrops      seal = 0x100
	sealIPv6WasOff seal = 0x10
	sealAcceptRA   seal = 0x0f

	sealPriority = 1
)

var sealParents = []uint32{netlink.HANDLE_MIN_INGRESS, netlink.HANDLE_MIN_EGRESS}

func acceptRA(bridge string, value int) spec.Sysctl {
	return spec.Sysctl{Path: "ipv6/conf/" + bridge + "/accept_ra", Value: value}
}

// findSeals also reports whether the bridge has others' filters.
func findSeals(bridge netlink.Link) (seals []netlink.Filter, others bool, err error) {
	for _, parent := range sealParents {
		filters, err := namespace.WholeDump(func() ([]netlink.Filter, error) { return netlink.FilterList(bridge, parent) })
		if err != nil {
			return nil, false, err
		}
		for _, filter := range filters {
			if filter.Type() == "bpf" && sealOf(filter)&sealMarkMask == sealMark {
				seals = append(seals, filter)
			} else {
				others = true
			}
		}
	}
	return seals, others, nil
}

func sealOf(filter netlink.Filter) seal { return seal(filter.Attrs().Handle) }

func (p *pass) newSeal(bridge string) seal {
	made := sealMark
	if off, _ := p.sysctls.Read(spec.DisableIPv6(bridge).Path); off != 0 {
		made |= sealIPv6WasOff
	}
	accepts, _ := p.sysctls.Read(acceptRA(bridge, 0).Path)
	return made | seal(accepts)&sealAcceptRA
}

// seal keeps the host from learning on a bridge and, with drop, from hearing or saying anything there.
func (p *pass) seal(bridge netlink.Link, drop bool) {
	name := bridge.Attrs().Name
	found, _, err := findSeals(bridge)
	p.fail("read the filters of "+name, err)
	var former seal
	if len(found) > 0 {
		former = sealOf(found[0])
	} else {
		former = p.newSeal(name)
	}
	wanted := former &^ sealDrops
	if drop {
		wanted |= sealDrops
	}
	stale := slices.DeleteFunc(slices.Clone(found), func(filter netlink.Filter) bool { return sealOf(filter) == wanted })
	if len(found) != len(sealParents) || len(stale) > 0 {
		p.do(spec.Added(spec.KindFirewall, "seal of "+name), func() error {
			if err := addSeal(bridge, wanted); err != nil {
				return err
			}
			return errors.Join(deleteFilters(stale), forgetLearned(bridge, p.host))
		})
	}
	p.set(acceptRA(name, 0))
	if drop {
		p.set(spec.DisableIPv6(name))
	} else {
		p.restoreIPv6(name, former)
	}
}

func (p *pass) restoreIPv6(bridge string, former seal) {
	if former&sealDrops != 0 && former&sealIPv6WasOff == 0 {
		p.set(spec.Sysctl{Path: spec.DisableIPv6(bridge).Path, Value: 0})
	}
}

// unseal gives a bridge back as it was found.
func (p *pass) unseal(bridge netlink.Link) {
	name := bridge.Attrs().Name
	found, others, err := findSeals(bridge)
	p.fail("read the filters of "+name, err)
	if len(found) == 0 {
		return
	}
	former := sealOf(found[0])
	p.set(acceptRA(name, int(former&sealAcceptRA)))
	p.restoreIPv6(name, former)
	p.do(spec.Removed(spec.KindFirewall, "seal of "+name), func() error {
		if others {
			return deleteFilters(found)
		}
		return netlink.QdiscDel(clsact(bridge))
	})
}

func clsact(bridge netlink.Link) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: bridge.Attrs().Index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}
}

// addSeal loads one instruction of classic BPF, which the library cannot. That needs neither bpf(2) nor a module for actions.
func addSeal(bridge netlink.Link, wanted seal) error {
	if err := netlink.QdiscAdd(clsact(bridge)); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	verdict := netlink.TC_ACT_UNSPEC
	if wanted&sealDrops != 0 {
		verdict = netlink.TC_ACT_SHOT
	}
	program := binary.NativeEndian.AppendUint16(nil, unix.BPF_RET|unix.BPF_K)
	program = binary.NativeEndian.AppendUint32(append(program, 0, 0), uint32(verdict))
	for _, parent := range sealParents {
		request := nl.NewNetlinkRequest(unix.RTM_NEWTFILTER, unix.NLM_F_CREATE|unix.NLM_F_REPLACE|unix.NLM_F_ACK)
		request.AddData(&nl.TcMsg{
			Ifindex: int32(bridge.Attrs().Index), Handle: uint32(wanted), Parent: parent,
			Info: netlink.MakeHandle(sealPriority, nl.Swap16(unix.ETH_P_ALL)),
		})
		request.AddData(nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("bpf")))
		options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
		options.AddRtAttr(nl.TCA_BPF_OPS_LEN, nl.Uint16Attr(1))
		options.AddRtAttr(nl.TCA_BPF_OPS, program)
		options.AddRtAttr(nl.TCA_BPF_FLAGS, nl.Uint32Attr(nl.TCA_BPF_FLAG_ACT_DIRECT))
		request.AddData(options)
		if _, err := request.Execute(unix.NETLINK_ROUTE, 0); err != nil {
			return err
		}
	}
	return nil
}

// CanSeal seals a bridge, to show that the kernel can. Call it in a scratch namespace.
func CanSeal() error {
	bridge, err := addBridge("sealed0", 0)
	if err != nil {
		return err
	}
	return addSeal(bridge, sealMark|sealDrops)
}

func deleteFilters(filters []netlink.Filter) (err error) {
	for _, filter := range filters {
		// Below an ingress qdisc, both ways list the same filter.
		err = errors.Join(err, namespace.IgnoreMissing(netlink.FilterDel(&netlink.GenericFilter{FilterAttrs: *filter.Attrs(), FilterType: "bpf"})))
	}
	return err
}

// forgetLearned ends learning first, so that the next advertisement brings nothing back.
func forgetLearned(bridge netlink.Link, host *view) error {
	index := bridge.Attrs().Index
	err := namespace.IgnoreMissing(namespace.WriteSysctl(acceptRA(bridge.Attrs().Name, 0)))
	// Each of these may have expired since it was listed.
	for _, address := range host.addresses[index] {
		if isLearned(address) {
			_ = netlink.AddrDel(bridge, &address)
		}
	}
	for _, route := range host.routes[index] {
		if route.Protocol == unix.RTPROT_RA {
			_ = netlink.RouteDel(&route)
		}
	}
	neighbours, listErr := namespace.WholeDump(func() ([]netlink.Neigh, error) { return netlink.NeighList(index, netlink.FAMILY_ALL) })
	for _, neighbour := range neighbours {
		if neighbour.IP != nil && neighbour.State&netlink.NUD_PERMANENT == 0 {
			_ = netlink.NeighDel(&neighbour)
		}
	}
	return errors.Join(err, listErr)
}
