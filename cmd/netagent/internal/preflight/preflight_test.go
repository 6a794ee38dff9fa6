package preflight

import (
	"os"
	"path/filepath"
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
