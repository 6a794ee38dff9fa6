package model

import (
	"errors"
	"slices"
	"strconv"
	"strings"
)

// The option codes that the model or a server treats in a way of their own.
const (
	CodeRouter          = 3
	CodeDNSServer       = 6
	CodeMTU             = 26
	CodeRenewalTime     = 58
	CodeRebindingTime   = 59
	CodeTFTPServer      = 66
	CodeBootFile        = 67
	CodeRoutes          = 121
	CodeRoutesMicrosoft = 249
	// CodeNextServer is dnsmasq's name for the header's siaddr. It is never sent as an option.
	CodeNextServer = 255

	CodeDNSServer6    = 23
	CodeDomainSearch6 = 24
	CodeRefreshTime6  = 32

	codeSIPServer  = 120
	codeNTPServer6 = 56
)

// The sub-options of DHCPv6's NTP option (RFC 5908).
const (
	ntpUnicast = iota + 1
	ntpMulticast
	ntpName
)

// shape is what dnsmasq expects of an option's value.
type shape uint8

const (
	// guessed values are hex, a number, addresses or text, by their looks. The three after it are hex or a number.
	guessed shape = iota
	oneByte
	twoBytes
	fourBytes
	addressList
	plainText
	nameList
	textList
	duration
)

type knownOption struct {
	code uint16
	// name is empty where dnsmasq takes only the number.
	name  string
	shape shape
}

var catalog4 = []knownOption{
	{1, "netmask", addressList}, {2, "time-offset", fourBytes}, {3, "router", addressList},
	{6, "dns-server", addressList}, {7, "log-server", addressList}, {9, "lpr-server", addressList},
	{12, "", plainText}, {13, "boot-file-size", twoBytes}, {15, "domain-name", plainText},
	{16, "swap-server", addressList}, {17, "root-path", plainText}, {18, "extension-path", plainText},
	{19, "ip-forward-enable", oneByte}, {20, "non-local-source-routing", oneByte}, {21, "policy-filter", addressList},
	{22, "max-datagram-reassembly", twoBytes}, {23, "default-ttl", oneByte}, {26, "mtu", twoBytes},
	{27, "all-subnets-local", oneByte}, {28, "", addressList}, {31, "router-discovery", oneByte},
	{32, "router-solicitation", addressList}, {33, "static-route", addressList}, {34, "trailer-encapsulation", oneByte},
	{35, "arp-timeout", fourBytes}, {36, "ethernet-encap", oneByte}, {37, "tcp-ttl", oneByte},
	{38, "tcp-keepalive", fourBytes}, {40, "nis-domain", plainText}, {41, "nis-server", addressList},
	{42, "ntp-server", addressList}, {44, "netbios-ns", addressList}, {45, "netbios-dd", addressList},
	{46, "netbios-nodetype", oneByte}, {47, "netbios-scope", guessed}, {48, "x-windows-fs", addressList},
	{49, "x-windows-dm", addressList}, {58, "T1", duration}, {59, "T2", duration}, {60, "vendor-class", guessed},
	{64, "nis+-domain", plainText}, {65, "nis+-server", addressList}, {66, "tftp-server", plainText},
	{67, "bootfile-name", plainText}, {68, "mobile-ip-home", addressList}, {69, "smtp-server", addressList},
	{70, "pop3-server", addressList}, {71, "nntp-server", addressList}, {74, "irc-server", addressList},
	{77, "user-class", guessed}, {80, "rapid-commit", guessed}, {93, "client-arch", twoBytes},
	{94, "client-interface-id", guessed}, {97, "client-machine-id", guessed}, {100, "posix-timezone", plainText},
	{101, "tzdb-timezone", plainText}, {108, "ipv6-only", fourBytes}, {114, "captive-portal", plainText},
	{119, "domain-search", nameList}, {120, "sip-server", guessed}, {121, "classless-static-route", guessed},
	{125, "vendor-id-encap", guessed}, {150, "tftp-server-address", addressList}, {255, "server-ip-address", addressList},
}

var catalog6 = []knownOption{
	{15, "", textList}, {16, "", textList}, {21, "sip-server-domain", nameList}, {22, "sip-server", addressList},
	{23, "dns-server", addressList}, {24, "domain-search", nameList}, {27, "nis-server", addressList},
	{28, "nis+-server", addressList}, {29, "nis-domain", nameList}, {30, "nis+-domain", nameList},
	{31, "sntp-server", addressList}, {32, "information-refresh-time", duration}, {41, "posix-timezone", plainText},
	{42, "tzdb-timezone", plainText}, {56, "ntp-server", guessed}, {59, "bootfile-url", plainText},
	{60, "bootfile-param", textList}, {103, "captive-portal", plainText},
}

// These carry the protocol itself. A second copy of one would make a reply malformed.
var (
	reserved4 = []uint16{0, 50, 51, 52, 53, 54, 55, 56, 57, 61, 81, 82, 91, 92, 118}
	reserved6 = []uint16{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 18, 19, 20, 25, 26, 39}
)

func findOption(name string, ipv6 bool) (knownOption, error) {
	catalog, reserved, bits := catalog4, reserved4, 8
	if ipv6 {
		catalog, reserved, bits = catalog6, reserved6, 16
	}
	number, err := strconv.ParseUint(name, 10, bits)
	code, numeric := uint16(number), err == nil
	if numeric && slices.Contains(reserved, code) {
		return knownOption{}, errors.New("only the server may set it")
	}
	for _, known := range catalog {
		if numeric && known.code == code || name != "" && strings.EqualFold(known.name, name) {
			return known, nil
		}
	}
	if !numeric {
		return knownOption{}, errors.New("no option has this name or number")
	}
	return knownOption{code: code}, nil
}
