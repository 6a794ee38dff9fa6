// Package state keeps netagent's files under state_path: its own saved state, and those that it shares with the
// stock agents.
//
// Saved state may serve and never build, so losing a file costs only a slower restart.
package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/google/renameio/v2"

	"netagent/pkg/neutron"
)

// Format is the version of saved state that this release writes.
const Format = 1

const (
	suffix         = ".json"
	rejectedSuffix = ".rejected"
	maxFileSize    = 256 << 20
)

// Store may be used from any goroutine.
type Store struct {
	path, host, bootID string
	owner, group       int
	log                *slog.Logger
}

type header struct {
	Format int    `json:"format"`
	Host   string `json:"host"`
	BootID string `json:"boot_id"`
}

type file[T any] struct {
	header
	Data T `json:"data"`
}

// Open makes statePath if it is missing.
func Open(statePath, host string, log *slog.Logger) (*Store, error) {
	if err := os.MkdirAll(statePath, 0o755); err != nil {
		return nil, fmt.Errorf("make state_path: %w", err)
	}
	info, err := os.Stat(statePath)
	if err != nil {
		return nil, fmt.Errorf("read state_path: %w", err)
	}
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, fmt.Errorf("read the boot id: %w", err)
	}
	stat := info.Sys().(*syscall.Stat_t)
	return &Store{
		path: statePath, host: host, bootID: strings.TrimSpace(string(bootID)),
		owner: int(stat.Uid), group: int(stat.Gid), log: log,
	}, nil
}

// Path joins names to state_path.
func (s *Store) Path(names ...string) string {
	return filepath.Join(append([]string{s.path}, names...)...)
}

// MkdirAll makes folders that belong to the owner of state_path, who needs them after a hand-back.
func (s *Store) MkdirAll(path string) error {
	err := os.Mkdir(path, 0o755)
	if errors.Is(err, fs.ErrNotExist) {
		if err = s.MkdirAll(filepath.Dir(path)); err == nil {
			err = os.Mkdir(path, 0o755)
		}
	}
	if errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return os.Lchown(path, s.owner, s.group)
}

// WriteFile atomically writes a file that belongs to the owner of state_path, making its folder if need be.
func (s *Store) WriteFile(path string, data []byte, permissions fs.FileMode) (err error) {
	defer func() {
		// The cause alone, because the temporary name would make each retry's error look new.
		if pathError := (*fs.PathError)(nil); errors.As(err, &pathError) {
			err = fmt.Errorf("write %s: %w", path, pathError.Err)
		}
	}()
	folder := filepath.Dir(path)
	if err := s.MkdirAll(folder); err != nil {
		return err
	}
	pending, err := renameio.NewPendingFile(path, renameio.WithTempDir(folder), renameio.WithStaticPermissions(permissions))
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
}

func (s *Store) savedPath(kind string, id neutron.ID) string {
	return s.Path("netagent", kind, string(id)+suffix)
}

// Save stores the saved state of one resource. It must hold no secret.
func Save[T any](s *Store, kind string, id neutron.ID, value T) error {
	data, err := json.Marshal(file[T]{header{Format, s.host, s.bootID}, value})
	if err != nil {
		return fmt.Errorf("encode the saved state of %s: %w", id, err)
	}
	return s.WriteFile(s.savedPath(kind, id), append(data, '\n'), 0o600)
}

// Delete removes the saved state of one resource, if it has any.
func (s *Store) Delete(kind string, id neutron.ID) error {
	if err := os.Remove(s.savedPath(kind, id)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

var errOtherBoot = errors.New("it was written before the last boot")

// Load returns all saved state of a kind that this host wrote since it booted. It sets any other file aside, and
// says why. Call it before the first Save.
func Load[T any](s *Store, kind string) map[neutron.ID]T {
	folder := s.Path("netagent", kind)
	entries, err := os.ReadDir(folder)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.log.Warn("saved state cannot be read", "error", err)
	}
	loaded := make(map[neutron.ID]T, len(entries))
	for _, entry := range entries {
		path := filepath.Join(folder, entry.Name())
		if strings.HasPrefix(entry.Name(), ".") { // a write that was cut short
			_ = os.Remove(path)
			continue
		}
		name, ok := strings.CutSuffix(entry.Name(), suffix)
		id, err := neutron.ParseID(name)
		if !ok || err != nil {
			continue
		}
		switch value, err := read[T](s, path); {
		case err == nil:
			loaded[id] = value
		case errors.Is(err, errOtherBoot):
			_ = os.Remove(path)
		default:
			s.log.Warn("saved state is set aside; the resource stays as it is until the server answers",
				"file", path+rejectedSuffix, "reason", errors.Join(err, os.Rename(path, path+rejectedSuffix)))
		}
	}
	return loaded
}

func read[T any](s *Store, path string) (value T, err error) {
	if info, err := os.Stat(path); err == nil && info.Size() > maxFileSize {
		return value, fmt.Errorf("it is larger than %d MiB", maxFileSize>>20)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return value, err
	}
	var saved file[T]
	if err = json.Unmarshal(data, &saved); err != nil {
		// A newer format is the better explanation, if the header can be had.
		if json.Unmarshal(data, &saved.header) != nil || saved.Format <= Format {
			return value, fmt.Errorf("it is truncated or damaged: %w", err)
		}
	}
	switch {
	case saved.Format > Format:
		return value, fmt.Errorf("it has format %d, from a newer release; this one reads format %d", saved.Format, Format)
	case saved.Format < 1:
		return value, errors.New("it is not netagent's: it names no format")
	case saved.Host != s.host:
		return value, fmt.Errorf("it belongs to the host %q", saved.Host)
	case saved.BootID != s.bootID:
		return value, errOtherBoot
	}
	return saved.Data, nil
}

// ReadFile reads a file that the owner of state_path may have replaced.
func (s *Store) ReadFile(path string) ([]byte, error) { return os.ReadFile(path) }

// RemoveAll removes a file or a folder, if it exists.
func (s *Store) RemoveAll(path string) error { return os.RemoveAll(path) }
