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
	"netagent/pkg/guest/monitor"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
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
	// Guests answers native and distributed DHCP, and Metadata opens the networks' listeners. The caller runs both.
	Guests   *monitor.Monitor
	Metadata *metadata.Service
	Logger   *slog.Logger
	// Names, if set, is told of each network.
	Names *reconcile.Names
	// RoutersSynced is closed once the L3 role no longer needs the server's time. Until then, ports that are ACTIVE
	// already are not reported ready.
	RoutersSynced <-chan struct{}
	Settings
}

// Driver names the back end that answers DHCP and DNS.
type Driver string

const (
	// Dnsmasq runs one dnsmasq for each network.
	Dnsmasq Driver = "dnsmasq"
	// Native answers in the guest-services process.
	Native Driver = "native"
)

// GuestSettings are those that shape the answers to guests.
type GuestSettings = model.Settings

// Settings are the operator's choices. Each comment gives the stock agent's name.
type Settings struct {
	// Driver is dhcp_driver.
	Driver Driver
	// ConfDir is dhcp_confs, and PIDDir is external_pids. Both are absolute.
	ConfDir, PIDDir string

	GuestSettings
	// MetadataRateLimit is [metadata_rate_limiting].
	MetadataRateLimit guest.MetadataRateLimit
	// MetadataTimeouts is [metadata_haproxy].
	MetadataTimeouts guest.MetadataTimeouts

	// Dnsmasq holds the dnsmasq_ keys, and takes its Domain from above. The native back end heeds only LocalResolver
	// and DNSServers, each of which must then be [/DOMAIN/][ADDRESS[#PORT]].
	Dnsmasq dnsmasq.Settings
	// BulkReloadInterval is bulk_reload_interval: the least time between two reloads of one dnsmasq.
	BulkReloadInterval time.Duration

	// Workers is num_sync_threads: how many networks a full sync works on at once.
	Workers int
	// ResyncInterval is resync_interval: the pause before a failed full sync is tried again.
	ResyncInterval time.Duration
}

// Check returns an error for settings that cannot work on this host, and a warning for each that has no effect.
// Agent.Run does the same, and logs the warnings.
func (s Settings) Check() (warnings []string, err error) {
	if s.Driver == Native {
		return s.checkNative()
	}
	return s.checkDnsmasq()
}

func (s Settings) checkDnsmasq() (warnings []string, err error) {
	if _, lookErr := exec.LookPath("dnsmasq"); lookErr != nil {
		err = fmt.Errorf("dhcp_driver is dnsmasq: install it, or set dhcp_driver = native: %w", lookErr)
	}
	warnings, configErr := dnsmasq.CheckConfigFile(s.Dnsmasq.ConfigFile)
	if _, lookErr := exec.LookPath("dhcp_release"); lookErr != nil {
		warnings = append(warnings, "dhcp_release is not installed: dnsmasq is restarted to end the lease of a port that went")
	}
	return warnings, errors.Join(err, configErr)
}

func (s Settings) checkNative() (warnings []string, err error) {
	const ignored = "%s has no effect with dhcp_driver = native"
	if names, err := dnsmasqSettingsIn(s.Dnsmasq.ConfigFile); err != nil {
		warnings = append(warnings, fmt.Sprintf(ignored+", and cannot be read: %v", "dnsmasq_config_file", err))
	} else if len(names) > 0 {
		warnings = append(warnings, fmt.Sprintf(ignored+": %s sets %s",
			"dnsmasq_config_file", s.Dnsmasq.ConfigFile, strings.Join(names, ", ")))
	}
	if s.Dnsmasq.LogDir != "" {
		warnings = append(warnings, fmt.Sprintf(ignored, "dnsmasq_base_log_dir"))
	}
	if s.Dnsmasq.TXTRecord != "" {
		warnings = append(warnings, fmt.Sprintf(ignored, "dnsmasq_txt_record"))
	}
	for _, text := range s.Dnsmasq.DNSServers {
		if _, err := dns.ParseUpstream(text); err != nil {
			return warnings, fmt.Errorf("dnsmasq_dns_servers, with dhcp_driver = native: %w", err)
		}
	}
	return warnings, nil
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
