package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/internal/nlattr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// table is a namespace's conntrack table. It has two sockets, since one cannot ask anything else in the middle of a dump.
type table struct {
	lister, writer namespace.Netfilter
	// err is the last failure.
	err error
}

// withTable does no work on a table that is empty.
func withTable(ns spec.Namespace, work func(*table)) error {
	// The table is the whole host's, and walking it takes 12 ms even for a namespace that has nothing in it.
	var count int
	err := namespace.Do(ns, func() (err error) {
		count, err = namespace.ReadSysctl("netfilter/nf_conntrack_count")
		return err
	})
	if err == nil && count == 0 {
		return nil
	}
	var t table
	t.lister, err = namespace.OpenNetfilter(ns)
	if err != nil {
		return err
	}
	defer t.lister.Close()
	t.writer, err = namespace.OpenNetfilter(ns)
	if err != nil {
		return err
	}
	defer t.writer.Close()
	work(&t)
	if t.err != nil {
		return fmt.Errorf("the tracked flows of %s: %w", ns, t.err)
	}
	return nil
}

// walk lends each entry for the time of its visit.
func (t *table) walk(visit func(entry)) {
	dump := t.lister.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC)
	err := dump.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		visit(entry{family: message[0], attributes: message[nl.SizeofNfgenmsg:]})
		return true
	})
	t.err = errors.Join(t.err, err)
}

func (t *table) delete(e entry) {
	request := t.writer.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, e.family)
	request.AddRawData(e.attributes) // they name it, by tuple, zone and id
	t.write(request)
}

func (t *table) setMark(e entry, mark spec.Mark) {
	const markMask = 21 // CTA_MARK_MASK
	request := t.writer.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_ACK, e.family)
	request.AddData(nl.NewRtAttr(nl.CTA_TUPLE_ORIG|unix.NLA_F_NESTED, e.attribute(nl.CTA_TUPLE_ORIG)))
	request.AddData(nl.NewRtAttr(nl.CTA_MARK, binary.BigEndian.AppendUint32(nil, mark.Value)))
	request.AddData(nl.NewRtAttr(markMask, binary.BigEndian.AppendUint32(nil, mark.Mask)))
	t.write(request)
}

func (t *table) write(request *nl.NetlinkRequest) {
	if _, err := request.Execute(unix.NETLINK_NETFILTER, 0); err != nil && !errors.Is(err, unix.ENOENT) {
		t.err = err
	}
}

// entry is a flow in the kernel's words.
type entry struct {
	family     uint8
	attributes []byte
}

func (e entry) attribute(kind uint16) []byte { return nlattr.Find(e.attributes, kind) }

// number is zero for an attribute that is missing.
func (e entry) number(kind uint16) uint32 {
	if value := e.attribute(kind); len(value) == 4 {
		return binary.BigEndian.Uint32(value)
	}
	return 0
}

func (e entry) flow() (flow Flow) {
	const seenReply = 1 << 1 // IPS_SEEN_REPLY
	original := e.attribute(nl.CTA_TUPLE_ORIG)
	if protocol := nlattr.Find(original, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM); len(protocol) == 1 {
		flow.Protocol = protocol[0]
	}
	flow.Source, flow.Destination = parseTuple(original)
	flow.ReplySource, flow.ReplyDestination = parseTuple(e.attribute(nl.CTA_TUPLE_REPLY))
	flow.Answered = e.number(nl.CTA_STATUS)&seenReply != 0
	return flow
}

func parseTuple(tuple []byte) (source, destination netip.AddrPort) {
	end := func(ipv4, ipv6, portKind uint16) netip.AddrPort {
		address, found := netip.AddrFromSlice(nlattr.Find(tuple, nl.CTA_TUPLE_IP, ipv4))
		if !found {
			address, _ = netip.AddrFromSlice(nlattr.Find(tuple, nl.CTA_TUPLE_IP, ipv6))
		}
		if port := nlattr.Find(tuple, nl.CTA_TUPLE_PROTO, portKind); len(port) == 2 {
			return netip.AddrPortFrom(address, binary.BigEndian.Uint16(port))
		}
		return netip.AddrPortFrom(address, 0)
	}
	return end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT), end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
}
