package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/stockagents"
	"netagent/pkg/control"
	"netagent/pkg/state"
)

// claimSuffix names the link that holds the kind of the last daemon to serve a role.
const claimSuffix = ".source"

// claimHost keeps other netagents off state_path, and off the roles' namespaces, until this process ends.
//
// Only a daemon that neutron-server directs may adopt namespaces. One with a topology file would delete them as
// stale, as a cleanup would, so those two go on only if the last to claim the role since the boot was of their kind.
func (d *daemon) claimHost(cleaning bool) error {
	statePath := d.Config.Shared().StatePath
	// On a disk that takes no writes there is nothing to guard, and the roles' locks still hold.
	if err := d.lock(filepath.Join(statePath, "netagent.lock"), 0o755, "on state_path "+statePath); err != nil && !state.IsDiskFault(err) {
		return err
	}
	for _, role := range d.namespaceRoles() {
		if err := d.lock(runFile(role, ".lock"), 0o700, "the "+string(role)+" role on this host"); err != nil {
			return err
		}
		if cleaning || d.Topology != "" {
			claimant, _ := os.Readlink(runFile(role, claimSuffix))
			if err := refuseOthersWork(role, claimant == d.sourceKind()); err != nil {
				return err
			}
		}
	}
	return nil
}

// recordClaim notes whose the roles' namespaces are from now on.
func (d *daemon) recordClaim() error {
	err := d.dropClaim()
	for _, role := range d.namespaceRoles() {
		// A short link takes no block, so this works on a full file system too.
		err = errors.Join(err, os.Symlink(d.sourceKind(), runFile(role, claimSuffix)))
	}
	return err
}

// dropClaim keeps the namespaces that others make later from being taken for ours.
func (d *daemon) dropClaim() error {
	for _, role := range d.namespaceRoles() {
		if err := os.Remove(runFile(role, claimSuffix)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (d *daemon) namespaceRoles() []config.Role {
	return slices.DeleteFunc(slices.Clone(d.Config.Roles), func(role config.Role) bool { return namespacePrefixes[role] == nil })
}

func (d *daemon) sourceKind() string {
	if d.Topology != "" {
		return "topology"
	}
	return "neutron"
}

func runFile(role config.Role, suffix string) string {
	return filepath.Join(control.RunDirectory, string(role)+suffix)
}

func refuseOthersWork(role config.Role, claimed bool) error {
	if agents := stockagents.Find(role); len(agents) > 0 {
		return fmt.Errorf("%s runs on this host (process %d), and this would remove its namespaces", role.Program(), agents[0].PID)
	}
	namespaces, err := namespacesOf(role)
	if err != nil || claimed || len(namespaces) == 0 {
		return err
	}
	return fmt.Errorf("this would remove the namespace %s, which a stock agent made, or a netagent in the other "+
		"mode (with or without --topology)", namespaces[0])
}

func (d *daemon) lock(path string, directoryMode fs.FileMode, what string) error {
	file, err := lock(path, directoryMode, what)
	if err == nil {
		d.locks = append(d.locks, file)
	}
	return err
}
