package claim

import (
	"os"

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
		if err := c.lockState(role, statePath); err != nil {
			return err
		}
	}
	if err := c.lockHost(role); err != nil {
		return err
	}
	c.AnnounceExit()
	return nil
}
