// Package tasktest lets a test run goroutines and wait for them.
package tasktest

import (
	"context"
	"sync"
	"testing"
	"time"
)

// Background runs a task until stop is called or the test ends, and waits for it then.
func Background(t testing.TB, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Errorf("Run: %v", err)
		}
	})
	t.Cleanup(stop)
	return stop
}

// Receive fails the test if a minute brings nothing.
func Receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(time.Minute):
		t.Fatal("nothing came within a minute")
	}
	return value
}
