// Package state keeps netagent's files under state_path: its own saved state, and those that it shares with the
// stock agents.
//
// state_path belongs to another user, who could plant a link there. So no path is followed out of it, nor out of any
// other folder that is not root's.
package state

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

const maxFileSize = 256 << 20

// Store may be used from any goroutine.
type Store struct {
	path, host, bootID string
	owner, group       int
	log                *slog.Logger
	readOnly           bool

	mu sync.Mutex
	// failedWrites holds each path whose last write the disk refused.
	failedWrites map[string]error
	// extents holds each file of saved state, as it was last read or written.
	extents map[string]extent
}

// IsDiskFault tells a disk that takes no writes from a wrong path. The first must never keep guests from being served.
func IsDiskFault(err error) bool {
	errno, _ := errors.AsType[syscall.Errno](err)
	return slices.Contains([]syscall.Errno{unix.EROFS, unix.ENOSPC, unix.EDQUOT, unix.EIO}, errno)
}

// Open makes statePath if it is missing. A disk that takes no writes is no error: Fault tells of it.
func Open(statePath, host string, log *slog.Logger) (*Store, error) {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, fmt.Errorf("read the boot id: %w", err)
	}
	s := newStore(statePath, host, log)
	s.bootID = strings.TrimSpace(string(bootID))
	if err := os.MkdirAll(statePath, 0o755); IsDiskFault(err) {
		return s, nil
	} else if err != nil {
		return nil, fmt.Errorf("make state_path: %w", err)
	}
	var stat unix.Stat_t
	if err := unix.Stat(statePath, &stat); err != nil {
		return nil, fmt.Errorf("read state_path %s: %w", statePath, err)
	}
	s.owner, s.group = int(stat.Uid), int(stat.Gid)
	return s, nil
}

// OpenReadOnly returns a store that makes nothing, and refuses every write as a read-only disk does.
func OpenReadOnly(statePath, host string, log *slog.Logger) *Store {
	s := newStore(statePath, host, log)
	s.readOnly = true
	return s
}

func newStore(statePath, host string, log *slog.Logger) *Store {
	return &Store{path: statePath, host: host, log: log, failedWrites: map[string]error{}, extents: map[string]extent{}}
}

// Path joins names to state_path.
func (s *Store) Path(names ...string) string {
	return filepath.Join(append([]string{s.path}, names...)...)
}

// Fault says why files cannot be written now, or is nil.
func (s *Store) Fault() error {
	var disk unix.Statfs_t
	switch err := unix.Statfs(s.path, &disk); {
	case err != nil:
		return fmt.Errorf("%s: %w", s.path, err)
	case disk.Flags&unix.ST_RDONLY != 0:
		return fmt.Errorf("%s: %w", s.path, unix.EROFS)
	case disk.Blocks > 0 && disk.Bfree == 0, disk.Files > 0 && disk.Ffree == 0:
		return fmt.Errorf("%s: %w", s.path, unix.ENOSPC)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.failedWrites) == 0 {
		return nil
	}
	return s.failedWrites[slices.Min(slices.Collect(maps.Keys(s.failedWrites)))]
}

// anchorOf returns a folder above path that only root can replace.
func (s *Store) anchorOf(path string) string {
	if strings.HasPrefix(path, s.path+"/") {
		return s.path
	}
	anchor := "/"
	for name := range strings.SplitSeq(filepath.Dir(path), "/") {
		var stat unix.Stat_t
		if unix.Stat(filepath.Join(anchor, name), &stat) != nil {
			break
		}
		anchor = filepath.Join(anchor, name)
		if stat.Uid != 0 {
			break
		}
	}
	return anchor
}

// reading is the verb of the one operation that changes nothing.
const reading = "read"

