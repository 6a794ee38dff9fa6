package firewall

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

const (
	// A chain's name holds 28 characters: the prefix, a hyphen and the rest.
	maxChainPrefix = 16
	maxHelperName  = 15
	maxLogPrefix   = 63

	// limitScale is how many ticks a second has for the limit match, and so its highest rate.
	limitScale   = 10000
	maxBurst     = 10000
	defaultBurst = 5
)

// protocolNames are those that every iptables prints by name. The parser turns any other name into its number.
var protocolNames = map[uint8]string{
	unix.IPPROTO_ICMP: "icmp", unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp", unix.IPPROTO_DCCP: "dccp",
	unix.IPPROTO_ESP: "esp", unix.IPPROTO_AH: "ah", unix.IPPROTO_ICMPV6: "ipv6-icmp", unix.IPPROTO_COMP: "ipcomp",
	unix.IPPROTO_SCTP: "sctp", unix.IPPROTO_MH: "mobility-header", unix.IPPROTO_UDPLITE: "udplite",
}

func protocolName(number uint8) string {
	if name, known := protocolNames[number]; known {
		return name
	}
	return strconv.Itoa(int(number))
}

// isPlainWord reports whether iptables-restore reads text as one word, and never as an option.
func isPlainWord(text string, maxLength int) bool {
	return text != "" && len(text) <= maxLength && text[0] != '-' && !strings.ContainsFunc(text, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '-' && r != '_' && r != '.'
	})
}

// ruleWriter spells rules the way iptables-save does, so that comparing them needs no parsing.
type ruleWriter struct {
	prefix      string
	ipv6        bool
	randomFully bool

	text []byte
	err  error
}

func (w *ruleWriter) render(rule spec.FirewallRule) (chain, text string, err error) {
	w.text = w.text[:0]
	w.err = nil
	if _, known := stockHooks[rule.Table]; !known {
		w.fail("%q is not a table", rule.Table)
	}
	chain = w.chain(rule.Chain)
	w.match(rule.Match)
	w.target(rule.Target, rule.Match)
	if w.err != nil {
		return "", "", w.err
	}
	return chain, string(w.text[1:]), nil
}

func (w *ruleWriter) fail(format string, args ...any) {
	w.err = errors.Join(w.err, fmt.Errorf(format, args...))
}

func (w *ruleWriter) words(words ...string) {
	for _, word := range words {
		w.text = append(append(w.text, ' '), word...)
	}
}

func (w *ruleWriter) chain(name string) string {
	cut := name[:min(len(name), spec.MaxChainName)]
	if !isPlainWord(cut, spec.MaxChainName) {
		w.fail("%q is not a chain's name", name)
	}
	return w.prefix + "-" + cut
}

func (w *ruleWriter) match(m spec.Match) {
	w.network("-s", m.Source)
	w.network("-d", m.Destination)
	w.device("-i", m.In, m.NotIn)
	w.device("-o", m.Out, m.NotOut)
	if m.Protocol != 0 {
		w.words("-p", protocolName(m.Protocol))
	}
	w.ports(m)
	w.mark("mark", "--mark", m.Mark)
	w.mark("mark", "! --mark", m.NotMark)
	w.mark("connmark", "--mark", m.ConnMark)
	w.mark("connmark", "! --mark", m.NotConnMark)
	if m.DNATed {
		w.words("-m conntrack --ctstate DNAT")
	}
	if m.NotDNATed {
		w.words("-m conntrack ! --ctstate DNAT")
	}
	if m.States != 0 {
		w.words("-m conntrack --ctstate", m.States.String())
	}
	if m.FirstPacket {
		w.words("-m conntrack ! --ctstatus CONFIRMED")
	}
	w.ipsec(m.IPsec)
	w.limit(m.Limit)
}

func (w *ruleWriter) ipsec(direction spec.IPsecDirection) {
	switch direction {
	case "":
	case spec.IPsecIn, spec.IPsecOut:
		w.words("-m policy --dir", string(direction), "--pol ipsec")
	default:
		w.fail("%q is not a direction of IPsec", direction)
	}
}

