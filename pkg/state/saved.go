package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"netagent/pkg/neutron"
)

// Format is the version of the whole records that this release writes. See also journalFormat.
const Format = 1

const (
	suffix         = ".json"
	rejectedSuffix = ".rejected"
)

type header struct {
	Format int    `json:"format"`
	Host   string `json:"host"`
	BootID string `json:"boot_id"`
}

type file[T any] struct {
	header
	Data T `json:"data"`
}

func (s *Store) savedPath(kind string, id neutron.ID) string {
	return s.Path("netagent", kind, string(id)+suffix)
}

// Save stores the saved state of one resource. It must hold no secret. Saved state may serve and never build, so
// losing a file costs only a slower restart.
func Save[T any](s *Store, kind string, id neutron.ID, value T) error {
	data, err := json.Marshal(file[T]{header{Format, s.host, s.bootID}, value})
	if err != nil {
		return fmt.Errorf("encode the saved state of %s: %w", id, err)
	}
	data = append(data, '\n')
	path := s.savedPath(kind, id)
	s.takeExtent(path)
	if err := s.WriteFile(path, data, 0o600); err != nil {
		return err
	}
	s.setExtent(path, extent{file: len(data), record: len(data)})
	return nil
}

// Delete removes the saved state of one resource, if it has any.
func (s *Store) Delete(kind string, id neutron.ID) error {
	path := s.savedPath(kind, id)
	s.takeExtent(path)
	return s.RemoveAll(path)
}

var errOtherBoot = errors.New("it was written before the last boot")

// Load returns all saved state of a kind that this machine wrote since it booted, under whatever host name. It sets
// any other file aside, and says why. Call it before the first Save.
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
			_ = s.RemoveAll(path)
			continue
		}
		name, ok := strings.CutSuffix(entry.Name(), suffix)
		id, err := neutron.ParseID(name)
		if !ok || err != nil {
			continue
		}
		switch saved, length, err := read[T](s, path); {
		case err == nil:
			s.setExtent(path, length)
			loaded[id] = saved.Data
		case errors.Is(err, errOtherBoot):
			_ = s.RemoveAll(path)
		default:
			renameErr := s.confined("rename", path, func(root *os.Root, name string) error { return root.Rename(name, name+rejectedSuffix) })
			s.log.Warn("saved state is set aside; the resource stays as it is until the server answers",
				"file", path+rejectedSuffix, "reason", errors.Join(err, renameErr))
		}
	}
	return loaded
}

// SavedHost returns the host name under which saved state of a kind was written, or nothing if there is none.
func (s *Store) SavedHost(kind string) string {
	entries, _ := os.ReadDir(s.Path("netagent", kind))
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != suffix {
			continue
		}
		// Whatever is wrong with the rest of the file, its header names the host.
		if saved, _, _ := read[struct{}](s, s.Path("netagent", kind, entry.Name())); saved.Host != "" {
			return saved.Host
		}
	}
	return ""
}

func read[T any](s *Store, path string) (saved file[T], length extent, err error) {
	text, err := s.ReadFile(path)
	if err != nil {
		return saved, length, err
	}
	saved, length, err = parse[T](text)
	switch {
	case err != nil || saved.BootID == s.bootID:
		return saved, length, err
	case saved.Host != s.host:
		return saved, length, fmt.Errorf("it belongs to the host %q", saved.Host)
	}
	return saved, length, errOtherBoot
}

// parse reads a whole record, and applies the changes that follow it.
func parse[T any](text []byte) (saved file[T], length extent, err error) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	if err := decoder.Decode(&saved); err != nil {
		// A newer format is the better explanation, if the header can be had.
		if json.NewDecoder(bytes.NewReader(text)).Decode(&saved.header) != nil || saved.Format <= Format {
			return saved, length, damaged(err)
		}
	}
	switch {
	case saved.Format > Format:
		return saved, length, fromNewerRelease(saved.Format)
	case saved.Format < 1:
		return saved, length, errors.New("it is not netagent's: it names no format")
	}
	journal := bytes.TrimLeft(text[decoder.InputOffset():], " \t\r\n")
	changes, torn, err := readJournal(journal)
	length = extent{file: len(text), record: len(text) - len(journal), torn: torn}
	if err != nil || len(changes) == 0 {
		return saved, length, err
	}
	replayer, takesChanges := any(&saved.Data).(Replayer)
	if !takesChanges {
		return saved, length, damaged(errors.New("changes follow a record that takes none"))
	}
	if err := replayer.Replay(changes); err != nil {
		return saved, length, damaged(err)
	}
	return saved, length, nil
}

func damaged(cause error) error { return fmt.Errorf("it is truncated or damaged: %w", cause) }

func fromNewerRelease(format int) error {
	return fmt.Errorf("it has format %d, from a newer release", format)
}
