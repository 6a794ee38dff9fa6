package stock

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"netagent/pkg/netutil/child"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// HAFiles are a router's files in ha_confs_path, by which a stock agent takes its keepalived and conntrackd back.
// netagent works without them, so a write that fails is only remembered, for Unsaved.
type HAFiles struct {
	store   *state.Store
	router  neutron.ID
	folder  string
	unsaved map[string]error
}

// NewHAFiles writes nothing.
func NewHAFiles(store *state.Store, confsPath string, router neutron.ID) *HAFiles {
	return &HAFiles{store: store, router: router, folder: filepath.Join(confsPath, string(router)), unsaved: map[string]error{}}
}

// Path is that of a file in the router's folder.
func (f *HAFiles) Path(name string) string { return filepath.Join(f.folder, name) }

// Keepalived is the daemon as a stock agent starts it.
func (f *HAFiles) Keepalived() child.Process {
	return process(f.store, "keepalived", f.router, f.folder+".pid.keepalived")
}

// VRRP is the process that Keepalived forks.
func (f *HAFiles) VRRP() child.Process {
	return process(f.store, "keepalived", f.router, f.folder+".pid.keepalived-vrrp")
}

// Conntrackd is the daemon as a stock agent starts it.
func (f *HAFiles) Conntrackd() child.Process {
	return process(f.store, "conntrackd", f.router, f.Path("conntrackd.pid"))
}

// Write makes a file in the router's folder. The error is for a caller that cannot do without it.
func (f *HAFiles) Write(name, content string, permissions fs.FileMode) error {
	return f.write(f.Path(name), content, permissions)
}

// Holds reports whether a file in the router's folder has this content.
func (f *HAFiles) Holds(name, content string) bool {
	found, err := f.store.ReadFile(f.Path(name))
	return err == nil && string(found) == content
}

// WritePID writes the pid of a daemon that netagent started where a stock agent looks for it.
func (f *HAFiles) WritePID(of child.Process, pid int) {
	_ = f.write(of.PIDFile, strconv.Itoa(pid)+"\n", 0o644)
}

// WriteState notes whether this host is the active one.
func (f *HAFiles) WriteState(active bool) {
	word := "backup"
	if active {
		word = "primary"
	}
	_ = f.Write("state", word, 0o644)
}

// Symlink makes a link in the router's folder.
func (f *HAFiles) Symlink(target, name string) {
	link := f.Path(name)
	if old, _ := os.Readlink(link); old != target {
		f.note(link, f.store.Symlink(target, link))
	}
}

func (f *HAFiles) write(path, content string, permissions fs.FileMode) error {
	old, err := f.store.ReadFile(path)
	if err != nil || string(old) != content {
		err = f.store.WriteFile(path, []byte(content), permissions)
	}
	f.note(path, err)
	return err
}

func (f *HAFiles) note(path string, err error) {
	if err == nil {
		delete(f.unsaved, path)
	} else {
		f.unsaved[path] = err
	}
}

// Unsaved reports whether a file is missing. The error holds the reasons other than a disk that takes no writes.
func (f *HAFiles) Unsaved() (missing bool, err error) {
	for _, path := range slices.Sorted(maps.Keys(f.unsaved)) {
		if !state.IsDiskFault(f.unsaved[path]) {
			err = errors.Join(err, f.unsaved[path])
		}
	}
	return len(f.unsaved) > 0, err
}

// ForgetUnsaved is for when keepalived has ended, and no file is due any more.
func (f *HAFiles) ForgetUnsaved() { clear(f.unsaved) }

// Remove removes the router's folder, unless the disk takes no writes.
func (f *HAFiles) Remove() error {
	if err := f.store.RemoveAll(f.folder); !state.IsDiskFault(err) {
		return err
	}
	return nil
}
