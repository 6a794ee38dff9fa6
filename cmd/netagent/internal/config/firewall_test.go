package config

import (
	"strings"
	"testing"
)

func TestAFirewallThatWouldNotBeEnforcedIsNamed(t *testing.T) {
	const named = "[agent]\nextensions = fwaas_v2\n"
	for _, test := range []struct {
		text, want string
		severity   Severity
	}{
		{text: named + "[fwaas]\nenabled = True\ndriver = iptables_v2"},
		{text: named + "[fwaas]\nenabled = true\ndriver = " + iptablesDrivers[2]},
		{text: "[fwaas]\ndriver = left.over.Driver"},
		{named, "although [agent] extensions has fwaas_v2", Warning},
		{"[fwaas]\nenabled = true", "lacks fwaas_v2", Warning},
		{named + "[fwaas]\nenabled = true\ndriver = vendor.Driver", "iptables_v2 only", Fatal},
	} {
		diagnostics := load(t, source(t, L3, test.text)).Diagnostics
		if test.want == "" && len(diagnostics) == 0 {
			continue
		}
		if len(diagnostics) != 1 || test.want == "" || diagnostics[0].Severity != test.severity || !strings.Contains(diagnostics[0].String(), test.want) {
			t.Errorf("%q gives %v, want %q", test.text, diagnostics, test.want)
		}
	}
}
