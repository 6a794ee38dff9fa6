package retry

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"
)

// Fault logs one line when something begins to fail, and one when it works again. It may be used from any goroutine.
type Fault struct {
	Log *slog.Logger
	// Begins and Ends are the messages. An empty Ends is not logged.
	Begins, Ends string
	// Level is that of Begins: a warning unless it is set.
	Level slog.Level
	// MinInterval is the least time between two Begins, for what others can make flap.
	MinInterval time.Duration

	mu       sync.Mutex
	failing  bool
	loggedAt time.Time
}

// Note takes the result of a try, and attributes for its log line. A cancelled try says nothing either way.
func (f *Fault) Note(err error, attrs ...any) {
	if errors.Is(err, context.Canceled) || !f.changeTo(err != nil) {
		return
	}
	if err != nil {
		f.Log.With(attrs...).Log(context.Background(), cmp.Or(f.Level, slog.LevelWarn), f.Begins, "error", err)
	} else if f.Ends != "" {
		f.Log.Info(f.Ends, attrs...)
	}
}

func (f *Fault) changeTo(failing bool) (changed bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if failing == f.failing || failing && time.Since(f.loggedAt) < f.MinInterval {
		return false
	}
	f.failing = failing
	if failing {
		f.loggedAt = time.Now()
	}
	return true
}
