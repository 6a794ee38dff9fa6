package ha

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/google/renameio/v2"

	"netagent/pkg/netutil/child"
	"netagent/pkg/state"
)

// The daemons run as root, and their files can name programs to run and files to write. So they use files in RunPath.
// What lies in ConfsPath, whose owner is another user, is a copy for the stock agent, and needs no working disk.

func (i *Instance) runPath(name string) string {
	return filepath.Join(i.RunPath, string(i.router), name)
}

func (i *Instance) stockFolder() string { return filepath.Join(i.ConfsPath, string(i.router)) }

func (i *Instance) stockPath(name string) string { return filepath.Join(i.stockFolder(), name) }

func holds(path, content string) bool {
	old, err := os.ReadFile(path)
	return err == nil && string(old) == content
}

// write makes a file in RunPath.
func (i *Instance) write(name, content string) error {
	path := i.runPath(name)
	if holds(path, content) {
		return nil
	}
	err := os.MkdirAll(i.runPath(""), 0o700)
	if err == nil {
		err = renameio.WriteFile(path, []byte(content), 0o600, renameio.WithTempDir(i.runPath("")))
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return nil
}

// share makes a file in ConfsPath.
func (i *Instance) share(path, content string, permissions fs.FileMode) error {
	old, err := i.store.ReadFile(path)
	if err != nil || string(old) != content {
		err = i.store.WriteFile(path, []byte(content), permissions)
	}
	i.noteShared(path, err)
	return err
}

func (i *Instance) noteShared(path string, err error) {
	if err == nil {
		delete(i.unsaved, path)
	} else {
		i.unsaved[path] = err
	}
}

func (i *Instance) sharePID(stock child.Process, pid int) {
	_ = i.share(stock.PIDFile, strconv.Itoa(pid)+"\n", 0o644) // Unsaved tells
}

// Unsaved reports whether a file that a stock agent would need is missing. The next Run and Entered try again. The
// error holds the reasons other than a disk that takes no writes.
func (i *Instance) Unsaved() (missing bool, err error) {
	for _, path := range slices.Sorted(maps.Keys(i.unsaved)) {
		if !state.IsDiskFault(i.unsaved[path]) {
			err = errors.Join(err, i.unsaved[path])
		}
	}
	return len(i.unsaved) > 0, err
}
