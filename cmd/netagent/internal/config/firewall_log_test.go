package config

import (
	"fmt"
	"strings"
	"testing"

	"netagent/pkg/l3/ext/fwaaslog"
)

const withFirewallLog = "[agent]\nextensions = fwaas_v2,fwaas_v2_log\n[fwaas]\nenabled = true\n[network_log]\n"

func TestTheFirewallLogTakesItsSettings(t *testing.T) {
	config := load(t, source(t, L3, withFirewallLog+"rate_limit = 10000\nlocal_output_log_base = /var/log/packets"))
	want := fwaaslog.Settings{RateLimit: 10000, BurstLimit: 25, File: "/var/log/packets", SyslogSocket: "/dev/log"}
	if got := config.Of(L3).ExtensionSettings.FWaaSLog; got != want || len(config.Diagnostics) > 0 {
		t.Errorf("got %+v, with %v", got, config.Diagnostics)
	}
}

func TestAFirewallLogThatCannotWorkIsNamed(t *testing.T) {
	for text, want := range map[string]string{
		withFirewallLog + "rate_limit = 10001":  `rate_limit = "10001": iptables takes at most 10000`,
		withFirewallLog + "burst_limit = 10001": `burst_limit = "10001": iptables takes at most 10000`,
		"[agent]\nextensions = fwaas_v2_log":    "logs nothing without fwaas_v2",
		"[network_log]\nrate_limit = 50000":     "[]",
	} {
		if got := fmt.Sprint(load(t, source(t, L3, text)).Diagnostics); !strings.Contains(got, want) {
			t.Errorf("%q gives %s, want %s", text, got, want)
		}
	}
}
