package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/process"
	"netagent/pkg/control"
)

// runDirectories are all that netagent writes in /run, but for the namespaces' names.
var runDirectories = []string{control.RunDirectory, control.RunDirectory + "-firewall", control.RunDirectory + "-dnsmasq"}

func readOnly(path string) bool {
	var filesystem unix.Statfs_t
	return unix.Statfs(path, &filesystem) == nil && filesystem.Flags&unix.ST_RDONLY != 0
}

// PrepareRun makes the run directories writable, by a tmpfs where they are read-only. They belong to root whoever runs
// netagent, since root acts on the files in them, and our user's other processes may have no capabilities.
func PrepareRun() error {
	for _, directory := range runDirectories {
		if err := prepareRunDirectory(directory); err != nil && directory == control.RunDirectory {
			return fmt.Errorf("%s must be writable, or an empty directory on which netagent may mount a tmpfs: %w", directory, err)
		}
	}
	return nil
}

func prepareRunDirectory(directory string) error {
	if readOnly(directory) {
		return unix.Mount("tmpfs", directory, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=700,uid=0,gid=0")
	}
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return err
	}
	if os.Geteuid() != 0 && process.Has(unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE) {
		_ = os.Chmod(directory, 0o700) // it fails only for one that is another's already
		return os.Chown(directory, 0, 0)
	}
	return process.Access(directory, unix.W_OK)
}

// SpareRunDirectory is for the sockets of a metadata role that can have no other.
func SpareRunDirectory(statePath string) string { return filepath.Join(statePath, "netagent-run") }

// PrepareSpareRun refuses a directory that another user has put there.
func PrepareSpareRun(statePath string) error {
	directory := SpareRunDirectory(statePath)
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return err
	}
	info, err := os.Lstat(directory)
	if err == nil && (!info.IsDir() || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid()) {
		return fmt.Errorf("%s is not a directory of this user's", directory)
	}
	return err
}

// savedFolder is where in state_path netagent keeps what is its own.
const savedFolder = "netagent"

// lastingFolder returns a place for savedFolder that outlasts a state_path which goes with its pod, or nothing. The
// directory of the metadata socket is one if it is mounted into state_path, since other pods must share it.
func lastingFolder(mounts mountTable, statePath, metadataSocket string) string {
	directory := filepath.Dir(metadataSocket)
	socketMount := mounts.holding(directory)
	if filepath.Dir(directory) != statePath || socketMount.MountPoint != directory || mounts.holding(statePath).lasts() {
		return ""
	}
	return filepath.Join(filepath.Base(directory), savedFolder)
}

// KeepState leads saved state and the record of a drain to lastingFolder, by a link in a new state_path.
func KeepState(statePath, metadataSocket string) error {
	if _, err := os.Lstat(filepath.Join(statePath, savedFolder)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	mounts, err := readMounts()
	if err != nil {
		return err
	}
	folder := lastingFolder(mounts, statePath, metadataSocket)
	if folder == "" {
		return nil
	}
	root, err := os.OpenRoot(statePath)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := root.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	return root.Symlink(folder, savedFolder)
}
