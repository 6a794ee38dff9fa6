// Package strongswan runs one charon for a router, and makes it hold the router's site connections.
//
// All that charon holds is loaded over VICI, under names that are digests of their settings. So charon itself tells
// what is current, and nothing has to be saved. It runs below strongSwan's starter, with an empty ipsec.conf, because
// that is the process through which a stock agent takes it back.
package strongswan

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
)

// RoutingTable is where charon puts its routes, and the priority of its rule.
const RoutingTable = 220

// Settings are the same for every router of a host.
type Settings struct {
	// RunPath is a folder that only root can change.
	RunPath string
	// ConfigBaseDir has the stock agent's folder for each router.
	ConfigBaseDir string
	// ConfigArea is strongswan.d, or empty for the package's own.
	ConfigArea string
	// Libreswan is set if that is what the stock agent of this host runs.
	Libreswan bool
}

// installation is where a strongSwan package has put its files, and where its programs look for theirs.
type installation struct{ programs, configs, pids string }

var installations = []installation{
	{"/usr/lib/ipsec", "/etc", "/run"},                                // Debian and Ubuntu
	{"/usr/libexec/strongswan", "/etc/strongswan", "/run/strongswan"}, // Fedora and EPEL
	{"/usr/libexec/ipsec", "/etc", "/run"},                            // SUSE
}

func (i installation) program(name string) string { return filepath.Join(i.programs, name) }

func (s Settings) configArea(in installation) string {
	return cmp.Or(s.ConfigArea, filepath.Join(in.configs, "strongswan.d"))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (s Settings) find() (installation, error) {
	for _, in := range installations {
		if !exists(in.program("charon")) || !exists(in.program("starter")) {
			continue
		}
		if plugin := filepath.Join(s.configArea(in), "charon", "vici.conf"); !exists(plugin) {
			return in, fmt.Errorf("%s is missing: charon needs its vici plugin, which Debian has in strongswan-swanctl", plugin)
		}
		return in, nil
	}
	return installation{}, errors.New("strongSwan's charon and starter are not installed")
}

// Installed returns nil if a charon can be started.
func (s Settings) Installed() error {
	_, err := s.find()
	return err
}

// strongswanConf takes the operator's settings, apart from those that netagent relies on.
func (s Settings) strongswanConf(in installation) string {
	area := s.configArea(in)
	// Aggressive mode stays off for every connection whose policy does not ask for it. The resolve plugin would let a
	// tenant's peer write the host's resolv.conf.
	return fmt.Sprintf(`charon {
	load_modular = yes
	i_dont_care_about_security_and_use_aggressive_mode_psk = yes
	plugins {
		include %[1]s
	}
}
include %[2]s
charon {
	routing_table = %[3]d
	routing_table_prio = %[3]d
	plugins {
		resolve {
			load = no
		}
		stroke {
			secrets_file = %[4]s/%[5]s
			socket = unix://%[4]s/%[6]s
		}
		vici {
			load = yes
			socket = unix://%[4]s/%[7]s
		}
	}
}
`, strconv.Quote(filepath.Join(area, "charon", "*.conf")), strconv.Quote(filepath.Join(area, "*.conf")),
		RoutingTable, in.pids, secretsLink, strokeSocket, viciSocket)
}
