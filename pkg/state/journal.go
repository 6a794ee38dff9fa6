package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"netagent/pkg/neutron"
)

// journalFormat is that of the lines which follow a file's whole record, one for each change since.
const journalFormat = 2

// A journal ends at journalFactor times the size of its whole record, so that writing that anew costs each change
// the same at any size.
const (
	journalFactor = 3
	minJournal    = 16 << 10
)

// Replayer is saved state that changes may be appended to.
type Replayer interface {
	// Replay applies changes in their order.
	Replay(changes []json.RawMessage) error
}

type journalLine[C any] struct {
	Format int `json:"format"`
	Change C   `json:"change"`
}

// extent is the length of a file, and that of its whole record.
type extent struct {
	file, record int
	torn         bool
}

var errNoRoom = errors.New("the file takes no more changes")

// Append adds changes to the saved state that this store last loaded or saved for a resource. After any error, it
// fails until the next Save, which the caller then owes. It does not wait for the disk: no file outlasts a boot.
func Append[C any](s *Store, kind string, id neutron.ID, changes []C) error {
	var lines bytes.Buffer
	encoder := json.NewEncoder(&lines)
	path := s.savedPath(kind, id)
	was, known := s.takeExtent(path)
	for _, change := range changes {
		if err := encoder.Encode(journalLine[C]{journalFormat, change}); err != nil {
			return fmt.Errorf("encode a change of %s: %w", id, err)
		}
	}
	next := extent{file: was.file + lines.Len(), record: was.record}
	if !known || was.torn || next.file-next.record > max(journalFactor*next.record, minJournal) || next.file > maxFileSize {
		return errNoRoom
	}
	if err := s.appendTo(path, was.file, lines.Bytes()); err != nil {
		return err
	}
	s.setExtent(path, next)
	return nil
}

// appendTo writes only to a file that looks as it was left, since the owner of state_path may have put another there.
func (s *Store) appendTo(path string, size int, lines []byte) error {
	return s.confined("append to", path, func(root *os.Root, name string) error {
		file, err := root.OpenFile(name, os.O_WRONLY|os.O_APPEND|syscall.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		defer file.Close()
		info, err := file.Stat()
		if err != nil {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		if !info.Mode().IsRegular() || info.Size() != int64(size) || int(stat.Uid) != s.owner || stat.Nlink != 1 {
			return errors.New("it has been replaced")
		}
		_, err = file.Write(lines)
		return err
	})
}

// Journaled lists the resources whose files have more than a whole record, which is all that format 1 knows.
func (s *Store) Journaled(kind string) (ids []neutron.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for path, e := range s.extents {
		id := neutron.ID(strings.TrimSuffix(filepath.Base(path), suffix))
		if e.file > e.record && path == s.savedPath(kind, id) {
			ids = append(ids, id)
		}
	}
	return ids
}

func (s *Store) setExtent(path string, e extent) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.extents[path] = e
}

func (s *Store) takeExtent(path string) (extent, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, known := s.extents[path]
	delete(s.extents, path)
	return e, known
}

// readJournal leaves out a last line that has no end, since a crash or a full disk has cut it short.
func readJournal(text []byte) (changes []json.RawMessage, torn bool, err error) {
	for line := range bytes.Lines(text) {
		if !bytes.HasSuffix(line, []byte("\n")) {
			return changes, true, nil
		}
		var read journalLine[json.RawMessage]
		switch err := json.Unmarshal(line, &read); {
		case err != nil:
			return nil, false, damaged(err)
		case read.Format > journalFormat:
			return nil, false, fromNewerRelease(read.Format)
		case read.Format != journalFormat || read.Change == nil:
			return nil, false, damaged(errors.New("a line holds no change"))
		}
		changes = append(changes, read.Change)
	}
	return changes, false, nil
}