// limit rounds the rate as iptables does: it keeps whole ticks between packets, and prints them in the shortest unit
// that loses little.
func (w *ruleWriter) limit(limit spec.Limit) {
	if limit.PerSecond == 0 {
		return
	}
	if limit.Burst == 0 {
		w.fail("a limit needs a burst")
	}
	period := limitScale / min(limit.PerSecond, limitScale)
	ticks, unit := uint32(limitScale*3600), "hour"
	for _, shorter := range []string{"min", "sec"} {
		if ticks/60/period < ticks/60%period {
			break
		}
		ticks, unit = ticks/60, shorter
	}
	w.words("-m limit --limit", strconv.Itoa(int(ticks/period))+"/"+unit)
	if limit.Burst != defaultBurst {
		w.words("--limit-burst", strconv.Itoa(int(min(limit.Burst, maxBurst))))
	}
}

func (w *ruleWriter) checkFamily(address netip.Addr) {
	if !address.IsValid() || address.Is6() != w.ipv6 || address.Is4In6() || address.Zone() != "" {
		w.fail("%q is not an address of the rule's family", address)
	}
}

func (w *ruleWriter) network(option string, network netip.Prefix) {
	if network == (netip.Prefix{}) {
		return
	}
	if !network.IsValid() {
		w.fail("%s has no valid length", network.Addr())
	}
	if network.Addr().Is6() != w.ipv6 {
		w.fail("%s is not a network of the rule's family", network)
	}
	if network.Bits() > 0 {
		w.words(option, "")
		w.text = appendNetwork(w.text, network.Masked())
	}
}

var ipv4Compatible = netip.MustParsePrefix("::/96")

// appendNetwork follows the C library, which ends an IPv4-compatible address in dotted form.
func appendNetwork(text []byte, network netip.Prefix) []byte {
	if b := network.Addr().As16(); ipv4Compatible.Contains(network.Addr()) && b[12]|b[13] != 0 {
		return fmt.Appendf(text, "::%s/%d", netip.AddrFrom4([4]byte(b[12:])), network.Bits())
	}
	return network.AppendTo(text)
}

func (w *ruleWriter) device(option, name, excluded string) {
	if excluded != "" {
		if name != "" {
			w.fail("a rule cannot both name device %q and exclude %q", name, excluded)
		}
		option = "! " + option
		name = excluded
	}
	if name == "" {
		return
	}
	if len(name) >= unix.IFNAMSIZ || !isPlainWord(strings.TrimSuffix(name, "+"), unix.IFNAMSIZ) {
		w.fail("%q is not a device's name", name)
	}
	w.words(option, name)
}

func (w *ruleWriter) checkPorts(protocol uint8, ports spec.Ports) {
	switch protocol {
	case unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_SCTP, unix.IPPROTO_DCCP:
	default:
		w.fail("protocol %s has no ports", protocolName(protocol))
	}
	if ports.First == 0 || ports.Last != 0 && ports.Last < ports.First {
		w.fail("%d to %d is not a range of ports", ports.First, ports.Last)
	}
}

func (w *ruleWriter) ports(m spec.Match) {
	if m.SourcePorts != (spec.Ports{}) || m.Ports != (spec.Ports{}) {
		w.words("-m", protocolName(m.Protocol))
	}
	w.portRange("--sport", m.Protocol, m.SourcePorts)
	w.portRange("--dport", m.Protocol, m.Ports)
}

func (w *ruleWriter) portRange(option string, protocol uint8, ports spec.Ports) {
	if ports != (spec.Ports{}) {
		w.checkPorts(protocol, ports)
		w.words(option, ports.Text(":"))
	}
}

func hexMark(value uint32) string { return "0x" + strconv.FormatUint(uint64(value), 16) }

func (w *ruleWriter) mark(module, option string, mark spec.Mark) {
	switch mark.Mask {
	case 0:
	case math.MaxUint32:
		w.words("-m", module, option, hexMark(mark.Value))
	default:
		w.words("-m", module, option, hexMark(mark.Value&mark.Mask)+"/"+hexMark(mark.Mask))
	}
}

