// Package dnsmasq is the DHCP back end that runs one dnsmasq for each network, with the stock agent's files and
// command line, so that either agent can take the other's processes over.
package dnsmasq

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"netagent/pkg/guest/model"
	"netagent/pkg/netutil/spec"
)

// The files in an instance's folder.
const (
	hostFile   = "host"
	namesFile  = "addn_hosts"
	optsFile   = "opts"
	leasesFile = "leases"
	pidFile    = "pid"
	// serversFile is ours alone. It keeps questions about the ports' names in localDomain from going upstream, which a
	// network without a router cannot reach.
	serversFile = "servers"
)

const serversFlag = "--servers-file="

// Settings are those that only dnsmasq's command line and files depend on.
type Settings struct {
	// Domain is dns_domain as the operator wrote it, which is how a stock agent's command line has it.
	Domain        string
	DNSServers    []string
	LocalResolver bool
	// ResolvFile, if set, takes the place of /etc/resolv.conf.
	ResolvFile string
	TXTRecord  string
	ConfigFile string
	LogDir     string
	LeaseMax   int
	Addr6List  bool
}

// Instance is what one dnsmasq should serve.
type Instance struct {
	Namespace spec.Namespace
	// Devices names the device of each local subnet.
	Devices map[netip.Prefix]string
	Folder  string
	MTU     int
	Network *model.Network
}

func (i Instance) path(name string) string { return filepath.Join(i.Folder, name) }

// deviceFor is empty for an address that is leased through a relay.
func (i Instance) deviceFor(address netip.Addr) string {
	for subnet, device := range i.Devices {
		if subnet.Contains(address) {
			return device
		}
	}
	return ""
}

func (s Settings) logFolder(instance Instance) string {
	return filepath.Join(s.LogDir, string(instance.Network.ID))
}

func (s Settings) commandLine(instance Instance) []string {
	argv := []string{"dnsmasq", "--no-hosts"}
	add := func(when bool, format string, args ...any) {
		if when {
			argv = append(argv, fmt.Sprintf(format, args...))
		}
	}
	add(len(s.DNSServers) > 0 || !s.LocalResolver, "--no-resolv")
	add(len(s.DNSServers) == 0 && s.LocalResolver && s.ResolvFile != "", "--resolv-file=%s", s.ResolvFile)
	argv = append(argv,
		"--pid-file="+instance.path(pidFile),
		"--dhcp-hostsfile="+instance.path(hostFile),
		"--addn-hosts="+instance.path(namesFile),
		"--dhcp-optsfile="+instance.path(optsFile),
		"--dhcp-leasefile="+instance.path(leasesFile),
		"--dhcp-match=set:"+model.TagIPXE+",175",
		"--dhcp-userclass=set:"+model.TagIPXE6+",iPXE",
		"--local-service",
		"--bind-dynamic")
	argv = append(argv, smallReplyFlags...)

	settings := instance.Network.Settings
	leases := 0
	for _, subnet := range instance.Network.Subnets {
		if subnet.Served() {
			argv = append(argv, rangeFlag(subnet, settings.LeaseDuration))
			leases += 1 << min(subnet.CIDR.Addr().BitLen()-subnet.CIDR.Bits(), 30)
			leases = min(leases, s.LeaseMax)
		}
	}
	add(instance.MTU > 0, "--dhcp-option-force=option:mtu,%d", instance.MTU)
	add(true, "--dhcp-lease-max=%d", leases)
	add(settings.RenewalTime > 0, "--dhcp-option-force=option:T1,%ds", settings.RenewalTime/time.Second)
	add(settings.RebindingTime > 0, "--dhcp-option-force=option:T2,%ds", settings.RebindingTime/time.Second)
	argv = append(argv, confFlag+cmp.Or(s.ConfigFile, os.DevNull))
	for _, server := range s.DNSServers {
		argv = append(argv, "--server="+server)
	}
	add(settings.Domain != "", "--domain=%s", s.Domain)
	add(settings.BroadcastReply, "--dhcp-broadcast")
	add(s.TXTRecord != "", "--txt-record=%s", s.TXTRecord)
	if s.LogDir != "" {
		argv = append(argv, "--log-queries", "--log-dhcp", "--log-facility="+filepath.Join(s.logFolder(instance), "dhcp_dns_log"))
	}
	// dnsmasq takes one such file only, and the operator's comes first.
	config, _ := ReadConfigFile(s.ConfigFile)
	add(!setsServersFile.Match(config), "%s%s", serversFlag, instance.path(serversFile))
	return argv
}

var setsServersFile = regexp.MustCompile(`(?m)^\s*servers-file\b`)

func rangeFlag(subnet model.Subnet, duration time.Duration) string {
	lease := "infinite"
	if duration >= 0 {
		lease = fmt.Sprintf("%ds", duration/time.Second)
	}
	size := fmt.Sprint(subnet.CIDR.Bits())
	if subnet.CIDR.Addr().Is4() {
		size = netip.AddrFrom4([4]byte(net.CIDRMask(subnet.CIDR.Bits(), 32))).String()
	}
	return fmt.Sprintf("--dhcp-range=set:subnet-%s,%s,static,%s,%s", subnet.ID, subnet.CIDR.Addr(), size, lease)
}

// equivalent ignores the program's path, the order of all flags but the upstream servers, whether the configuration
// file is read from its copy, and how a stock agent's command line differs: by an empty argument, and by lacking the
// servers file and the flags for small replies. It also ignores the flag that a wrapper adds to keep dnsmasq from forking.
func (s Settings) equivalent(a, b []string) bool { return slices.Equal(s.canonical(a), s.canonical(b)) }

func (s Settings) canonical(argv []string) []string {
	flags := slices.DeleteFunc(slices.Clone(argv[min(1, len(argv)):]), func(flag string) bool {
		return flag == "" || flag == "-k" || flag == "--keep-in-foreground" || strings.HasPrefix(flag, serversFlag) || slices.Contains(smallReplyFlags, flag)
	})
	if at := slices.Index(flags, confFlag+s.configCopy()); at >= 0 {
		flags[at] = confFlag + s.ConfigFile
	}
	key := func(flag string) string {
		if strings.HasPrefix(flag, "--server=") {
			return "--server="
		}
		return flag
	}
	slices.SortStableFunc(flags, func(a, b string) int { return cmp.Compare(key(a), key(b)) })
	return flags
}
