package dhcp

import (
	"errors"
	"fmt"
	"log/slog"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"

	"netagent/pkg/dhcp/dnsmasq"
	"netagent/pkg/guest"
	"netagent/pkg/guest/dns"
	"netagent/pkg/guest/model"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// Options are what an Agent or a Distributed works with.
type Options struct {
	// Server describes the networks, and holds this host's DHCP ports.
	Server neutron.DHCPServer
	// Ports finds DHCP ports that changed hands. With it, the agent looks for networks that were moved without a
	// notice. It is nil for a server that never moves one.
	Ports neutron.MetadataServer
	// Host makes the namespaces and plugs the ports. The caller runs it.
	Host *netutil.Host
	// HostName is Neutron's name for this host.
	HostName string
	// Store holds saved state, and writes dnsmasq's files.
	Store *state.Store
	// Metadata may be nil, and then no network gets a metadata listener. The caller runs it.
	Metadata *metadata.Service
	Logger   *slog.Logger
	// RoutersSynced, unless nil, is closed once the L3 role no longer needs the server's time. Until then, ports
	// that are ACTIVE already are not reported ready.
	RoutersSynced <-chan struct{}
	Settings
}

// Driver names the back end that answers DHCP and DNS.
type Driver string

const (
	// Dnsmasq runs one dnsmasq for each network.
	Dnsmasq Driver = "dnsmasq"
	// Native answers in process.
	Native Driver = "native"
)

// InfiniteLease is the LeaseDuration that dhcp_lease_duration spells -1.
const InfiniteLease = -1 * time.Second

// Settings are the operator's choices. Each comment gives the stock agent's name.
type Settings struct {
	// Driver is dhcp_driver.
	Driver Driver
	// StatePath is state_path. ConfDir is dhcp_confs, and PIDDir is external_pids. All are absolute.
	StatePath, ConfDir, PIDDir string

	// Domain is dns_domain. Empty means none.
	Domain string
	// LeaseDuration is dhcp_lease_duration: a positive time, or InfiniteLease.
	LeaseDuration time.Duration
	// RenewalTime is dhcp_renewal_time, and RebindingTime is dhcp_rebinding_time.
	RenewalTime, RebindingTime time.Duration
	// BroadcastReply is dhcp_broadcast_reply.
	BroadcastReply bool

	// IsolatedMetadata is enable_isolated_metadata, ForceMetadata is force_metadata, and MetadataNetwork is
	// enable_metadata_network.
	IsolatedMetadata, ForceMetadata, MetadataNetwork bool
	// MetadataRateLimit is [metadata_rate_limiting].
	MetadataRateLimit guest.MetadataRateLimit
	// MetadataTimeouts is [metadata_haproxy].
	MetadataTimeouts guest.MetadataTimeouts

	// DNSServers is dnsmasq_dns_servers, in the syntax of dnsmasq's --server. The native back end takes
	// [/DOMAIN/][ADDRESS[#PORT]].
	DNSServers []string
	// LocalResolver is dnsmasq_local_resolv.
	LocalResolver bool
	// DnsmasqTXTRecord is dnsmasq_txt_record. The native back end ignores all the settings that are named for dnsmasq.
	DnsmasqTXTRecord string
	// DnsmasqConfigFile is dnsmasq_config_file, and DnsmasqLogDir is dnsmasq_base_log_dir.
	DnsmasqConfigFile, DnsmasqLogDir string
	// DnsmasqLeaseMax is dnsmasq_lease_max.
	DnsmasqLeaseMax int
	// DnsmasqAddr6List is dnsmasq_enable_addr6_list.
	DnsmasqAddr6List bool
	// DnsmasqReloadInterval is bulk_reload_interval: the least time between two reloads of one dnsmasq.
	DnsmasqReloadInterval time.Duration

	// Workers is num_sync_threads: how many networks a full sync works on at once.
	Workers int
	// ResyncInterval is resync_interval: the pause before a failed full sync is tried again.
	ResyncInterval time.Duration
}

// Check returns an error for settings that cannot work on this host, and a warning for each that has no effect.
// Agent.Run does the same, and logs the warnings.
func (s Settings) Check() (warnings []string, err error) {
	if s.LeaseDuration < 0 && s.LeaseDuration != InfiniteLease {
		return nil, fmt.Errorf("dhcp_lease_duration is %v: give a positive time, or -1 for ever", s.LeaseDuration)
	}
	switch s.Driver {
	case Dnsmasq:
		return s.checkDnsmasq()
	case Native:
		return s.checkNative()
	}
	return nil, fmt.Errorf("dhcp_driver is %q: give dnsmasq or native", s.Driver)
}

func (s Settings) checkDnsmasq() (warnings []string, err error) {
	if _, lookErr := exec.LookPath("dnsmasq"); lookErr != nil {
		err = fmt.Errorf("dhcp_driver is dnsmasq: install it, or set dhcp_driver = native: %w", lookErr)
	}
	if _, readErr := dnsmasqSettingsIn(s.DnsmasqConfigFile); readErr != nil {
		err = errors.Join(err, readErr)
	} else {
		var checkErr error
		warnings, checkErr = dnsmasq.CheckConfigFile(s.DnsmasqConfigFile)
		err = errors.Join(err, checkErr)
	}
	if _, lookErr := exec.LookPath("dhcp_release"); lookErr != nil {
		warnings = append(warnings, "dhcp_release is not installed: dnsmasq is restarted to end the lease of a port that went")
	}
	return warnings, err
}

func (s Settings) checkNative() (warnings []string, err error) {
	const ignored = "%s has no effect with dhcp_driver = native"
	if names, err := dnsmasqSettingsIn(s.DnsmasqConfigFile); err != nil {
		warnings = append(warnings, fmt.Sprintf(ignored+", and cannot be read: %v", "dnsmasq_config_file", err))
	} else if len(names) > 0 {
		warnings = append(warnings, fmt.Sprintf(ignored+": %s sets %s",
			"dnsmasq_config_file", s.DnsmasqConfigFile, strings.Join(names, ", ")))
	}
	if s.DnsmasqLogDir != "" {
		warnings = append(warnings, fmt.Sprintf(ignored, "dnsmasq_base_log_dir"))
	}
	if s.DnsmasqTXTRecord != "" {
		warnings = append(warnings, fmt.Sprintf(ignored, "dnsmasq_txt_record"))
	}
	_, err = s.upstreams()
	return warnings, err
}

// dnsmasqSettingsIn names the settings of a dnsmasq configuration file. Their values may be secret.
func dnsmasqSettingsIn(path string) (names []string, err error) {
	text, err := dnsmasq.ReadConfigFile(path)
	if err != nil {
		return nil, err
	}
	text, _ = unicode.UTF8BOM.NewDecoder().Bytes(text)
	for line := range strings.Lines(string(text)) {
		name, _, _ := strings.Cut(line, "=")
		name = strings.TrimSpace(name)
		if name != "" && name[0] != '#' {
			names = append(names, name)
		}
	}
	return names, nil
}

func (s Settings) upstreams() (upstreams []dns.Upstream, err error) {
	for _, text := range s.DNSServers {
		upstream, err := dns.ParseUpstream(text)
		if err != nil {
			return nil, fmt.Errorf("dnsmasq_dns_servers, with dhcp_driver = native: %w", err)
		}
		upstreams = append(upstreams, upstream)
	}
	return upstreams, nil
}

func (s Settings) forDnsmasq() dnsmasq.Settings {
	return dnsmasq.Settings{
		Domain: s.Domain, DNSServers: s.DNSServers, LocalResolver: s.LocalResolver,
		TXTRecord: s.DnsmasqTXTRecord, ConfigFile: s.DnsmasqConfigFile, LogDir: s.DnsmasqLogDir,
		LeaseMax: s.DnsmasqLeaseMax, Addr6List: s.DnsmasqAddr6List,
	}
}

func (s Settings) forModel() model.Settings {
	return model.Settings{
		Domain: s.Domain, LeaseDuration: s.LeaseDuration, RenewalTime: s.RenewalTime, RebindingTime: s.RebindingTime,
		BroadcastReply: s.BroadcastReply,
		ForceMetadata:  s.ForceMetadata, IsolatedMetadata: s.IsolatedMetadata, MetadataNetwork: s.MetadataNetwork,
	}
}
