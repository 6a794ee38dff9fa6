package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/config"
	"netagent/internal/control"
	"netagent/pkg/netutil"
)

// lockPatience covers a predecessor that has been killed and is still closing its files.
const lockPatience = time.Second

// claimSuffix names the link that holds the kind of the last daemon to serve a role.
const claimSuffix = ".source"

// namespacePrefixes are what a role takes for its own, whoever made them.
var namespacePrefixes = map[config.Role][]string{config.L3: {"qrouter-", "snat-", "fip-"}, config.DHCP: {"qdhcp-"}}

// claimHost keeps other netagents off state_path, and off the roles' namespaces, until this process ends.
//
// Only a daemon that neutron-server directs may adopt namespaces. One with a topology file would delete them as
// stale, as a cleanup would, so those two go on only if the last to claim the role since the boot was of their kind.
func (d *daemon) claimHost(cleaning bool) error {
	statePath := d.Config.Shared().StatePath
	if err := lock(filepath.Join(statePath, "netagent.lock"), 0o755, "on state_path "+statePath); err != nil {
		return err
	}
	for _, role := range d.namespaceRoles() {
		if err := lock(runFile(role, ".lock"), 0o700, "the "+string(role)+" role on this host"); err != nil {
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
	program := "neutron-" + string(role) + "-agent"
	if pid := findNeighbour(program); pid != "" {
		return fmt.Errorf("%s runs on this host (process %s), and this would remove its namespaces", program, pid)
	}
	namespaces, err := netutil.Namespaces()
	if err != nil || claimed {
		return err
	}
	for _, namespace := range namespaces {
		if slices.ContainsFunc(namespacePrefixes[role], func(prefix string) bool { return strings.HasPrefix(string(namespace), prefix) }) {
			return fmt.Errorf("this would remove the namespace %s, which a stock agent made, or a netagent in the other "+
				"mode (with or without --topology)", namespace)
		}
	}
	return nil
}

// findNeighbour returns the id of a process in our network namespace that runs a Python program, or nothing.
func findNeighbour(program string) (pid string) {
	ours, _ := os.Readlink("/proc/self/ns/net")
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		commandLine, _ := os.ReadFile(process + "/cmdline")
		// The program follows its interpreter, unless it has rewritten its title as one string.
		words := strings.Fields(strings.ReplaceAll(string(commandLine), "\x00", " "))
		if slices.ContainsFunc(words[:min(len(words), 2)], func(word string) bool { return filepath.Base(word) == program }) {
			if theirs, _ := os.Readlink(process + "/ns/net"); theirs == ours {
				return filepath.Base(process)
			}
		}
	}
	return ""
}

// lock takes a POSIX record lock, because that kind passes to no child, not even between fork and exec, and can name
// its holder.
func lock(path string, directoryMode fs.FileMode, what string) error {
	if err := os.MkdirAll(filepath.Dir(path), directoryMode); err != nil {
		return err
	}
	// A bare descriptor, which no finalizer closes.
	file, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return fmt.Errorf("open %s: %w", path, err)
	}
	for deadline := time.Now().Add(lockPatience); ; time.Sleep(5 * time.Millisecond) {
		record := unix.Flock_t{Type: unix.F_WRLCK}
		switch err := unix.FcntlFlock(uintptr(file), unix.F_SETLK, &record); {
		case err == nil:
			return nil
		case !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EACCES):
			return fmt.Errorf("lock %s: %w", path, err)
		case time.Now().After(deadline):
			_ = unix.FcntlFlock(uintptr(file), unix.F_GETLK, &record)
			return fmt.Errorf("another netagent (process %d) runs %s", record.Pid, what)
		}
	}
}
