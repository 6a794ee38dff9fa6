package rpcclient

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// stage is how far a connection came. Errors of one stage at one host count as one cause, since their texts vary.
type stage string

const (
	stageDial    stage = "connect"
	stageTLS     stage = "start TLS"
	stageLogin   stage = "log in"
	stageDeclare stage = "set up queues"
	stageRun     stage = "connection lost"
)

type stageError struct {
	stage stage
	err   error
}

func (e *stageError) Error() string { return string(e.stage) + ": " + e.err.Error() }
func (e *stageError) Unwrap() error { return e.err }

func during(stage stage, err error) error {
	if err == nil {
		return nil
	}
	return &stageError{stage, err}
}

// outageLog names each cause of an outage once, however often the client tries.
type outageLog struct {
	log   *slog.Logger
	named map[string]bool
	// quiet means that the log's last word is that the client is connected.
	quiet bool
}

func (l *outageLog) reset() { clear(l.named) }

func (l *outageLog) failed(host broker, err error) {
	cause := host.String()
	if staged, ok := errors.AsType[*stageError](err); ok {
		cause += string(staged.stage)
	}
	if l.named[cause] {
		return
	}
	if l.named == nil {
		l.named = make(map[string]bool)
	}
	l.named[cause], l.quiet = true, false
	l.log.Warn("the broker is unavailable; retrying", "broker", host.String(), "error", err)
}

func (l *outageLog) connected(host broker) {
	if !l.quiet {
		l.log.Info("connected to the broker", "broker", host.String())
	}
	l.quiet = true
}

// badMessageLog counts every bad message, and logs few enough that a flood of them cannot fill a disk.
type badMessageLog struct {
	log   *slog.Logger
	limit *rate.Limiter
	count atomic.Uint64
}

func newBadMessageLog(log *slog.Logger) *badMessageLog {
	return &badMessageLog{log: log, limit: rate.NewLimiter(rate.Every(10*time.Second), 20)}
}

func (c *badMessageLog) note(topic string, err error) {
	total := c.count.Add(1)
	if c.limit.Allow() {
		c.log.Warn("dropped a bad RPC message", "topic", topic, "error", err, "total", total)
	}
}
