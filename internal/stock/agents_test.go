package stock

import (
	"slices"
	"testing"

	"netagent/internal/config"
)

func TestOnlyAnAgentsCommandLineCounts(t *testing.T) {
	for commandLine, want := range map[string]Agent{
		"/usr/bin/python3\x00-s\x00/usr/bin/neutron-l3-agent\x00--config-file\x00/a b\x00": {Role: config.L3, arguments: []string{"--config-file", "/a b"}},
		"neutron-dhcp-agent (python3 /usr/bin/neutron-dhcp-agent --config-dir=/a)\x00\x00": {
			Role: config.DHCP, arguments: []string{"python3", "/usr/bin/neutron-dhcp-agent", "--config-dir=/a"},
		},
		"neutron-metadata-agent (python3 --con":                               {Role: config.Metadata, arguments: []string{"python3", "--con"}, cut: true},
		"less\x00/etc/init.d/neutron-l3-agent\x00":                            {},
		"journalctl\x00-u\x00neutron-l3-agent\x00":                            {},
		"neutron-keepalived-state-change (python3 /usr/bin/neutron-l3-agent)": {},
		"python3\x00-u\x00":                                                   {},
		"":                                                                    {},
	} {
		got := parseCommandLine(commandLine)
		if got.Role != want.Role || want.Role != "" && (got.cut != want.cut || !slices.Equal(got.arguments, want.arguments)) {
			t.Errorf("%q gives %#v, want %#v", commandLine, got, want)
		}
	}
}

func FuzzParseCommandLine(f *testing.F) {
	f.Add("python3\x00-s\x00neutron-l3-agent\x00")
	f.Add("neutron-l3-agent (")
	f.Fuzz(func(t *testing.T, commandLine string) {
		if role := parseCommandLine(commandLine).Role; role != "" && !slices.Contains(config.Roles, role) {
			t.Errorf("the role is %q", role)
		}
	})
}
