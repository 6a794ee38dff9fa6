package standalone

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"netagent/pkg/state"
)

// The records are files of their own, since they must outlast a reboot and saved state must not.
const (
	choicesFile  = "topology-addresses.json"
	leasesFile   = "topology-leases.json"
	lastGoodFile = "topology-last-good.json"

	recordFormat = 1
)

type versioned struct {
	Format int `json:"format"`
}

func recordPath(store *state.Store, name string) string { return store.Path("netagent", name) }

// readRecord leaves into as it is if there is no record.
func readRecord[T any](store *state.Store, name string, into *T) error {
	if store == nil {
		return nil
	}
	text, err := store.ReadFile(recordPath(store, name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return decodeRecord(recordPath(store, name), text, into)
}

func decodeRecord[T any](path string, text []byte, into *T) error {
	var version versioned
	var record T
	text, err := decodeText(text)
	err = errors.Join(err, json.Unmarshal(text, &version))
	if err == nil && version.Format != recordFormat {
		err = fmt.Errorf("it has format %d, not %d", version.Format, recordFormat)
	} else if err == nil {
		err = json.Unmarshal(text, &record)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	*into = record
	return nil
}

func writeRecord[T any](store *state.Store, name string, record T) error {
	if store == nil {
		return nil
	}
	text, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return store.WriteFile(recordPath(store, name), append(text, '\n'), 0o600)
}

// lastGood is a copy of the topology as it was last accepted, with the files that it names.
type lastGood struct {
	versioned
	File     string            `json:"file"`
	LoadedAt time.Time         `json:"loaded_at"`
	Text     []byte            `json:"text"`
	Included map[string][]byte `json:"included,omitempty"`
}

func (s *Server) saveLastGood(text []byte, accepted *topology) {
	record := lastGood{versioned{recordFormat}, s.absolutePath(), time.Now(), text, map[string][]byte{}}
	for name, content := range accepted.included {
		record.Included[name] = []byte(content)
	}
	if err := writeRecord(s.options.Store, lastGoodFile, record); err != nil {
		// An older copy could open what this file has closed.
		err = errors.Join(err, Forget(s.options.Store))
		s.options.Logger.Warn("the topology is not saved, so a start with a bad file will fail", "error", err)
	}
}

// buildLastGood returns nil if this file was never accepted.
func (s *Server) buildLastGood() (_ *topology, record lastGood, _ error) {
	path := recordPath(s.options.Store, lastGoodFile)
	const maxRecordBytes = 2 * (maxFileBytes + maxIncludedBytes)
	text, info, err := readRegular(path, maxRecordBytes, syscall.O_NOFOLLOW)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, record, nil
	} else if err != nil {
		return nil, record, err
	}
	// The copy has the file's power, which the owner of state_path must not gain.
	if int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() || info.Mode().Perm()&0o022 != 0 {
		return nil, record, fmt.Errorf("another user can write %s", path)
	}
	if err := decodeRecord(path, text, &record); err != nil || record.File != s.absolutePath() {
		return nil, record, err
	}
	built, fault := s.build(record.Text, includeFrom(record.Included))
	if fault != nil {
		fault.File = path
		return nil, record, fault
	}
	return built, record, nil
}

// Forget removes the copy of the last good topology, which holds user data.
func Forget(store *state.Store) error { return store.RemoveAll(recordPath(store, lastGoodFile)) }

func (s *Server) absolutePath() string {
	path, _ := filepath.Abs(s.options.Path)
	return path
}

// readRegular reads one byte more than the limit, if there is one. It waits for no pipe.
func readRegular(path string, limit int64, flags int) ([]byte, fs.FileInfo, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|flags, 0)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, nil, err
	} else if !info.Mode().IsRegular() {
		return nil, nil, fmt.Errorf("%s is not a regular file", path)
	}
	content, err := io.ReadAll(io.LimitReader(file, limit+1))
	return content, info, err
}
