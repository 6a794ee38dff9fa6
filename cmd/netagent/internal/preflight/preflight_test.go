package preflight

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"netagent/cmd/netagent/internal/config"
)

func TestTheMetadataRoleNeedsNoSwitch(t *testing.T) {
	directory := t.TempDir()
	if err := os.WriteFile(filepath.Join(directory, "neutron.conf"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	loaded := config.Load(config.Request{Roles: []config.Role{config.Metadata}, DefaultDirectory: directory})
	if results := checkSwitches(t.Context(), loaded); loaded.Err() != nil || results != nil {
		t.Error(loaded.Err(), results)
	}
}

func TestAConfiguredLogWithoutAFolderFails(t *testing.T) {
	directory := t.TempDir()
	logConfig, log := filepath.Join(directory, "logging.conf"), filepath.Join(directory, "absent", "log")
	for path, text := range map[string]string{
		filepath.Join(directory, "neutron.conf"): "[DEFAULT]\nlog_config_append = " + logConfig,
		logConfig: "[loggers]\nkeys = root\n[handlers]\nkeys = file\n[logger_root]\nhandlers = file\n" +
			"[handler_file]\nclass = FileHandler\nargs = ('" + log + "',)",
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	results := checkLogs(config.Load(config.Request{Roles: []config.Role{config.Metadata}, DefaultDirectory: directory}))
	if !slices.ContainsFunc(results, func(r Result) bool { return r.Subject == log && r.Verdict == Failed }) {
		t.Error(results)
	}
}
