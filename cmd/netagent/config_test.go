package main

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestConfigPrintsOriginsAndRemarksAndNoSecret(t *testing.T) {
	flags, directory := unreachableCloud(t, "debgu = true\nperiodic_interval = 5\nmetadata_workers = 2")
	file := filepath.Join(directory, "neutron.conf")
	t.Setenv("OS_DEFAULT__DEBUG", "true")
	t.Setenv("OS_DEFAULT_HOST", "hunter2")
	table := expect(t, "config "+flags, 0, "did you mean [DEFAULT] debug?", "did you mean OS_DEFAULT__HOST?", "netagent follows notices")
	for _, row := range []string{
		`transport_url +l3,dhcp,metadata +` + regexp.QuoteMeta(file) + `:3 +rabbit://neutron:\*\*\*@127.0.0.1:5999/`,
		`debug +l3,dhcp,metadata +OS_DEFAULT__DEBUG +true`, `agent_mode +l3 +default +legacy`,
	} {
		if !regexp.MustCompile(row + "\n").MatchString(table) {
			t.Errorf("no row fits %s in:\n%s", row, table)
		}
	}
	asJSON := expect(t, "config --json --no-defaults "+flags, 0, `"key": "dhcp_driver"`, `"verdict": "warning"`)
	if strings.Contains(table+asJSON, "hunter2") || strings.Contains(asJSON, "agent_mode") {
		t.Errorf("too much is shown:\n%s%s", table, asJSON)
	}
	if notes := regexp.MustCompile(`(?m)^note .*`).FindAllString(expect(t, "check "+flags, 1), -1); len(notes) != 1 || !containsAll(notes[0], "periodic_interval", "metadata_workers") {
		t.Errorf("check has the notes %q", notes)
	}
	t.Setenv("OS_DEFAULT__DEBUG", "maybe")
	expect(t, "config "+flags, 2, "FAILED", "must be true or false", "state_path")
}
