package foreign

import (
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/internal/nlattr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/netutil/trace"
)

// attributes are netlink's, one after the other.
type attributes []byte

func (a attributes) at(kind uint16, inner ...uint16) attributes {
	return nlattr.Find(a, kind, inner...)
}

func (a attributes) text() string { return unix.ByteSliceToString(a) }

// number is zero for an attribute that is missing.
func (a attributes) number() (value uint64) {
	for _, digit := range a {
		value = value<<8 | uint64(digit)
	}
	return value
}

// items yields the payload of each attribute of a list.
func (a attributes) items() iter.Seq[attributes] {
	return func(yield func(attributes) bool) {
		for _, payload := range nlattr.All(a) {
			if !yield(payload) {
				return
			}
		}
	}
}

// nftTable has the chains of one table by name.
type nftTable struct {
	// title is such as "inet filter".
	title  string
	chains map[string]*nftChain
	// sets has the keys of each plain set that a rule uses. One with ranges, values or expiry is left out.
	sets map[string][]string
}

type nftChain struct {
	table *nftTable
	name  string
	rules []attributes

	// The rest is for a base chain.
	hook     trace.Hook
	priority int32
	drops    bool
	nat      bool
	// device is set for a chain that sees only what comes in by that device.
	device string
}

var (
	nftFamilies = map[uint8]string{unix.NFPROTO_IPV4: "ip", unix.NFPROTO_IPV6: "ip6", unix.NFPROTO_INET: "inet", unix.NFPROTO_NETDEV: "netdev"}
	nftHooks    = map[uint64]trace.Hook{
		unix.NF_INET_PRE_ROUTING: trace.Prerouting, unix.NF_INET_LOCAL_IN: trace.Input,
		unix.NF_INET_FORWARD: trace.Forward, unix.NF_INET_POST_ROUTING: trace.Postrouting,
	}
	// iptablesTables are those in which iptables-nft keeps its chains, and which it lists itself.
	iptablesTables = []string{"raw", "mangle", "nat", "filter"}
)

// tableFlagDormant is NFT_TABLE_F_DORMANT, and inetIngress is NF_INET_INGRESS.
const tableFlagDormant, inetIngress = 1, 5

type nftReader struct{ namespace.Netfilter }

// dump yields each message's family and attributes.
func (r nftReader) dump(message int, family uint8, selectors ...*nl.RtAttr) (iter.Seq2[uint8, attributes], error) {
	replies, err := namespace.WholeDump(func() ([][]byte, error) {
		request := r.Request(unix.NFNL_SUBSYS_NFTABLES, message, unix.NLM_F_DUMP, family)
		for _, selector := range selectors {
			request.AddData(selector)
		}
		return request.Execute(unix.NETLINK_NETFILTER, 0)
	})
	return func(yield func(uint8, attributes) bool) {
		for _, reply := range replies {
			if !yield(reply[0], reply[nl.SizeofNfgenmsg:]) {
				return
			}
		}
	}, err
}

func named(kind int, name string) *nl.RtAttr { return nl.NewRtAttr(kind, nl.ZeroTerminated(name)) }

