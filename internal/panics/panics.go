// Package panics keeps a panic from ending the process, so that one tenant's fault stays that tenant's. Every
// goroutine and timer runs its work through one of these functions, or hands it to an owner that does.
package panics

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"
	"time"

	"netagent/internal/wait"
)

// restartInterval keeps a loop that panics at once from filling the log.
const restartInterval = time.Second

// Catch runs work and returns its panic as an error.
func Catch(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	return work()
}

// Log runs work that has nobody to take an error, and reports whether it panicked. The panic goes to the default logger.
func Log(what string, work func()) (panicked bool) {
	err := Catch(func() error { work(); return nil })
	if err != nil {
		slog.Error(what+" panicked", "error", err)
	}
	return err != nil
}

// Restart runs a loop, and begins it anew after each panic until it returns or ctx ends.
func Restart(ctx context.Context, what string, loop func()) {
	for Log(what, loop) {
		wait.For(ctx, restartInterval)
		if ctx.Err() != nil {
			return
		}
	}
}

// AfterFunc is time.AfterFunc with Log.
func AfterFunc(delay time.Duration, what string, work func()) *time.Timer {
	return time.AfterFunc(delay, func() { Log(what, work) })
}
