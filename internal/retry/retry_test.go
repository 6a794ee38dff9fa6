package retry

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestBackoffDoublesUpToItsMax(t *testing.T) {
	b := Backoff{First: time.Second, Max: 5 * time.Second}
	check := func(got, full time.Duration) {
		t.Helper()
		if got > full || got < full*3/4 {
			t.Errorf("paused for %v, want %v less up to a quarter", got, full)
		}
	}
	for _, seconds := range []int{1, 2, 4, 5, 5} {
		check(b.Next(), time.Duration(seconds)*time.Second)
	}
	check(b.After(1_000_000), b.Max)
	b.Reset()
	check(b.Next(), b.First)
}

func TestFaultLogsItsBeginningAndItsEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		fault := Fault{Log: slog.New(slog.NewTextHandler(&log, nil)), Begins: "down", Ends: "up", MinInterval: time.Minute}
		broken := errors.New("broken")
		note := func(err error, want string) {
			t.Helper()
			log.Reset()
			fault.Note(err, "at", "nova")
			if _, got, _ := strings.Cut(strings.TrimSpace(log.String()), " "); got != want {
				t.Errorf("after %v: logged %q, want %q", err, got, want)
			}
		}
		note(nil, "")
		note(context.Canceled, "")
		note(broken, "level=WARN msg=down at=nova error=broken")
		note(broken, "")
		note(context.Canceled, "")
		note(nil, "level=INFO msg=up at=nova")
		note(broken, "")
		note(nil, "")
		time.Sleep(time.Minute)
		note(broken, "level=WARN msg=down at=nova error=broken")
	})
}
