package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestVPNSettings(t *testing.T) {
	const drivers = "[agent]\nextensions = vpnaas\n[vpnagent]\nvpn_device_driver = neutron_vpnaas.services.vpn.device_drivers."
	vpn := accepted(t, load(t, source(t, "", "state_path = /state"))).Of(L3).ExtensionSettings.VPNaaS
	equal(t, "the default driver is Libreswan", vpn.Libreswan, true)
	equal(t, "the default folder", vpn.ConfigBaseDir, "/state/ipsec")

	loaded := accepted(t, load(t, source(t, L3, drivers+"strongswan_ipsec.StrongSwanDriver\n"+
		"[strongswan]\nipsec_config_template = /mine\n[pluto]\nrestart_check_config = true\n[ipsec]\nenable_detailed_logging = true")))
	equal(t, "the driver is Libreswan", loaded.Of(L3).ExtensionSettings.VPNaaS.Libreswan, false)
	for _, key := range []string{"ipsec_config_template", "restart_check_config", "enable_detailed_logging"} {
		equal(t, key+" is named", strings.Contains(fmt.Sprint(loaded.Diagnostics), key), true)
	}

	if err := load(t, source(t, L3, drivers+"vyatta_ipsec.VyattaIPSecDriver")).Err(); !strings.Contains(fmt.Sprint(err), "vpn_device_driver") {
		t.Errorf("a vendor's driver gives %v", err)
	}
}
