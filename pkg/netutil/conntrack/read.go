package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/internal/nlattr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Usage is how many connections a namespace tracks, and how many it may. Both are zero without the kernel's module.
type Usage struct{ Entries, Limit int }

// HostUsage reads the table of the calling thread's namespace.
func HostUsage() (usage Usage, _ error) {
	var countErr, limitErr error
	usage.Entries, countErr = namespace.ReadSysctl("netfilter/nf_conntrack_count")
	usage.Limit, limitErr = namespace.ReadSysctl("netfilter/nf_conntrack_max")
	return usage, errors.Join(namespace.IgnoreMissing(countErr), namespace.IgnoreMissing(limitErr))
}

// UsageOf fails with an error that matches fs.ErrNotExist if the namespace is missing.
func UsageOf(ns spec.Namespace) (usage Usage, err error) {
	err = namespace.Do(ns, func() error {
		usage, err = HostUsage()
		return err
	})
	return usage, err
}

// Walk visits each of a namespace's flows. The kernel goes through the whole host's table for it.
func Walk(ns spec.Namespace, visit func(Flow)) error {
	return withTable(ns, func(t *table) { t.walk(func(e entry) { visit(e.flow()) }) })
}

// Drops counts the packets that were dropped because no entry could be made for them, as when the table is full.
func Drops(socket namespace.Netfilter) (packets uint64, _ error) {
	const getCPUStatistics, dropAttribute = 4, 10 // IPCTNL_MSG_CT_GET_STATS_CPU and CTA_STATS_DROP
	dump := socket.Request(unix.NFNL_SUBSYS_CTNETLINK, getCPUStatistics, unix.NLM_F_DUMP, unix.AF_UNSPEC)
	err := dump.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(cpu []byte) bool {
		if count := nlattr.Find(cpu[nl.SizeofNfgenmsg:], dropAttribute); len(count) == 4 {
			packets += uint64(binary.BigEndian.Uint32(count))
		}
		return true
	})
	if err != nil {
		return 0, fmt.Errorf("read conntrack's counters: %w", err)
	}
	return packets, nil
}
