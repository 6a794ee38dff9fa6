package claim

import (
	"os"
	"path/filepath"
	"slices"

	"netagent/cmd/netagent/internal/config"
)

// Served reports whether netagent has served a role for neutron-server since the boot. known is false if /run has no
// record of any netagent, as in a new container.
func Served(role config.Role) (served, known bool) {
	claimant, err := os.Readlink(RecordPath(role))
	return claimant == string(Neutron), err == nil
}

// TakeForHandBack keeps netagents off a role's namespaces until this process ends. A statePath, unless it is empty,
// also shows one that runs in another container.
func (c *Claim) TakeForHandBack(role config.Role, statePath string) error {
	if statePath != "" {
		place := lockPlace{filepath.Join(statePath, "netagent.lock"), 0o755, int64(slices.Index(config.Roles, role))}
		if err := c.lock(place, "the "+string(role)+" role on state_path "+statePath); err != nil {
			return err
		}
	}
	if err := c.lock(lockPlace{runFile(role, ".lock"), 0o700, 0}, "the "+string(role)+" role on this host"); err != nil {
		return err
	}
	c.AnnounceExit()
	return nil
}
