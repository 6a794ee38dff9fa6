package config

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func suggestion(config *Config) string {
	_, meant, _ := strings.Cut(fmt.Sprint(config.Diagnostics), "did you mean ")
	return strings.TrimSuffix(meant, "?]")
}

func TestAMisspeltKeyOrSectionIsNamedWithTheRightOne(t *testing.T) {
	for _, test := range []struct {
		role        Role
		text, meant string
	}{
		{"", "debgu = true", "[DEFAULT] debug"},
		{"", "transport_uri = x", "[DEFAULT] transport_url"},
		{"", "enable-isolate-metdata = true", "[DEFAULT] enable_isolated_metadata"},
		{"", "report_interval = 1", "[agent] report_interval"},
		{"", "[DEFAUTL]\nhost = h", "[DEFAULT] host"},
		{"", "[agnet]\nextensions = fip_qos", "[agent] extensions"},
		{"", "[oslo_messaging_rabit]\nssl = true", "[oslo_messaging_rabbit] ssl"},
		{"", "[agent]\nextensions = port_fowarding", "port_forwarding"},
		{L3, "agent_mod = dvr", "[DEFAULT] agent_mode"},
		{L3, "[agents]\nextension = fip_qos", "[agent] extensions"},
		{L3, "[l3]\nagent_mode = dvr", "[DEFAULT] agent_mode"},
		{L3, "ovsdb_connectin = x", "[ovs] ovsdb_connection"},
		{DHCP, "dnsmasq_dns_server_list = x", "[DEFAULT] dnsmasq_dns_servers"},
		{L3, "colour = blue", ""},
		{"", "[database]\nhost = h\n[nova]\nauth_ca_cert = x\n[ovn]\novsdb_timeouts = 1", ""},
	} {
		equal(t, test.text, suggestion(load(t, source(t, test.role, test.text))), test.meant)
	}
	asStock := Source{Path: write(t, t.TempDir(), "l3_agent.ini", "[l3]\nagent_mode = dvr")}
	equal(t, "in a role's usual file", suggestion(load(t, asStock)), "[DEFAULT] agent_mode")
}

func TestEverySlipInEveryKeyIsFound(t *testing.T) {
	for _, o := range allOptions() {
		for i := range len(o.key) - 1 {
			for _, key := range []string{o.key[:i] + o.key[i+1:], o.key[:i] + "q" + o.key[i:], o.key[:i] + o.key[i+1:i+2] + o.key[i:i+1] + o.key[i+2:]} {
				written := name{o.section, key}
				if _, known := catalog()[written]; known {
					continue
				}
				if meant, found := meantBy(written, false); !found || editDistance(key, meant.key) > 1 {
					t.Errorf("%s is taken for %s", written, meant)
				}
			}
		}
	}
}

func TestAMisspeltVariableIsNamedWithTheRightOne(t *testing.T) {
	for variable, meant := range map[string]string{
		"OS_DEFAULT__DEBUGG":           "OS_DEFAULT__DEBUG",
		"OS_DEFAULT_DEBUG":             "OS_DEFAULT__DEBUG",
		"OS_DEFAULT___DEBUG":           "OS_DEFAULT__DEBUG",
		"os_default__debug":            "OS_DEFAULT__DEBUG",
		"OS_DEFAUTL__HOST":             "OS_DEFAULT__HOST",
		"OS_DEFAULT__EXTENSIONS":       "OS_AGENT__EXTENSIONS",
		"OS_TRANSPORT_URL":             "OS_DEFAULT__TRANSPORT_URL",
		"OS_OSLO_MESSAGING_RABBIT_SSL": "OS_OSLO_MESSAGING_RABBIT__SSL",
		"OS_DEFAULT__HOST":             "",
		"OS_DEFAULT__CORE_PLUGIN":      "",
		"OS_DATABASE__CONNECTION":      "",
		"OS_AUTH_URL":                  "",
		"OS_PASSWORD":                  "",
		"OS_DEBUG":                     "",
		"OS_":                          "",
	} {
		config := accepted(t, Load(Request{Roles: Roles, Standalone: true, Environment: []string{variable + "=hunter2"}}))
		equal(t, variable, suggestion(config), meant)
		if text := fmt.Sprint(config.Diagnostics); strings.Contains(text, "hunter2") || meant != "" && !strings.Contains(text, variable) {
			t.Errorf("%s gives %s", variable, text)
		}
	}
}

// Debian's files name every option of the server and the L2 agents, in comments.
func TestNoOptionOfNeutronIsTakenForAMisspelling(t *testing.T) {
	files, _ := filepath.Glob("/usr/share/neutron-common/plugins/ml2/*.ini")
	if len(files) == 0 && os.Getenv("CI") == "" {
		t.Skip("this test needs Debian's neutron-common: run `make test`")
	}
	keys := 0
	for _, file := range append(files, "/usr/share/neutron-common/neutron.conf", "/usr/share/neutron-common/ovn.ini") {
		text, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		entries, err := parse(file, strings.NewReader(regexp.MustCompile(`(?m)^#(\w+ =)`).ReplaceAllString(string(text), "$1")))
		if err != nil {
			t.Fatal(err)
		}
		keys += len(entries)
		equal(t, file, misspellings(entries, false), nil)
	}
	if keys < 400 {
		t.Errorf("only %d keys were tried", keys)
	}
}

func TestHarmlessNotesShareOneLine(t *testing.T) {
	config := accepted(t, load(t, source(t, "", "periodic_interval = 5\nuse_syslog = true\n[agent]\nroot_helper = sudo\nextensions = qos")))
	equal(t, "the notes", len(config.Notes), 3)
	equal(t, "the diagnostics", len(config.Diagnostics), 2)
	equal(t, "the line", config.Diagnostics[1], Diagnostic{
		Severity: Note, Text: "nothing is lost without [agent] root_helper, [DEFAULT] periodic_interval, [agent] extensions; `netagent config` says why",
	})
}

func TestAnL2AgentsExtensionsDoNotStopTheStart(t *testing.T) {
	l2, l3 := source(t, "", "[AGENT]\nextensions = qos, FDB"), source(t, L3, "[agent]\nextensions = fip_qos")
	for _, test := range []struct {
		name       string
		sources    []Source
		extensions string
		remark     string
		severity   Severity
	}{
		{"alone", []Source{l2}, "[]", "nothing is lost", Note},
		{"before the L3 agent's", []Source{l2, l3}, "[fip_qos]", "", Note},
		{"after it", []Source{l3, l2}, "[]", "displaces the list in " + l3.Path + ":3", Warning},
		{"in one list", []Source{l3, source(t, "", "[agent]\nextensions = log,fip_qos")}, "[fip_qos]", "nothing is lost", Note},
		{"in the L3 agent's file", []Source{source(t, L3, "[agent]\nextensions = qos")}, "[]", "fip_qos", Warning},
	} {
		config := accepted(t, load(t, test.sources...))
		equal(t, test.name, fmt.Sprint(config.Of(L3).Extensions), test.extensions)
		got := config.Diagnostics
		if test.remark == "" && len(got) == 0 {
			continue
		}
		if len(got) != 1 || test.remark == "" || got[0].Severity != test.severity || !strings.Contains(got[0].Text, test.remark) {
			t.Errorf("%s: the diagnostics are %v", test.name, got)
		}
	}
}
