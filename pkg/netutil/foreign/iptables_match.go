package foreign

import (
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/netutil/trace"
)

// meets judges the words of a rule that come before its target.
func meets(words []string, packet trace.Packet) truth {
	met, module := yes, ""
	for len(words) > 0 {
		negated := words[0] == "!" && len(words) > 1
		if negated {
			words = words[1:]
		}
		option, length := words[0], 1
		for length < len(words) && (length == 1 && option == "--comment" || words[length] != "!" && !strings.HasPrefix(words[length], "-")) {
			length++
		}
		value := strings.Join(words[1:length], " ")
		words = words[length:]
		if option == "-m" {
			module = value
			met = min(met, moduleAlone(module))
			continue
		}
		one := meetsOption(module, option, value, packet)
		if negated {
			one = one.not()
		}
		met = min(met, one)
	}
	return met
}

// moduleAlone is maybe for a module that may select without any option.
func moduleAlone(module string) truth {
	known := []string{"comment", "tcp", "udp", "sctp", "dccp", "icmp", "icmp6", "multiport", "iprange", "state", "conntrack", "mark", "connmark"}
	if slices.Contains(known, module) {
		return yes
	}
	return maybe
}

func meetsOption(module, option, value string, p trace.Packet) truth {
	switch option {
	case "--comment":
		return yes
	case "-f":
		return no
	case "-s", "--src-range":
		return inAddresses(value, p.Source.Addr())
	case "-d", "--dst-range":
		return inAddresses(value, p.Destination.Addr())
	case "-i":
		return truthOf(trace.NamesDevice(value, p.In))
	case "-o":
		return truthOf(trace.NamesDevice(value, p.Out))
	case "-p":
		if number, known := firewall.ProtocolNumber(value); known {
			return truthOf(number == 0 || number == p.Protocol)
		}
	case "--sport", "--sports":
		return inPorts(value, p.Source.Port())
	case "--dport", "--dports":
		return inPorts(value, p.Destination.Port())
	case "--ports":
		return max(inPorts(value, p.Source.Port()), inPorts(value, p.Destination.Port()))
	case "--state", "--ctstate":
		return sharesWord(value, statesOf(p)...)
	case "--icmp-type", "--icmpv6-type":
		kind := strconv.Itoa(int(icmpType(p)))
		return truthOf(value == "any" || value == kind || value == kind+"/0")
	case "--tcp-flags":
		return hasFlags(value, p)
	case "--mark":
		if module == "connmark" {
			return hasMark(value, p.ConnMark)
		}
		return hasMark(value, p.Mark)
	}
	return maybe
}

// inAddresses takes a prefix or a range.
func inAddresses(value string, address netip.Addr) truth {
	if prefix, err := netip.ParsePrefix(value); err == nil {
		return truthOf(prefix.Contains(address))
	}
	firstText, lastText, _ := strings.Cut(value, "-")
	first, firstErr := netip.ParseAddr(firstText)
	last, lastErr := netip.ParseAddr(lastText)
	if firstErr != nil || lastErr != nil {
		return maybe
	}
	return truthOf(first.Compare(address) <= 0 && address.Compare(last) <= 0)
}

func inPorts(value string, port uint16) truth {
	for item := range strings.SplitSeq(value, ",") {
		ends := strings.Split(item, ":")
		first, firstErr := strconv.ParseUint(ends[0], 10, 16)
		last, lastErr := strconv.ParseUint(ends[len(ends)-1], 10, 16)
		if firstErr != nil || lastErr != nil {
			return maybe
		}
		if uint16(first) <= port && port <= uint16(last) {
			return yes
		}
	}
	return no
}

func statesOf(p trace.Packet) []string {
	if p.State() == spec.FlowStates(0) {
		return []string{"UNTRACKED"}
	}
	states := []string{p.State().String()}
	if p.DNATed {
		states = append(states, "DNAT")
	}
	if p.SNATed {
		states = append(states, "SNAT")
	}
	return states
}

func sharesWord(list string, words ...string) truth {
	return truthOf(slices.ContainsFunc(strings.Split(list, ","), func(item string) bool { return slices.Contains(words, item) }))
}

// hasFlags takes the flags to look at, and those of them that must be set.
func hasFlags(value string, p trace.Packet) truth {
	looked, set, _ := strings.Cut(value, " ")
	for flag := range strings.SplitSeq(looked, ",") {
		if has := flag == "SYN" || flag == "ACK" && p.Answer; truthOf(has) != sharesWord(set, flag) {
			return no
		}
	}
	return yes
}

func hasMark(value string, mark uint32) truth {
	wantedText, maskText, masked := strings.Cut(value, "/")
	wanted, err := strconv.ParseUint(wantedText, 0, 32)
	mask := uint64(math.MaxUint32)
	if masked && err == nil {
		mask, err = strconv.ParseUint(maskText, 0, 32)
	}
	if err != nil {
		return maybe
	}
	return truthOf(uint64(mark)&mask == wanted)
}

// icmpType is that of an echo request or reply.
func icmpType(p trace.Packet) uint8 {
	const request4, reply4, request6, reply6 = 8, 0, 128, 129
	switch ipv6 := p.Source.Addr().Is6(); {
	case ipv6 && p.Answer:
		return reply6
	case ipv6:
		return request6
	case p.Answer:
		return reply4
	}
	return request4
}
