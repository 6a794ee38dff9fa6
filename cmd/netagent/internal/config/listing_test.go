package config

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func listed(config *Config, key string) (lines []string) {
	for _, s := range config.Listing() {
		if s.Key == key {
			lines = append(lines, fmt.Sprintf("%s|%s|%s", s.Value, s.Origin, s.Roles))
		}
	}
	return lines
}

func TestTheListingHasEachValueWithItsOrigin(t *testing.T) {
	common := source(t, "", "debug = true\nmetadata_port =\nlogdir = $state_path/log\ndnsmasq_dns_servers = 192.0.2.1,\n 192.0.2.2")
	own := source(t, DHCP, "debug = no\nmetrics_address = :1\nagent_mode = dvr")
	config := accepted(t, Load(Request{
		Roles: Roles, Sources: []Source{common, own}, Environment: []string{"OS_DEFAULT__HOST=h"}, StatePath: "/s", DefaultDirectory: t.TempDir(),
	}))
	for key, want := range map[string][]string{
		"debug":                 {"true|" + common.Path + ":2|[l3 metadata]", "no|" + own.Path + ":2|[dhcp]"},
		"metadata_port":         {"9697|" + common.Path + ":3|[l3]"},
		"log_dir":               {"/s/log|" + common.Path + ":4|[l3 dhcp metadata]"},
		"dnsmasq_dns_servers":   {"192.0.2.1, 192.0.2.2|" + common.Path + ":5|[dhcp]"},
		"metrics_address":       {":1|" + own.Path + ":3|[l3 dhcp metadata]"},
		"agent_mode":            {"legacy||[l3]"},
		"host":                  {"h|OS_DEFAULT__HOST|[l3 dhcp metadata]"},
		"state_path":            {"/s|--state-path|[l3 dhcp metadata]"},
		"dhcp_confs":            {"/s/dhcp||[dhcp]"},
		"ha_vrrp_auth_password": {"||[l3]"},
	} {
		equal(t, key, listed(config, key), want)
	}
	alone := Load(Request{Roles: []Role{Metadata}, Sources: []Source{common}, DefaultDirectory: t.TempDir()})
	equal(t, "a key of a role that does not run", listed(alone, "metadata_port"), nil)
}

func TestTheListingHoldsNoSecret(t *testing.T) {
	for _, test := range []struct{ text, key, want string }{
		{"transport_url = rabbit://u:hunter2@a:5671,v:hunter2@[::1]/vhost?ssl=1", "transport_url", "rabbit://u:***@a:5671,v:***@[::1]/vhost?ssl=1"},
		{"transport_url = rabbit://u:a@hunter2:b@h/", "transport_url", "rabbit://u:***@h/"},
		{"transport_url = rabbit://u:$pw@h/\npw = hunter2", "transport_url", "rabbit://u:***@h/"},
		{"transport_url = rabbit://h:5672/", "transport_url", "rabbit://h:5672/"},
		{"transport_url = rabbit://u:a,hunter2@h/", "transport_url", "***"},
		{"transport_url = rabbit://u:a/hunter2@h/", "transport_url", "***"},
		{"transport_url = rabbit://u:a$hunter2@h/", "transport_url", "***"},
		{"transport_url = rabbit://h/\n password = hunter2", "transport_url", "***"},
		{"metadata_proxy_shared_secret = hunter2", "metadata_proxy_shared_secret", "***"},
		{"ha_vrrp_auth_password = hunter2\nlog_file = $log_dir\nlog_dir = /$ha_vrrp_auth_password", "log_file", "$log_dir"},
		{"password = hunter2\nlog_file = $password", "log_file", "$password"},
		{"nova_metadata_host = https://u:x/hunter2@nova", "nova_metadata_host", "https://***@nova"},
		{"[ovs]\novsdb_connection = http://u:hunter2@h", "ovsdb_connection", "http://***@h"},
		{"dnsmasq_dns_servers = 192.0.2.1\n password: hunter2", "dnsmasq_dns_servers", "192.0.2.1 ***"},
	} {
		config := load(t, source(t, "", test.text))
		if value, _, _ := strings.Cut(listed(config, test.key)[0], "|"); value != test.want {
			t.Errorf("%q is listed as %q, want %q", test.text, value, test.want)
		}
		if all := fmt.Sprint(config.Listing(), config.Diagnostics, config.Notes); strings.Contains(all, "hunter2") {
			t.Errorf("%q shows its secret", test.text)
		}
	}
}

func TestNoPasswordOfAnyShapeIsListed(t *testing.T) {
	// A comma after an @ starts another host, for the broker's client too.
	part := rapid.OneOf(rapid.StringMatching(`[a:@/?#%$ =\[\]]{0,4}`), rapid.StringMatching(`[a:,/?#%$ =\[\]]{0,4}`))
	for seed := range 300 {
		before, after := part.Example(seed), part.Example(seed+1000)
		if strings.Contains(before+after, "@") && strings.Contains(before+after, ",") {
			continue
		}
		url := "rabbit://u:" + before + "hunter2" + after + "@h:5672/"
		config := Load(Request{Roles: Roles[:1], Standalone: true, Environment: []string{"OS_DEFAULT__TRANSPORT_URL=" + url}})
		if all := fmt.Sprint(listed(config, "transport_url"), config.Diagnostics); strings.Contains(all, "hunter2") {
			t.Errorf("%s is shown as %s", url, all)
		}
	}
}

func TestEveryKeyThatSoundsSecretIsMarkedSo(t *testing.T) {
	for _, o := range allOptions() {
		for _, word := range []string{"password", "secret", "token", "psk", "_url"} {
			if strings.Contains(o.key, word) && !o.secret {
				t.Errorf("%s is not marked as a secret", o)
			}
		}
	}
}

func TestAReloadNamesWhatChangedInMeaning(t *testing.T) {
	file := source(t, "", "debug = false\nmetadata_port = 9697\nforce_metadata = yes\nmetadata_proxy_shared_secret = a\nhost = h")
	before := accepted(t, load(t, file))
	equal(t, "without an edit", before.Reload().ChangesSince(before), nil)
	text := "[DEFAULT]\nforce_metadata = True\nmetadata_port =\ndebug = true\nmetadata_proxy_shared_secret = b\nagent_mode = dvr"
	if err := os.WriteFile(file.Path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	equal(t, "the changes", accepted(t, before.Reload()).ChangesSince(before), []Change{
		{"[DEFAULT] host", builtIn, false}, {"[DEFAULT] debug", file.Path + ":4", true},
		{"[DEFAULT] agent_mode", file.Path + ":6", false}, {"[DEFAULT] metadata_proxy_shared_secret", file.Path + ":5", true},
	})
}
