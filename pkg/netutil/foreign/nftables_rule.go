package foreign

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/netutil/trace"
)

// The priorities of a device's own hooks, as seen from those of IP.
const beforeAll, afterAll = math.MinInt32, math.MaxInt32

// verdictDrop and verdictAccept are NF_DROP and NF_ACCEPT.
const verdictDrop, verdictAccept = 0, 1

// priorityOf is where iptables has a table.
func priorityOf(crossing trace.Crossing) int32 {
	if crossing.Table == spec.NAT && crossing.Hook == trace.Postrouting {
		return 100
	}
	return map[spec.Table]int32{spec.Raw: -300, spec.Mangle: -150, spec.NAT: -100, spec.Filter: 0}[crossing.Table]
}

type nftJudgement struct{ judgement }

// judge takes the crossings of the chain's hook.
func (c *nftChain) judge(crossings []trace.Crossing) []Objection {
	j := &nftJudgement{judgement{packet: crossings[0].Before}}
	for _, crossing := range crossings {
		if priorityOf(crossing) < c.priority {
			j.packet = crossing.After
		}
	}
	device := j.packet.In
	if c.hook == trace.Postrouting {
		device = j.packet.Out
	}
	if c.nat && j.packet.State() != spec.StateNew || c.device != "" && c.device != device {
		return nil
	}
	// A chain on several devices does not say which here.
	j.mayHaveLeft = c.device == "" && (c.priority == beforeAll || c.priority == afterAll)
	if !j.run(c, yes, 0) && c.drops {
		j.object(fmt.Sprintf("nft table %s, chain %s, policy drop", c.table.title, c.name), "drop", yes)
	}
	return j.objections
}

// run reports whether the packet's way through the base chain has surely ended.
func (j *nftJudgement) run(chain *nftChain, entered truth, depth int) (ended bool) {
	if chain == nil || depth > maxDepth {
		return false
	}
	for _, rule := range chain.rules {
		met, verdict := evaluate(rule.at(unix.NFTA_RULE_EXPRESSIONS), chain.table, j.packet)
		switch met = min(met, entered); {
		case met == no || verdict.word == "":
		case verdict.word == "accept":
			ended = j.leaves(met)
		case verdict.word == "return":
			if j.leaves(met) {
				return false
			}
		case verdict.chain != "":
			ended = j.run(chain.table.chains[verdict.chain], met, depth+1)
			if !ended && verdict.word == "goto" && j.leaves(met) {
				return false
			}
		default:
			handle := rule.at(unix.NFTA_RULE_HANDLE).number()
			j.object(fmt.Sprintf("nft table %s, chain %s, handle %d", chain.table.title, chain.name, handle), verdict.word, met)
			ended = j.leaves(met)
		}
		if ended {
			return true
		}
	}
	return false
}

// nftVerdict is a word of nft's, or the effect of an objection.
type nftVerdict struct{ word, chain string }

// registers hold nil where the value is not known.
type registers map[uint64][]byte

// evaluate runs one rule's expressions.
func evaluate(expressions attributes, table *nftTable, packet trace.Packet) (met truth, verdict nftVerdict) {
	met, loaded := yes, registers{}
	for expression := range expressions.items() {
		data := expression.at(unix.NFTA_EXPR_DATA)
		switch name := expression.at(unix.NFTA_EXPR_NAME).text(); name {
		case "counter", "log":
		case "payload", "meta", "ct":
			register, value := load(name, data, packet)
			if register == 0 { // it sets something
				return min(met, maybe), nftVerdict{word: "divert"}
			}
			loaded[register] = value
		case "bitwise":
			loaded[data.at(unix.NFTA_BITWISE_DREG).number()] = bitwise(loaded[data.at(unix.NFTA_BITWISE_SREG).number()], data)
		case "cmp":
			met = min(met, compare(loaded[data.at(unix.NFTA_CMP_SREG).number()], data.at(unix.NFTA_CMP_OP).number(), data.at(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE)))
		case "range":
			met = min(met, inRange(loaded[data.at(unix.NFTA_RANGE_SREG).number()], data))
		case "lookup":
			if data.at(unix.NFTA_LOOKUP_DREG) != nil { // a map, perhaps of verdicts
				return min(met, maybe), nftVerdict{word: "drop"}
			}
			met = min(met, inSet(loaded[data.at(unix.NFTA_LOOKUP_SREG).number()], table, data))
		case "immediate":
			if code := data.at(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT); code != nil {
				return met, verdictOf(code)
			}
			loaded[data.at(unix.NFTA_IMMEDIATE_DREG).number()] = data.at(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE)
		case "reject":
			return met, nftVerdict{word: "reject"}
		case "nat", "masq", "redir":
			return met, nftVerdict{word: "translate"}
		case "queue", "notrack", "fwd", "tproxy", "synproxy", "target":
			return min(met, maybe), nftVerdict{word: "divert"}
		default:
			met = min(met, maybe)
			clear(loaded)
		}
	}
	return met, nftVerdict{}
}

func verdictOf(code attributes) nftVerdict {
	words := map[int32]string{
		verdictDrop: "drop", verdictAccept: "accept", unix.NFT_RETURN: "return", unix.NFT_JUMP: "jump", unix.NFT_GOTO: "goto",
	}
	return nftVerdict{words[int32(code.at(unix.NFTA_VERDICT_CODE).number())], code.at(unix.NFTA_VERDICT_CHAIN).text()}
}

