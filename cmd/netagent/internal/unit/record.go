package unit

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/control"
)

// Record is the folder in which the daemon leaves word for the commands that systemd runs around it.
type Record string

// HostRecord lasts until the next boot.
const HostRecord = Record(control.RunDirectory + "/unit")

// The entries of a Record. Each is a short link, which takes no block, and so can be made on a full file system.
const (
	// servedEntry lists the daemon's roles.
	servedEntry = "roles"
	// replacedEntry lists the roles whose stock units have made way for a daemon that has not synced yet.
	replacedEntry = "replaced"
	// liveSwitchEntry is there while the daemon is on trial on a host that the stock agents alone were serving.
	liveSwitchEntry = "live-switch"
	// syncedEntry is systemd's ID of the last start that came to a sync.
	syncedEntry = "synced"
)

func (r Record) read(entry string) string {
	value, _ := os.Readlink(filepath.Join(string(r), entry))
	return value
}

// write removes the entry if the value is empty.
func (r Record) write(entry, value string) error {
	path := filepath.Join(string(r), entry)
	if value == "" {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	if err := os.MkdirAll(string(r), 0o700); err != nil {
		return err
	}
	return renameio.Symlink(value, path)
}

func (r Record) roles(entry string) []config.Role {
	roles, _ := config.ParseRoles(strings.Fields(r.read(entry)))
	return roles
}

func (r Record) writeRoles(entry string, roles []config.Role) error {
	return r.write(entry, strings.Join(config.Names(roles), " "))
}

func (r Record) clear() error {
	return errors.Join(r.endTrial(), r.write(servedEntry, ""), r.write(syncedEntry, ""))
}

func (r Record) endTrial() error {
	return errors.Join(r.write(replacedEntry, ""), r.write(liveSwitchEntry, ""))
}

// stockSuffices reports whether the stock units that are installed would leave no role of this host without an agent.
func (r Record) stockSuffices(installed []config.Role) bool {
	return r.read(liveSwitchEntry) != "" || len(installed) == len(r.roles(servedEntry))
}
