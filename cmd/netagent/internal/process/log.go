package process

import (
	"io"
	"log/slog"
	"os"
	"slices"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/state"
)

// Logger is a log whose level can change while it is in use.
type Logger struct {
	*slog.Logger
	level slog.LevelVar
	// usual is the level without debug.
	usual slog.Level
}

// SetDebug may be called from any goroutine.
func (l *Logger) SetDebug(on bool) {
	if on {
		l.level.Set(slog.LevelDebug)
	} else {
		l.level.Set(l.usual)
	}
}

// NewLogger logs where oslo.log would: as log_config_append says, or else to log_file or log_dir, or else to standard error.
func NewLogger(settings config.Log, stderr io.Writer) (*Logger, error) {
	if settings.ConfigAppend == "" {
		return newPlainLogger(settings, stderr)
	}
	logConfig, configErr := ReadLogConfig(settings.ConfigAppend)
	if configErr == nil {
		return newConfiguredLogger(logConfig, settings.Debug, stderr)
	}
	// Routers are not kept waiting for the sake of a log's format.
	log, err := newPlainLogger(settings, stderr)
	if err == nil {
		log.Warn("log_config_append is not honoured", "error", configErr)
	}
	return log, err
}

// LogFiles lists those that NewLogger writes to.
func LogFiles(settings config.Log) []string {
	paths := []string{settings.Path()}
	if settings.ConfigAppend != "" {
		if logConfig, err := ReadLogConfig(settings.ConfigAppend); err == nil {
			paths = nil
			for _, handler := range logConfig.handlers {
				paths = append(paths, handler.path)
			}
		}
	}
	return slices.DeleteFunc(paths, func(path string) bool { return path == "" })
}

func newPlainLogger(settings config.Log, stderr io.Writer) (*Logger, error) {
	out := stderr
	if path := settings.Path(); path != "" {
		file := &logFile{path: path, stderr: stderr, alsoStderr: settings.Stderr}
		if err := file.check(); err != nil {
			return nil, err
		}
		out = file
	}
	log := new(Logger)
	log.SetDebug(settings.Debug)
	options := &slog.HandlerOptions{Level: &log.level}
	switch {
	case settings.InOsloFormat():
		log.Logger = slog.New(newOsloHandler(out, settings.JSON, &log.level))
	case settings.JSON:
		log.Logger = slog.New(slog.NewJSONHandler(out, options))
	default:
		log.Logger = slog.New(slog.NewTextHandler(out, options))
	}
	return log, nil
}

func newConfiguredLogger(logConfig *LogConfig, debug bool, stderr io.Writer) (*Logger, error) {
	log := &Logger{usual: logConfig.level}
	log.SetDebug(debug)
	var handlers []slog.Handler
	for _, handler := range logConfig.handlers {
		out := stderr
		if handler.stdout {
			out = os.Stdout
		} else if handler.path != "" {
			file := &logFile{path: handler.path, stderr: stderr}
			if err := file.check(); err != nil {
				return nil, err
			}
			out = file
		}
		handlers = append(handlers, newOsloHandler(out, handler.asJSON, atLeast{&log.level, handler.level}))
	}
	log.Logger = slog.New(slog.NewMultiHandler(handlers...))
	for _, part := range logConfig.Unhonoured {
		log.Warn("configuration", "setting", "log_config_append", "remark", part)
	}
	return log, nil
}

// atLeast is a logger's level, as far as a handler's own allows.
type atLeast struct {
	logger  slog.Leveler
	handler slog.Level
}

func (a atLeast) Level() slog.Level { return max(a.logger.Level(), a.handler) }

// logFile opens its file for each line. Lines are few, and so any kind of rotation works without a signal.
type logFile struct {
	path       string
	stderr     io.Writer
	alsoStderr bool
}

// check makes the file. A disk that takes no writes is no error.
func (l *logFile) check() error {
	if _, err := state.AppendToLog(l.path, nil); !state.IsDiskFault(err) {
		return err
	}
	return nil
}

// Write falls back on standard error, so that a full disk can still be reported.
func (l *logFile) Write(line []byte) (int, error) {
	if n, err := state.AppendToLog(l.path, line); err == nil && !l.alsoStderr {
		return n, nil
	}
	return l.stderr.Write(line)
}
