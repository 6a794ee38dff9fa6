package claim

import (
	"os"

	"netagent/cmd/netagent/internal/config"
)

// TakeForHandBack keeps netagents off a role's namespaces until this process ends. It takes nothing, and reports
// false, unless netagent has served them for neutron-server since the boot.
func (c *Claim) TakeForHandBack(role config.Role) (served bool, err error) {
	if claimant, _ := os.Readlink(RecordPath(role)); claimant != string(Neutron) {
		return false, nil
	}
	if err := c.lock(lockPlace{runFile(role, ".lock"), 0o700, 0}, "the "+string(role)+" role on this host"); err != nil {
		return false, err
	}
	c.AnnounceExit()
	return true, nil
}