// confined runs an operation on path that cannot leave the path's anchor.
func (s *Store) confined(verb, path string, operate func(root *os.Root, name string) error) error {
	err := func() error {
		if s.readOnly && verb != reading {
			return unix.EROFS
		}
		anchor := s.anchorOf(path)
		name, err := filepath.Rel(anchor, path)
		if err != nil {
			return err
		}
		root, err := os.OpenRoot(anchor)
		if err != nil {
			return err
		}
		defer root.Close()
		return operate(root, name)
	}()
	if err == nil {
		return nil
	}
	// The cause alone, because a temporary name would make each retry's error look new.
	if pathError, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathError.Err
	} else if linkError, ok := errors.AsType[*os.LinkError](err); ok {
		err = linkError.Err
	}
	return &fs.PathError{Op: verb, Path: path, Err: err}
}

// making is confined for an operation that makes something. state_path may have been removed, or its disk may have
// refused it at the start.
func (s *Store) making(verb, path string, operate func(root *os.Root, name string) error) error {
	if _, err := os.Lstat(s.path); errors.Is(err, fs.ErrNotExist) && !s.readOnly && os.MkdirAll(s.path, 0o755) == nil {
		_ = os.Lchown(s.path, s.owner, s.group) // root can do without
	}
	return s.confined(verb, path, operate)
}

// MkdirAll makes folders that belong to the owner of state_path, who needs them after a hand-back.
func (s *Store) MkdirAll(path string) error { return s.making("make", path, s.mkdirAll) }

func (s *Store) mkdirAll(root *os.Root, name string) error {
	err := root.Mkdir(name, 0o755)
	if errors.Is(err, fs.ErrNotExist) && name != "." {
		err = s.mkdirAll(root, filepath.Dir(name))
		if err == nil {
			err = root.Mkdir(name, 0o755)
		}
	}
	if errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return root.Lchown(name, s.owner, s.group)
}

// WriteFile atomically writes a file that belongs to the owner of state_path, making its folder if need be.
func (s *Store) WriteFile(path string, data []byte, permissions fs.FileMode) error {
	err := s.making("write", path, func(root *os.Root, name string) error {
		if err := s.mkdirAll(root, filepath.Dir(name)); err != nil {
			return err
		}
		folder, err := root.OpenRoot(filepath.Dir(name))
		if err != nil {
			return err
		}
		defer folder.Close()
		pending, err := renameio.NewPendingFile(filepath.Base(name), renameio.WithRoot(folder), renameio.WithStaticPermissions(permissions))
		if err != nil {
			return err
		}
		defer func() { _ = pending.Cleanup() }()
		if _, err := pending.Write(data); err != nil {
			return err
		}
		if err := pending.Chown(s.owner, s.group); err != nil {
			return err
		}
		return pending.CloseAtomicallyReplace()
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	if IsDiskFault(err) {
		s.failedWrites[path] = err
	} else if err == nil {
		// Whoever still needs a write that failed tries it again, and it then shows again.
		clear(s.failedWrites)
	}
	return err
}

// ReadFile reads a regular file of at most 256 MiB.
func (s *Store) ReadFile(path string) (data []byte, err error) {
	err = s.confined(reading, path, func(root *os.Root, name string) error {
		// Opening a pipe would wait for its writer.
		file, err := root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		defer file.Close()
		switch info, err := file.Stat(); {
		case err != nil:
			return err
		case !info.Mode().IsRegular():
			return errors.New("it is not a regular file")
		case info.Size() > maxFileSize:
			return fmt.Errorf("it is larger than %d MiB", maxFileSize>>20)
		default:
			data = make([]byte, info.Size())
		}
		_, err = io.ReadFull(file, data)
		return err
	})
	return data, err
}

// RemoveAll removes a file or a folder, if it exists.
func (s *Store) RemoveAll(path string) error {
	err := s.confined("remove", path, func(root *os.Root, name string) error {
		// A read-only disk refuses even to remove what is not there.
		if _, err := root.Lstat(name); err != nil {
			return err
		}
		return root.RemoveAll(name)
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Symlink makes path a link to target, in the place of whatever is there.
func (s *Store) Symlink(target, path string) error {
	return s.making("link", path, func(root *os.Root, name string) error {
		if found, _ := root.Readlink(name); found == target {
			return nil
		}
		if err := errors.Join(s.mkdirAll(root, filepath.Dir(name)), root.RemoveAll(name)); err != nil {
			return err
		}
		return root.Symlink(target, name)
	})
}
