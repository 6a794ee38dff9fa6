package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"netagent/internal/nettest"
)

// report returns the text of a new bug report's files, each after its name.
func report(t *testing.T, arguments string) string {
	t.Helper()
	archive := filepath.Join(t.TempDir(), "report.tar.gz")
	expect(t, "bugreport --json --output "+archive+" "+arguments, 0, `"host.txt"`)
	if info, err := os.Stat(archive); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the archive is %v, %v", info, err)
	}
	expect(t, "bugreport --output "+archive+" "+arguments, 1, "exists")
	return box.Sh(t, "tar -xvzOf %s", archive)
}

func expectText(t *testing.T, text string, parts []string, secrets ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("the report lacks %q", part)
		}
	}
	for line := range strings.Lines(text) {
		for _, secret := range secrets {
			if strings.Contains(line, secret) {
				t.Errorf("the report has %q in: %s", secret, line)
			}
		}
	}
}

func TestABugReportTellsMuchAndNoSecret(t *testing.T) {
	mockNova(t, "secret-user-data")
	log := write(t, filepath.Join(t.TempDir(), "agent.log"),
		"2026-01-01 00:00:00.000 7 DEBUG neutron_vpnaas.driver [-] sync {'name': 'netagent', 'key': 'secret-stock-line'}\n"+
			`time=2026-01-01T00:00:00.000Z level=WARN msg="an earlier line" error="secret-nova secret-vrrp psk=secret-vpn-key"`+"\n")
	c := newFullCloud(t, "OS_DEFAULT__DEBUG=true", "OS_DEFAULT__LOG_FILE="+log, "OS_DEFAULT__METADATA_PROXY_SHARED_SECRET=secret-nova",
		"OS_DEFAULT__HA_VRRP_AUTH_PASSWORD=secret-vrrp", "OS_KEYSTONE_AUTHTOKEN__PASSWORD=secret-keystone")
	router := routerID(t)
	box.Sh(t, "mkdir -p %[1]s/ipsec/%[2]s; echo secret-vpn-key >%[1]s/ipsec/%[2]s/ipsec.secrets", c.statePath, router)
	c.web.Sh(t, "curl -sf -d secret-password http://169.254.169.254/latest/user-data | grep secret-user-data")
	nettest.Eventually(t, "the verdicts are newer than that request", func() bool {
		_, output := run(t, "status", "--json")
		return strings.Contains(output, `"health"`)
	})
	secrets := []string{"secret-nova", "secret-vrrp", "secret-keystone", "secret-vpn-key", "secret-user-data", "secret-password", "secret-stock-line"}
	always := []string{"settings.json", "namespaces/qrouter-" + router, "--to-destination " + webAddress, "10.0.0.254/24", "an earlier line", "nf_conntrack_max"}

	expectText(t, report(t, "web"), append(always, "status.json", `"health"`, "routers/"+router+"/diff.json", "networks/"+privateID+"/show.json",
		"goroutines.txt", "OS_DEFAULT__METADATA_PROXY_SHARED_SECRET"), secrets...)

	c.stop(t)
	for _, assignment := range c.environment {
		variable, value, _ := strings.Cut(assignment, "=")
		t.Setenv(variable, value)
	}
	expectText(t, report(t, c.flags), append(always, "missing.txt", "no netagent is running"), secrets...)
}

func TestTheCommandsThatWatchWorkWithTheBrokerDown(t *testing.T) {
	flags, _ := unreachableCloud(t, "debug = true\nlog_dir = "+t.TempDir())
	start(t, flags)
	await(t, "status", 1, "connection refused")
	expectText(t, report(t, ""), []string{"the broker is not connected", "rabbit://neutron:***@127.0.0.1:5999", "logs/l3.log"}, "hunter2")
	expect(t, "top --json --interval 100ms", 0, `"routers": []`)
	expect(t, "capture web", 4, "web")
}
