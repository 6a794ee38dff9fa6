// Package logtest lets a test read what goroutines log.
package logtest

import (
	"bytes"
	"log/slog"
	"strings"
	"sync"
	"testing"
)

// Log collects what is logged. The zero value is ready.
type Log struct {
	mu   sync.Mutex
	text bytes.Buffer
}

// Logger returns a logger that writes to l.
func (l *Log) Logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

func (l *Log) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// Want fails the test unless text was logged exactly so many times.
func (l *Log) Want(t testing.TB, times int, text string) {
	t.Helper()
	if got := strings.Count(l.String(), text); got != times {
		t.Errorf("%q was logged %d times, want %d:\n%s", text, got, times, l)
	}
}
