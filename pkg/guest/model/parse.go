package model

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"netagent/pkg/neutron"
)

// The looks by which dnsmasq guesses a value's type, in the order in which it tries them.
var (
	looksHex        = regexp.MustCompile(`^[0-9a-fA-F]*(:[0-9a-fA-F]*)+$`)
	looksNumber     = regexp.MustCompile(`^(-?[0-9]+)([bsi]?)$`)
	looksAddresses4 = regexp.MustCompile(`^[0-9., ]*[0-9][0-9.,/ ]*$`)
	looksAddresses6 = regexp.MustCompile(`^[0-9a-fA-F.,\[\] ]*:[0-9a-fA-F:.,\[\] ]*$`)
	looksDuration   = regexp.MustCompile(`^([0-9]{1,10})([smhdwSMHDW]?)$`)
)

var secondsIn = map[string]uint64{"": 1, "s": 1, "m": 60, "h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}

// words is a value with its quotes and comment removed.
type words struct {
	whole string
	// fields is whole, split at the commas outside quotes, and trimmed.
	fields []string
	// quoted values are text, whatever they look like.
	quoted bool
}

func splitWords(text string) (words, error) {
	var (
		result words
		whole  []byte
		// field is where the current field starts in whole, and solid where it ends without its trailing spaces.
		field, solid int
		inQuotes     bool
	)
	endField := func() { result.fields = append(result.fields, string(whole[field:max(field, solid)])) }
scan:
	for i := 0; i < len(text); i++ {
		c := text[i]
		switch {
		case c == '"':
			inQuotes = !inQuotes
			result.quoted = true
		case !inQuotes && strings.IndexByte(" \t\r\v\f", c) >= 0:
			if field == len(whole) {
				if field == 0 {
					continue
				}
				field++
			}
			whole = append(whole, ' ')
		case c < ' ' || c == 0x7f:
			return words{}, errors.New("its value holds a control character")
		case !inQuotes && c == '#' && i > 0 && (text[i-1] == ' ' || text[i-1] == '\t'):
			break scan
		case !inQuotes && c == ',':
			endField()
			whole = append(whole, c)
			field, solid = len(whole), len(whole)
		default:
			if inQuotes && c == '\\' && i+1 < len(text) {
				if at := strings.IndexByte(`"\tnbre`, text[i+1]); at >= 0 {
					c = "\"\\\t\n\b\r\x1b"[at]
					i++
				}
			}
			whole = append(whole, c)
			solid = len(whole)
		}
	}
	if inQuotes {
		return words{}, errors.New("its value lacks a closing quote")
	}
	endField()
	result.whole = string(whole[:solid])
	return result, nil
}

func parseValue(text string, option knownOption, ipv6 bool) (value, error) {
	given, err := splitWords(text)
	if err != nil {
		return value{}, err
	}
	if given.whole == "" {
		// dnsmasq reads these without a check, and crashes if they are empty.
		needed := []uint16{CodeTFTPServer, CodeBootFile, CodeNextServer}
		if option.shape == duration || !ipv6 && slices.Contains(needed, option.code) {
			return value{}, errors.New("it needs a value")
		}
		return value{}, nil
	}
	switch option.shape {
	case addressList:
		return parseAddresses(given.fields, ipv6)
	case plainText:
		return textValue(given.whole), nil
	case nameList:
		names, err := parseNames(given.fields)
		if ipv6 {
			return namesValue(names, nil), err
		}
		return compressedNamesValue(names), err
	case textList:
		if slices.Contains(given.fields, "") {
			return value{}, errors.New("its list has an empty item")
		}
		return textListValue(given.fields), nil
	case duration:
		return parseDuration(given.whole)
	default:
		return guessValue(given, option, ipv6)
	}
}

func guessValue(given words, option knownOption, ipv6 bool) (value, error) {
	looks := func(pattern *regexp.Regexp) bool { return !given.quoted && pattern.MatchString(given.whole) }
	sip, ntp := !ipv6 && option.code == codeSIPServer, ipv6 && option.code == codeNTPServer6
	switch {
	case looks(looksHex):
		data, err := parseHex(given.whole)
		if err != nil && ipv6 {
			return parseAddresses(given.fields, ipv6)
		}
		return hexValue(data), err
	case looks(looksNumber) && !ntp:
		return parseNumber(given.whole, option.shape)
	case option.shape != guessed:
		return value{}, fmt.Errorf("%.32q is not a number without quotes", given.whole)
	case !ipv6 && looks(looksAddresses4) && strings.Contains(given.whole, "/") && !sip:
		return parseRoutes(given.fields)
	case !ipv6 && looks(looksAddresses4), ipv6 && looks(looksAddresses6):
		addresses, err := parseAddresses(given.fields, ipv6)
		if sip {
			addresses = addresses.withEncodingByte(1)
		}
		return addresses, err
	case sip:
		names, err := parseNames(given.fields)
		return compressedNamesValue(names).withEncodingByte(0), err
	case ntp:
		names, err := parseNames(given.fields)
		return namesValue(names, func(wire []byte, length int) []byte { return append(wire, 0, ntpName, 0, byte(length)) }), err
	}
	return textValue(given.whole), nil
}

func parseHex(text string) ([]byte, error) {
	var data []byte
	for pair := range strings.SplitSeq(text, ":") {
		number, err := strconv.ParseUint(pair, 16, 8)
		if err != nil || len(pair) > 2 {
			return nil, fmt.Errorf("%.16q is not a byte in hex", pair)
		}
		data = append(data, byte(number))
	}
	return data, nil
}

func parseNumber(text string, expected shape) (value, error) {
	parts := looksNumber.FindStringSubmatch(text)
	number, err := strconv.ParseInt(parts[1], 10, 64)
	size := 4
	switch suffix := parts[2]; {
	case suffix == "b", suffix == "" && (expected == oneByte || expected == guessed && number>>8 == 0):
		size = 1
	case suffix == "s", suffix == "" && (expected == twoBytes || expected == guessed && number>>16 == 0):
		size = 2
	}
	if err != nil || number >= 1<<(8*size) || number < -1<<(8*size-1) {
		return value{}, fmt.Errorf("%.32s does not fit in %d bits", parts[1], 8*size)
	}
	return numberValue(number, size), nil
}

func parseDuration(text string) (value, error) {
	if parts := looksDuration.FindStringSubmatch(text); parts != nil {
		count, _ := strconv.ParseUint(parts[1], 10, 64)
		if seconds := count * secondsIn[strings.ToLower(parts[2])]; seconds <= math.MaxUint32 {
			return secondsValue(uint32(seconds)), nil
		}
	}
	return value{}, fmt.Errorf("%.32q is not a time such as 90, 45m or 2h", text)
}

func parseAddresses(fields []string, ipv6 bool) (value, error) {
	addresses := make([]netip.Addr, len(fields))
	for i, field := range fields {
		if ipv6 {
			field = strings.TrimSuffix(strings.TrimPrefix(field, "["), "]")
		}
		address, err := netip.ParseAddr(field)
		if err != nil || address.Is6() != ipv6 || address.Zone() != "" {
			return value{}, fmt.Errorf("%.48q is not an address of the option's family", field)
		}
		addresses[i] = address
	}
	return addressesValue(addresses), nil
}

func parseRoutes(fields []string) (value, error) {
	if len(fields)%2 != 0 {
		return value{}, errors.New("routes are pairs of a prefix and a next hop")
	}
	var routes []neutron.Route
	for pair := range slices.Chunk(fields, 2) {
		destination, err := netip.ParsePrefix(pair[0])
		if err != nil {
			return value{}, fmt.Errorf("%.48q is not a prefix", pair[0])
		}
		nextHop, err := netip.ParseAddr(pair[1])
		if err != nil {
			return value{}, fmt.Errorf("%.48q is not a next hop", pair[1])
		}
		routes = append(routes, neutron.Route{Destination: destination, NextHop: nextHop})
	}
	return routesValue(routes), nil
}

func parseNames(fields []string) ([]string, error) {
	names := make([]string, len(fields))
	for i, field := range fields {
		names[i] = canonicalName(field)
		if !validName(names[i]) {
			return nil, fmt.Errorf("%.64q is not a domain name", field)
		}
	}
	return names, nil
}
