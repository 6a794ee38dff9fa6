package config

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"netagent/pkg/control"
)

// VPNRunPath holds the files of each router's charon.
const VPNRunPath = control.RunDirectory + "/vpn"

const (
	vpnAgent   = "vpnagent"
	ipsec      = "ipsec"
	strongSwan = "strongswan"
	libreswan  = "libreswan"
)

const plutoKeys = "restart_check_config shutdown_check_timeout shutdown_check_retries shutdown_check_back_off"

func (s *Settings) vpnOptions() []option {
	o, inIPsec := &s.ExtensionSettings.VPNaaS, section(ipsec, onlyL3, perRole)
	return []option{
		section(vpnAgent, onlyL3, perRole)("vpn_device_driver", "LibreSwanDriver", list(&s.vpnDrivers, parseClassName).orDefault(),
			"This is the stock agent's driver: a class name that ends in `StrongSwanDriver`, `LibreSwanDriver` or `OpenSwanDriver`. "+
				"netagent runs strongSwan [for all three](vpn.md#switch-a-host)."),
		inIPsec("config_base_dir", "$state_path/ipsec", path(&o.ConfigBaseDir), "This directory holds the VPN files that are shared with the stock agent."),
		inIPsec("ipsec_status_check_interval", "60", seconds(&o.CheckInterval, 1, maxSeconds),
			"Compare VPNs with the server every so many seconds. Statuses are reported at once, whatever this is."),
		section(strongSwan, onlyL3, perRole)("default_config_area", "", bind(&o.ConfigArea, parseConfigArea),
			"charon takes its plugins and settings from this directory. If it is empty, the package's own `strongswan.d` is used."),
	}
}

func parseClassName(text string) (string, error) { return text[strings.LastIndex(text, ".")+1:], nil }

func parseConfigArea(text string) (string, error) {
	if text != "" && !filepath.IsAbs(text) {
		return "", errors.New("must be an absolute path")
	}
	return text, nil
}

func (s *Settings) completeVPN() {
	s.ExtensionSettings.VPNaaS.RunPath = VPNRunPath
	s.ExtensionSettings.VPNaaS.Libreswan = !slices.ContainsFunc(s.vpnDrivers, isStrongSwanDriver)
}

// isStrongSwanDriver also knows FedoraStrongSwanDriver, which older releases have.
func isStrongSwanDriver(class string) bool { return strings.HasSuffix(class, "StrongSwanDriver") }

func (c *Config) checkVPN() {
	s := c.settings[L3]
	foreign := func(class string) bool {
		return !isStrongSwanDriver(class) && class != "LibreSwanDriver" && class != "OpenSwanDriver"
	}
	if slices.Contains(s.Extensions, "vpnaas") && slices.ContainsFunc(s.vpnDrivers, foreign) {
		driver := c.views[L3].entries[name{vpnAgent, "vpn_device_driver"}]
		c.report(driver.diagnostic(Fatal, "netagent stands in for StrongSwanDriver, LibreSwanDriver and OpenSwanDriver only"))
	}
}