// readBaseChains returns the base chains that a packet of one family passes, and that iptables does not list.
func readBaseChains(ns spec.Namespace, ipv6 bool) (bases []*nftChain, err error) {
	socket, err := namespace.OpenNetfilter(ns)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	reader, otherFamily := nftReader{socket}, uint8(unix.NFPROTO_IPV6)
	if ipv6 {
		otherFamily = unix.NFPROTO_IPV4
	}
	tables, err := reader.dump(unix.NFT_MSG_GETTABLE, unix.NFPROTO_UNSPEC)
	if errors.Is(err, unix.EINVAL) { // a kernel without nftables
		return nil, nil
	}
	for family, table := range tables {
		if nftFamilies[family] != "" && family != otherFamily && table.at(unix.NFTA_TABLE_FLAGS).number()&tableFlagDormant == 0 {
			found, tableErr := reader.readTable(family, table.at(unix.NFTA_TABLE_NAME).text())
			bases = append(bases, found...)
			err = errors.Join(err, tableErr)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("read the nftables of %s: %w", ns, err)
	}
	return bases, nil
}

func (r nftReader) readTable(family uint8, name string) (bases []*nftChain, err error) {
	table := &nftTable{title: nftFamilies[family] + " " + name, chains: map[string]*nftChain{}, sets: map[string][]string{}}
	chains, err := r.dump(unix.NFT_MSG_GETCHAIN, family)
	for _, message := range chains {
		if message.at(unix.NFTA_CHAIN_TABLE).text() != name {
			continue
		}
		chain := parseChain(table, family, message)
		table.chains[chain.name] = chain
		listed := (family == unix.NFPROTO_IPV4 || family == unix.NFPROTO_IPV6) && slices.Contains(iptablesTables, name) && chain.name == string(chain.hook)
		if chain.hook != "" && !listed {
			bases = append(bases, chain)
		}
	}
	if err != nil || len(bases) == 0 {
		return nil, err
	}
	rules, err := r.dump(unix.NFT_MSG_GETRULE, family, named(unix.NFTA_RULE_TABLE, name))
	for _, rule := range rules {
		if chain := table.chains[rule.at(unix.NFTA_RULE_CHAIN).text()]; chain != nil {
			chain.rules = append(chain.rules, rule)
		}
	}
	return bases, errors.Join(err, r.readSets(table, family, name))
}

func parseChain(table *nftTable, family uint8, message attributes) *nftChain {
	chain := &nftChain{table: table, name: message.at(unix.NFTA_CHAIN_NAME).text()}
	hook := message.at(unix.NFTA_CHAIN_HOOK)
	if hook == nil {
		return chain
	}
	number := hook.at(unix.NFTA_HOOK_HOOKNUM).number()
	chain.priority = int32(hook.at(unix.NFTA_HOOK_PRIORITY).number())
	chain.drops = message.at(unix.NFTA_CHAIN_POLICY).number() == verdictDrop
	chain.nat = message.at(unix.NFTA_CHAIN_TYPE).text() == "nat"
	chain.device = hook.at(unix.NFTA_HOOK_DEV).text()
	switch {
	case family == unix.NFPROTO_NETDEV && number == unix.NF_NETDEV_INGRESS, family == unix.NFPROTO_INET && number == inetIngress:
		chain.hook, chain.priority = trace.Prerouting, beforeAll
	case family == unix.NFPROTO_NETDEV:
		chain.hook, chain.priority = trace.Postrouting, afterAll
	default:
		chain.hook = nftHooks[number]
	}
	return chain
}

// maxSetKeys bounds what one block list can cost. A larger set is one that cannot be judged.
const maxSetKeys = 10_000

func (r nftReader) readSets(table *nftTable, family uint8, tableName string) error {
	sets, err := r.dump(unix.NFT_MSG_GETSET, family, named(unix.NFTA_SET_TABLE, tableName))
	for _, set := range sets {
		if set.at(unix.NFTA_SET_FLAGS).number()&^(unix.NFT_SET_ANONYMOUS|unix.NFT_SET_CONSTANT) != 0 {
			continue
		}
		name := set.at(unix.NFTA_SET_NAME).text()
		lists, listErr := r.dump(unix.NFT_MSG_GETSETELEM, family, named(unix.NFTA_SET_ELEM_LIST_TABLE, tableName), named(unix.NFTA_SET_ELEM_LIST_SET, name))
		keys := []string{}
		for _, list := range lists {
			for element := range list.at(unix.NFTA_SET_ELEM_LIST_ELEMENTS).items() {
				keys = append(keys, string(element.at(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)))
			}
		}
		if listErr == nil && len(keys) <= maxSetKeys {
			table.sets[name] = keys
		}
	}
	return err
}
