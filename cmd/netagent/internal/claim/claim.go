// Package claim keeps two netagents, or netagent and a stock agent, from working on one host's state and namespaces.
package claim

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/stockagents"
	"netagent/pkg/control"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/state"
)

// claimSuffix names the link that holds the kind of the last daemon to serve a role.
const claimSuffix = ".source"

// Source is what directs a daemon.
type Source string

// The sources.
const (
	Neutron  Source = "neutron"
	Topology Source = "topology"
)

// Claim is this process's hold on its roles' files in state_path, and on their namespaces.
type Claim struct {
	roles  []config.Role
	source Source
	locks  []heldLock
}

// Take keeps other netagents off the roles' files and namespaces until this process ends.
//
// Only a daemon that neutron-server directs may adopt namespaces. One with a topology file would delete them as
// stale, as a cleanup would, so those two go on only if the last to claim the role since the boot was of their kind.
func (c *Claim) Take(loaded *config.Config, source Source, cleaning bool) error {
	c.roles = loaded.NamespaceRoles()
	c.source = source
	statePath := loaded.Shared().StatePath
	for _, role := range loaded.Roles {
		// On a disk that takes no writes there is nothing to guard, and the locks below still hold.
		if err := c.lockState(role, statePath); err != nil && !state.IsDiskFault(err) {
			return err
		}
	}
	for _, role := range c.roles {
		if err := c.lockHost(role); err != nil {
			return err
		}
		if cleaning || source == Topology {
			claimant, _ := os.Readlink(runFile(role, claimSuffix))
			if err := refuseForeign(role, claimant == string(c.source)); err != nil {
				return err
			}
		}
	}
	return nil
}

// Record notes whose the roles' namespaces are from now on.
func (c *Claim) Record() error {
	err := c.Drop()
	for _, role := range c.roles {
		// A short link takes no block, so this works on a full file system too.
		err = errors.Join(err, os.Symlink(string(c.source), runFile(role, claimSuffix)))
	}
	return err
}

// Drop keeps the namespaces that others make later from being taken for ours.
func (c *Claim) Drop() error {
	for _, role := range c.roles {
		if err := os.Remove(runFile(role, claimSuffix)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// AnnounceExit makes the locks shared ones, which tells a successor that waiting will pay.
func (c *Claim) AnnounceExit() {
	for _, held := range c.locks {
		_ = unix.FcntlFlock(held.file, unix.F_SETLK, held.place.record(unix.F_RDLCK))
	}
}

// RecordPath is the link that every netagent, of whatever version, makes anew before it serves a role.
func RecordPath(role config.Role) string { return runFile(role, claimSuffix) }

func runFile(role config.Role, suffix string) string {
	return filepath.Join(control.RunDirectory, string(role)+suffix)
}

func refuseForeign(role config.Role, claimed bool) error {
	if agents := stockagents.Find(role); len(agents) > 0 {
		return fmt.Errorf("%s runs on this host (process %d), and this would remove its namespaces", role.Program(), agents[0].PID)
	}
	namespaces, err := Namespaces(role)
	if err != nil || claimed || len(namespaces) == 0 {
		return err
	}
	return fmt.Errorf("this would remove the namespace %s, which a stock agent made, or a netagent in the other "+
		"mode (with or without --topology)", namespaces[0])
}

func (c *Claim) lock(place lockPlace, what string) error {
	held, err := lock(place, what)
	if err == nil {
		c.locks = append(c.locks, held)
	}
	return err
}

// lockState takes the role's byte of one file, which an earlier release locks as a whole.
func (c *Claim) lockState(role config.Role, statePath string) error {
	place := lockPlace{filepath.Join(statePath, "netagent.lock"), 0o755, int64(slices.Index(config.Roles, role))}
	return c.lock(place, "the "+string(role)+" role on state_path "+statePath)
}

func (c *Claim) lockHost(role config.Role) error {
	return c.lock(lockPlace{runFile(role, ".lock"), 0o700, 0}, "the "+string(role)+" role on this host")
}

// namespacePrefixes are what a role takes for its own, whoever made them.
var namespacePrefixes = map[config.Role][]string{config.L3: {spec.RouterPrefix, spec.SNATPrefix, spec.FIPPrefix}, config.DHCP: {spec.DHCPPrefix}}

// Owns reports whether a role takes a namespace for its own.
func Owns(role config.Role, ns spec.Namespace) bool {
	return slices.ContainsFunc(namespacePrefixes[role], func(prefix string) bool { return strings.HasPrefix(string(ns), prefix) })
}

// Namespaces lists those on this host that the role takes for its own.
func Namespaces(role config.Role) ([]spec.Namespace, error) {
	namespaces, err := namespace.List()
	return slices.DeleteFunc(namespaces, func(ns spec.Namespace) bool { return !Owns(role, ns) }), err
}
