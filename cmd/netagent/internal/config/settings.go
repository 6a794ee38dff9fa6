package config

import (
	"cmp"
	"path/filepath"
	"slices"
	"time"

	"netagent/pkg/control"
	"netagent/pkg/dhcp"
	"netagent/pkg/guest"
	"netagent/pkg/l3"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron/rpc"
	"netagent/pkg/rpcclient"
)

// StandaloneStatePath is the default state_path with a topology file. It is not Neutron's, so that a trial cannot
// disturb the stock agents' files.
const StandaloneStatePath = "/var/lib/netagent"

// HARunPath holds the files of keepalived and conntrackd.
const HARunPath = control.RunDirectory + "/ha"

// Settings is one role's view. Where a package has a type for its settings, that type is filled in directly,
// and completely: no package has defaults of its own.
type Settings struct {
	Host, StatePath string
	MetricsAddress  string
	Log             Log
	Broker          rpcclient.Options
	Report          rpc.AgentOptions
	Interface       netutil.Options

	L3                l3.Options
	Extensions        []string
	ExtensionSettings all.Settings
	MetadataProxy     bool
	// Guests has the routers' part. The daemon adds that of the other roles.
	Guests guest.Settings

	DHCP            dhcp.Settings
	DistributedDHCP bool

	Nova             metadata.Nova
	MetadataSocket   metadata.Socket
	RateLimit        guest.MetadataRateLimit
	MetadataTimeouts guest.MetadataTimeouts

	// These are as they were written; complete turns them into the fields above.
	externalPIDs, novaProtocol       string
	enableINATENAT, rateLimitEnabled bool
	limitedVersions                  []int
	firewallDriver                   string
	vpnDrivers                       []string
}

// Log says where a role's log goes.
type Log struct {
	File, Directory     string
	Debug, JSON, Stderr bool
	// Format is auto, netagent or oslo.
	Format       string
	ConfigAppend string
	// Program is the stock agent's name, if netagent runs under one.
	Program string
}

// InOsloFormat reports whether lines are to look like the stock agents'.
func (l Log) InOsloFormat() bool { return l.Format == "oslo" || l.Format == "auto" && l.Program != "" }

// Path returns the file that oslo.log would write, or nothing if the log goes to standard error alone.
func (l Log) Path() string {
	if l.Directory == "" || filepath.IsAbs(l.File) {
		return l.File
	}
	return filepath.Join(l.Directory, cmp.Or(l.File, cmp.Or(l.Program, "netagent")+".log"))
}

// complete sets the fields that no option sets directly.
func (s *Settings) complete(standalone bool) {
	if standalone {
		s.Interface = netutil.Options{Driver: netutil.OwnBridges}
	}
	s.Nova.HTTPS = s.novaProtocol == "https"
	s.RateLimit.IPv4 = s.rateLimitEnabled && slices.Contains(s.limitedVersions, 4)
	s.RateLimit.IPv6 = s.rateLimitEnabled && slices.Contains(s.limitedVersions, 6)

	s.L3.ExternalPIDs = s.externalPIDs
	s.L3.MetadataRateLimit = s.RateLimit
	s.L3.MetadataTimeouts = s.MetadataTimeouts
	if s.enableINATENAT && s.L3.Mode == l3.DVR {
		s.L3.Mode = l3.DVRNoExternal
	}
	s.completeVPN()
	s.L3.HA.RunPath = HARunPath
	// Twice within the 120 s for which the kernel keeps an idle UDP stream.
	s.L3.HA.ResendInterval = 50 * time.Second
	s.ExtensionSettings.FWaaSLog.SyslogSocket = "/dev/log"

	s.DHCP.PIDDir = s.externalPIDs
	s.DHCP.MetadataRateLimit = s.RateLimit
	s.DHCP.MetadataTimeouts = s.MetadataTimeouts
	s.DHCP.ResyncInterval = cmp.Or(s.DHCP.ResyncInterval, resyncSeconds*time.Second)
}