func (w *ruleWriter) target(target spec.Target, match spec.Match) {
	switch t := target.(type) {
	case spec.Accept:
		w.words("-j ACCEPT")
	case spec.Drop:
		w.words("-j DROP")
	case spec.Jump:
		w.words("-j", w.chain(t.Chain))
	case spec.Goto:
		w.words("-g", w.chain(t.Chain))
	case spec.Return:
		w.words("-j RETURN")
	case spec.Reject:
		w.reject()
	case spec.NFLog:
		w.log(t)
	case spec.SetMark:
		w.words("-j MARK --set-xmark", hexMark(t.Value&t.Mask)+"/"+hexMark(t.Mask))
	case spec.SaveMark:
		w.words("-j CONNMARK --save-mark --nfmask", hexMark(t.Mask), "--ctmask", hexMark(t.Mask))
	case spec.RestoreMark:
		w.words("-j CONNMARK --restore-mark --nfmask", hexMark(t.Mask), "--ctmask", hexMark(t.Mask))
	case spec.SNAT:
		w.checkFamily(t.To)
		w.words("-j SNAT --to-source", t.To.String())
		if t.RandomFully && w.randomFully {
			w.words("--random-fully")
		}
	case spec.DNAT:
		w.words("-j DNAT --to-destination", w.destination(t, match))
	case spec.Redirect:
		w.checkPorts(match.Protocol, spec.Ports{First: t.Port})
		w.words("-j REDIRECT --to-ports", strconv.Itoa(int(t.Port)))
	case spec.FillChecksum:
		w.words("-j CHECKSUM --checksum-fill")
	case spec.ClampMSS:
		w.words("-m tcp --tcp-flags SYN,RST SYN -j TCPMSS --set-mss", strconv.Itoa(int(t.To)))
	case spec.Helper:
		if !isPlainWord(t.Name, maxHelperName) {
			w.fail("%q is not a conntrack helper's name", t.Name)
		}
		w.words("-j CT --helper", t.Name)
	case spec.NoTrack:
		w.words("-j CT --notrack")
	default:
		w.fail("%T is not a target", target)
	}
}

func (w *ruleWriter) reject() {
	if w.ipv6 {
		w.words("-j REJECT --reject-with icmp6-port-unreachable")
	} else {
		w.words("-j REJECT --reject-with icmp-port-unreachable")
	}
}

// quotedPunctuation is what a log's prefix may hold beyond a plain word. It makes iptables quote the prefix.
var quotedPunctuation = strings.NewReplacer(".", "_", ":", "_", "/", "_", ",", "_", "=", "_")

func (w *ruleWriter) log(target spec.NFLog) {
	w.words("-j NFLOG")
	switch plain := quotedPunctuation.Replace(target.Prefix); {
	case target.Prefix == "":
	case !isPlainWord(plain, maxLogPrefix):
		w.fail("%q is not a log's prefix", target.Prefix)
	case plain == target.Prefix:
		w.words("--nflog-prefix", plain)
	default:
		w.words("--nflog-prefix", `"`+target.Prefix+`"`)
	}
	if target.Group != 0 {
		w.words("--nflog-group", strconv.Itoa(int(target.Group)))
	}
	if target.Size != 0 {
		w.words("--nflog-size", strconv.Itoa(int(target.Size)))
	}
}

func (w *ruleWriter) destination(target spec.DNAT, match spec.Match) string {
	w.checkFamily(target.To)
	text := target.To.String()
	if target.Ports == (spec.Ports{}) {
		return text
	}
	w.checkPorts(match.Protocol, target.Ports)
	if w.ipv6 {
		text = "[" + text + "]"
	}
	text += ":" + target.Ports.Text("-")
	// Without a base the kernel would pick any port of the range.
	if target.Ports.Last > target.Ports.First && match.Ports.First != 0 {
		text += "/" + strconv.Itoa(int(match.Ports.First))
	}
	return text
}
