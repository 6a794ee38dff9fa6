package standalone

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/oslobool"
	"netagent/pkg/neutron"
)

func parseText(text string) (string, error) { return text, nil }

func parseName(text string) (string, error) {
	const maxName = 255
	if text == "" || len(text) > maxName || strings.ContainsFunc(text, unicode.IsControl) {
		return "", fmt.Errorf("a name is one line of 1 to %d bytes", maxName)
	}
	return text, nil
}

func parseBool(text string) (bool, error) {
	value, err := oslobool.Parse(text)
	if err != nil {
		err = fmt.Errorf("%.64q is neither true nor false", text)
	}
	return value, err
}

func parseMTU(text string) (int, error) {
	mtu, err := strconv.ParseUint(text, 10, 16)
	if err != nil || mtu < 68 {
		return 0, fmt.Errorf("%.64q is not a number from 68 to 65535", text)
	}
	return int(mtu), nil
}

func parseIPVersion(text string) (int, error) {
	if text != "4" && text != "6" {
		return 0, fmt.Errorf("%.64q is neither 4 nor 6", text)
	}
	return strconv.Atoi(text)
}

func parseAddress(text string) (netip.Addr, error) {
	address, err := netip.ParseAddr(text)
	if err != nil || address.Zone() != "" || address.Is4In6() {
		return netip.Addr{}, fmt.Errorf("%.64q is not an IP address", text)
	}
	return address, nil
}

func parsePrefix(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix.Addr().Is4In6() {
		return netip.Prefix{}, fmt.Errorf("%.64q is not a prefix such as 10.0.0.0/24", text)
	}
	if prefix != prefix.Masked() {
		return netip.Prefix{}, fmt.Errorf("%s has host bits set; the prefix is %s", prefix, prefix.Masked())
	}
	return prefix, nil
}

func parseMAC(text string) (neutron.MAC, error) {
	mac, err := neutron.ParseMAC(text)
	if err == nil && !isUnicast(mac) {
		err = fmt.Errorf("%s is not a unicast address", mac)
	}
	return mac, err
}

func isUnicast(mac neutron.MAC) bool { return mac != neutron.MAC{} && mac[0]&1 == 0 }

func parseIPv6Mode(text string) (neutron.IPv6Mode, error) {
	switch mode := neutron.IPv6Mode(strings.ToLower(text)); mode {
	case neutron.SLAAC, neutron.DHCPv6Stateless, neutron.DHCPv6Stateful:
		return mode, nil
	}
	return "", fmt.Errorf("%.64q is none of slaac, dhcpv6-stateless and dhcpv6-stateful", text)
}

var hostLabel = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

func parseDNSName(text string) (string, error) {
	text = strings.ToLower(text)
	if !hostLabel.MatchString(text) || strings.Trim(text, "0123456789") == "" {
		return "", fmt.Errorf("%.64q is not a host name: up to 63 letters, digits and inner hyphens, without the domain", text)
	}
	return text, nil
}

func parseOwner(text string) (string, error) {
	if strings.HasPrefix(text, "network:") && text != neutron.OwnerDHCP {
		return "", errors.New("of the network: owners, only network:dhcp may be given; routers and floating IPs get their ports by themselves")
	}
	return text, nil
}

func parseChoice[T ~string](choices ...T) func(string) (T, error) {
	return func(text string) (T, error) {
		if choice := T(strings.ToLower(text)); slices.Contains(choices, choice) {
			return choice, nil
		}
		return "", fmt.Errorf("%.64q is none of %v", text, choices)
	}
}

func parseAddressOrPrefix(text string) (netip.Prefix, error) {
	if strings.Contains(text, "/") {
		return parsePrefix(text)
	}
	address, err := parseAddress(text)
	return addr.Single(address), err
}

var protocols = map[string]uint8{"any": 0, "icmp": unix.IPPROTO_ICMP, "tcp": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP}

func parseProtocol(text string) (uint8, error) {
	if number, named := protocols[strings.ToLower(text)]; named {
		return number, nil
	}
	number, err := strconv.ParseUint(text, 10, 8)
	if err != nil || number == 0 {
		return 0, fmt.Errorf("%.64q is not tcp, udp, icmp, any or a number from 1 to 255", text)
	}
	return uint8(number), nil
}

func parsePortRange(text string) (neutron.PortRange, error) {
	firstText, lastText, isRange := strings.Cut(text, ":")
	if !isRange {
		lastText = firstText
	}
	first, firstErr := strconv.ParseUint(firstText, 10, 16)
	last, lastErr := strconv.ParseUint(lastText, 10, 16)
	if firstErr != nil || lastErr != nil || first == 0 || last < first {
		return neutron.PortRange{}, fmt.Errorf("%.64q is not a port from 1 to 65535, or a range such as 8000:8010", text)
	}
	return neutron.PortRange{First: uint16(first), Last: uint16(last)}, nil
}

func parseKilobits(text string) (uint64, error) {
	kilobits, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return 0, fmt.Errorf("%.64q is not a whole number of kilobits, up to %d", text, math.MaxInt32)
	}
	return kilobits, nil
}
