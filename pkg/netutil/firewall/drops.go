package firewall

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/internal/nlattr"
	"netagent/pkg/netutil/namespace"
)

// Drops sums the counters of the nftables rules that drop or reject, whoever wrote them. It leaves out the namespace's own
// packets, which an HA standby drops by design. It forks nothing, and so does not see the rules of iptables-legacy.
func Drops(socket namespace.Netfilter) (packets uint64, _ error) {
	dump := socket.Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETRULE, unix.NLM_F_DUMP, unix.AF_UNSPEC)
	err := dump.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		rule := message[nl.SizeofNfgenmsg:]
		if !bytes.HasSuffix(nlattr.Find(rule, unix.NFTA_RULE_CHAIN), []byte("OUTPUT\x00")) {
			packets += droppedBy(rule)
		}
		return true
	})
	if err != nil {
		return 0, fmt.Errorf("read the rules' counters: %w", err)
	}
	return packets, nil
}

func droppedBy(rule []byte) (packets uint64) {
	nfDrop := make([]byte, 4)
	expressions, _ := nl.ParseRouteAttr(nlattr.Find(rule, unix.NFTA_RULE_EXPRESSIONS))
	for _, expression := range expressions {
		data := func(path ...uint16) []byte {
			return nlattr.Find(expression.Value, unix.NFTA_EXPR_DATA, path...)
		}
		switch unix.ByteSliceToString(nlattr.Find(expression.Value, unix.NFTA_EXPR_NAME)) {
		case "counter":
			if count := data(unix.NFTA_COUNTER_PACKETS); len(count) == 8 {
				packets = binary.BigEndian.Uint64(count)
			}
		case "immediate":
			if bytes.Equal(data(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT, unix.NFTA_VERDICT_CODE), nfDrop) {
				return packets
			}
		case "target":
			if unix.ByteSliceToString(data(unix.NFTA_TARGET_NAME)) == "REJECT" {
				return packets
			}
		case "reject":
			return packets
		}
	}
	return 0
}
