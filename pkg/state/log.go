package state

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// AppendToLog opens the file for each write, so that any kind of rotation works without a signal.
func AppendToLog(path string, lines []byte) (int, error) {
	file, err := openLog(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return file.Write(lines)
}

func openLog(path string) (*os.File, error) {
	var directory syscall.Stat_t
	if err := syscall.Stat(filepath.Dir(path), &directory); err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	flags := os.O_WRONLY | os.O_APPEND
	if directory.Uid != 0 {
		flags |= syscall.O_NOFOLLOW // the directory's owner could have root write anywhere
	}
	file, err := os.OpenFile(path, flags, 0)
	if !errors.Is(err, fs.ErrNotExist) {
		return file, err
	}
	file, err = os.OpenFile(path, flags|os.O_CREATE|os.O_EXCL, 0o640)
	if err == nil {
		// After a hand-back, a stock agent must be able to write it.
		_ = file.Chown(int(directory.Uid), int(directory.Gid))
	}
	return file, err
}
