package ha

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// The daemons run as root, and their files can name programs to run and files to write. So they use files in RunPath.
// What lies in ConfsPath, whose owner is another user, is a copy for the stock agent, and needs no working disk.

func (i *instance) runPath(name string) string {
	return filepath.Join(i.RunPath, string(i.router), name)
}

func holds(path, content string) bool {
	old, err := os.ReadFile(path)
	return err == nil && string(old) == content
}

// write makes a file in RunPath.
func (i *instance) write(name, content string) error {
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
