package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// deleteFlows walks the conntrack table once for all filters. The library's own call would hold the whole table in
// memory, try every filter on every flow, and miss the ports of SCTP and DCCP.
func deleteFlows(ns spec.Namespace, filters []Filter) error {
	// The table is the whole host's, and walking it takes 12 ms even for a namespace that has nothing in it.
	var count int
	err := namespace.Do(ns, func() (err error) {
		count, err = namespace.ReadSysctl("netfilter/nf_conntrack_count")
		return err
	})
	if err == nil && count == 0 {
		return nil
	}
	byAddress := map[netip.Addr][]Filter{}
	for _, filter := range filters {
		byAddress[filter.Address] = append(byAddress[filter.Address], filter)
	}
	selected := func(flow Flow) bool {
		for _, end := range [...]netip.AddrPort{flow.Destination, flow.ReplySource, flow.ReplyDestination, {}} {
			if slices.ContainsFunc(byAddress[end.Addr()], func(f Filter) bool { return f.Matches(flow) }) {
				return true
			}
		}
		return false
	}
	// A socket cannot ask anything else in the middle of a dump.
	lister, err := namespace.OpenNetfilter(ns)
	if err != nil {
		return err
	}
	defer lister.Close()
	deleter, err := namespace.OpenNetfilter(ns)
	if err != nil {
		return err
	}
	defer deleter.Close()

	var deleteErr error
	dump := lister.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC)
	err = dump.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(entry []byte) bool {
		if attributes := entry[nl.SizeofNfgenmsg:]; selected(parseFlow(attributes)) {
			// The entry's own attributes name it, by tuple, zone and id.
			request := deleter.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, entry[0])
			request.AddRawData(attributes)
			if _, err := request.Execute(unix.NETLINK_NETFILTER, 0); err != nil && !errors.Is(err, unix.ENOENT) {
				deleteErr = err
			}
		}
		return true
	})
	err = errors.Join(err, deleteErr)
	if err != nil {
		return fmt.Errorf("end flows in %s: %w", ns, err)
	}
	return nil
}

func parseFlow(attributes []byte) (flow Flow) {
	original := namespace.NetfilterAttribute(attributes, nl.CTA_TUPLE_ORIG)
	if protocol := namespace.NetfilterAttribute(original, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM); len(protocol) == 1 {
		flow.Protocol = protocol[0]
	}
	flow.Source, flow.Destination = parseTuple(original)
	flow.ReplySource, flow.ReplyDestination = parseTuple(namespace.NetfilterAttribute(attributes, nl.CTA_TUPLE_REPLY))
	if status := namespace.NetfilterAttribute(attributes, nl.CTA_STATUS); len(status) == 4 {
		const seenReply = 1 << 1 // IPS_SEEN_REPLY
		flow.Answered = binary.BigEndian.Uint32(status)&seenReply != 0
	}
	return flow
}

func parseTuple(tuple []byte) (source, destination netip.AddrPort) {
	end := func(ipv4, ipv6, portKind uint16) netip.AddrPort {
		address, found := netip.AddrFromSlice(namespace.NetfilterAttribute(tuple, nl.CTA_TUPLE_IP, ipv4))
		if !found {
			address, _ = netip.AddrFromSlice(namespace.NetfilterAttribute(tuple, nl.CTA_TUPLE_IP, ipv6))
		}
		if port := namespace.NetfilterAttribute(tuple, nl.CTA_TUPLE_PROTO, portKind); len(port) == 2 {
			return netip.AddrPortFrom(address, binary.BigEndian.Uint16(port))
		}
		return netip.AddrPortFrom(address, 0)
	}
	return end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT), end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
}