func bitwise(value []byte, data attributes) []byte {
	mask, xor := data.at(unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE), data.at(unix.NFTA_BITWISE_XOR, unix.NFTA_DATA_VALUE)
	if len(mask) == 0 || len(mask) != len(xor) || len(value) < len(mask) {
		return nil
	}
	result := make([]byte, len(mask))
	for i := range result {
		result[i] = value[i]&mask[i] ^ xor[i]
	}
	return result
}

func compare(value []byte, operator uint64, with []byte) truth {
	if len(with) == 0 || len(value) < len(with) {
		return maybe
	}
	order := bytes.Compare(value[:len(with)], with)
	return truthOf(map[uint64]bool{
		unix.NFT_CMP_EQ: order == 0, unix.NFT_CMP_NEQ: order != 0, unix.NFT_CMP_LT: order < 0,
		unix.NFT_CMP_LTE: order <= 0, unix.NFT_CMP_GT: order > 0, unix.NFT_CMP_GTE: order >= 0,
	}[operator])
}

func inRange(value []byte, data attributes) truth {
	within := min(
		compare(value, unix.NFT_CMP_GTE, data.at(unix.NFTA_RANGE_FROM_DATA, unix.NFTA_DATA_VALUE)),
		compare(value, unix.NFT_CMP_LTE, data.at(unix.NFTA_RANGE_TO_DATA, unix.NFTA_DATA_VALUE)))
	if data.at(unix.NFTA_RANGE_OP).number() == unix.NFT_RANGE_NEQ {
		return within.not()
	}
	return within
}

func inSet(value []byte, table *nftTable, data attributes) truth {
	keys, known := table.sets[data.at(unix.NFTA_LOOKUP_SET).text()]
	// A longer key is made of several registers.
	if !known || value == nil || len(keys) > 0 && len(keys[0]) != len(value) {
		return maybe
	}
	inverted := data.at(unix.NFTA_LOOKUP_FLAGS).number()&unix.NFT_LOOKUP_F_INV != 0
	return truthOf(slices.Contains(keys, string(value)) != inverted)
}

// load returns the register that an expression fills, which is zero if it fills none, and the value if that is known.
func load(expression string, data attributes, p trace.Packet) (register uint64, value []byte) {
	switch expression {
	case "meta":
		return data.at(unix.NFTA_META_DREG).number(), metaValue(data.at(unix.NFTA_META_KEY).number(), p)
	case "ct":
		return data.at(unix.NFTA_CT_DREG).number(), conntrackValue(data.at(unix.NFTA_CT_KEY).number(), p)
	}
	offset, length := data.at(unix.NFTA_PAYLOAD_OFFSET).number(), data.at(unix.NFTA_PAYLOAD_LEN).number()
	for start, field := range headerFields(data.at(unix.NFTA_PAYLOAD_BASE).number(), p) {
		if start <= offset && offset+length <= start+uint64(len(field)) {
			value = field[offset-start : offset-start+length]
		}
	}
	return data.at(unix.NFTA_PAYLOAD_DREG).number(), value
}

// headerFields gives the runs of bytes that are known, by their offset in a header.
func headerFields(base uint64, p trace.Packet) map[uint64][]byte {
	addresses := slices.Concat(p.Source.Addr().AsSlice(), p.Destination.Addr().AsSlice())
	ports := binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, p.Source.Port()), p.Destination.Port())
	const syn, ack = 0x02, 0x10
	switch {
	case base == unix.NFT_PAYLOAD_NETWORK_HEADER && p.Source.Addr().Is4():
		return map[uint64][]byte{9: {p.Protocol}, 12: addresses}
	case base == unix.NFT_PAYLOAD_NETWORK_HEADER:
		return map[uint64][]byte{6: {p.Protocol}, 8: addresses}
	case base != unix.NFT_PAYLOAD_TRANSPORT_HEADER:
		return nil
	case p.Protocol == unix.IPPROTO_ICMP || p.Protocol == unix.IPPROTO_ICMPV6:
		return map[uint64][]byte{0: {icmpType(p), 0}}
	case p.Protocol != unix.IPPROTO_TCP:
		return map[uint64][]byte{0: ports}
	case p.Answer:
		return map[uint64][]byte{0: ports, 13: {syn | ack}}
	}
	return map[uint64][]byte{0: ports, 13: {syn}}
}

func metaValue(key uint64, p trace.Packet) []byte {
	deviceName := func(name string) []byte { return append([]byte(name), make([]byte, unix.IFNAMSIZ)...)[:unix.IFNAMSIZ] }
	family, etherType := uint8(unix.NFPROTO_IPV4), uint16(unix.ETH_P_IP)
	if p.Source.Addr().Is6() {
		family, etherType = unix.NFPROTO_IPV6, unix.ETH_P_IPV6
	}
	return map[uint64][]byte{
		unix.NFT_META_IIFNAME: deviceName(p.In), unix.NFT_META_OIFNAME: deviceName(p.Out),
		unix.NFT_META_NFPROTO: {family}, unix.NFT_META_L4PROTO: {p.Protocol},
		unix.NFT_META_PROTOCOL: binary.BigEndian.AppendUint16(nil, etherType), unix.NFT_META_MARK: binary.NativeEndian.AppendUint32(nil, p.Mark),
	}[key]
}

func conntrackValue(key uint64, p trace.Packet) []byte {
	const established, isNew, untracked = 1 << 1, 1 << 3, 1 << 6
	state := map[spec.FlowStates]uint32{spec.StateEstablished: established, spec.StateNew: isNew, 0: untracked}[p.State()]
	return map[uint64][]byte{
		unix.NFT_CT_STATE: binary.NativeEndian.AppendUint32(nil, state), unix.NFT_CT_MARK: binary.NativeEndian.AppendUint32(nil, p.ConnMark),
	}[key]
}
