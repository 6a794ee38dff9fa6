package reconcile

import (
	"log/slog"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/logtest"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

func TestASaverWritesWhatChangedAndFlushesAtExit(t *testing.T) {
	const id = neutron.ID("00000000-0000-4000-8000-000000000001")
	store, err := state.Open(t.TempDir(), "host", discard)
	if err != nil {
		t.Fatal(err)
	}
	saved := func() string { return state.Load[string](store, "things")[id] }
	synctest.Test(t, func(t *testing.T) {
		var log logtest.Log
		record := func() (*string, bool) { return new("loaded"), true }
		s := NewSaver(store, "things", slog.New(slog.NewTextHandler(&log, nil)), func(neutron.ID) (*string, bool) { return record() })
		touch := func(value *string, decided bool) {
			record = func() (*string, bool) { return value, decided }
			s.Touch(id)
		}
		s.Loaded(id, new("loaded"))
		stop := background(s.Run)
		s.Touch(id)
		after(time.Second)
		equal(t, "what is rewritten after a start", saved(), "")

		blocker := store.Path("netagent")
		if err := os.WriteFile(blocker, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		touch(new("first"), true)
		after(time.Minute)
		equal(t, "the log lines", strings.Count(log.String(), "cannot be written"), 1)
		if err := os.Remove(blocker); err != nil {
			t.Fatal(err)
		}
		after(time.Minute)
		equal(t, "after a retry", saved(), "first")

		touch(nil, false)
		after(time.Second)
		equal(t, "while undecided", saved(), "first")
		touch(nil, true)
		after(time.Second)
		equal(t, "after a removal", saved(), "")

		touch(new("first"), true)
		stop()
		equal(t, "at the exit", saved(), "first")
		touch(new("last"), true)
		s.Flush()
		equal(t, "after the last change", saved(), "last")
	})
}
