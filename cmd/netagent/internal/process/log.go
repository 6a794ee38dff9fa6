package process

import (
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/state"
)

// NewLogger logs where oslo.log would: to log_file or log_dir if either is set, and otherwise to standard error.
func NewLogger(settings config.Log, stderr io.Writer) (*slog.Logger, error) {
	out := stderr
	if path := settings.Path(); path != "" {
		file := &logFile{path: path, stderr: stderr, alsoStderr: settings.Stderr}
		if _, err := file.append(nil); err != nil && !state.IsDiskFault(err) {
			return nil, err
		}
		out = file
	}
	options := &slog.HandlerOptions{}
	if settings.Debug {
		options.Level = slog.LevelDebug
	}
	if settings.JSON {
		return slog.New(slog.NewJSONHandler(out, options)), nil
	}
	return slog.New(slog.NewTextHandler(out, options)), nil
}

// logFile opens its file for each line. Lines are few, and so any kind of rotation works without a signal.
type logFile struct {
	path       string
	stderr     io.Writer
	alsoStderr bool
}

// Write falls back on standard error, so that a full disk can still be reported.
func (l *logFile) Write(line []byte) (int, error) {
	if n, err := l.append(line); err == nil && !l.alsoStderr {
		return n, nil
	}
	return l.stderr.Write(line)
}

func (l *logFile) append(line []byte) (int, error) {
	file, err := l.open()
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return file.Write(line)
}

func (l *logFile) open() (*os.File, error) {
	var directory syscall.Stat_t
	if err := syscall.Stat(filepath.Dir(l.path), &directory); err != nil {
		return nil, &fs.PathError{Op: "open", Path: l.path, Err: err}
	}
	flags := os.O_WRONLY | os.O_APPEND
	if directory.Uid != 0 {
		flags |= syscall.O_NOFOLLOW // the directory's owner could have root write anywhere
	}
	file, err := os.OpenFile(l.path, flags, 0)
	if !errors.Is(err, fs.ErrNotExist) {
		return file, err
	}
	file, err = os.OpenFile(l.path, flags|os.O_CREATE|os.O_EXCL, 0o640)
	if err == nil {
		// After a hand-back, a stock agent must be able to write it.
		_ = file.Chown(int(directory.Uid), int(directory.Gid))
	}
	return file, err
}
