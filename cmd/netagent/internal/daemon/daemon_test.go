package daemon

import (
	"context"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/internal/wait"
)

func bareDaemon() *daemon {
	return &daemon{Options: Options{Config: new(config.Config)}, log: slog.New(slog.DiscardHandler)}
}

func TestAnExitLetsABegunChangeEndWhileGuestsAreServed(t *testing.T) {
	for takes, wantDone := range map[time.Duration]bool{0: true, 9 * time.Second: true, time.Hour: false} {
		synctest.Test(t, func(t *testing.T) {
			d := bareDaemon()
			ctx, terminate := context.WithCancel(t.Context())
			serving, done := make(chan context.Context, 1), make(chan bool, 1)
			d.parts = []part{func(ctx context.Context) error { serving <- ctx; <-ctx.Done(); return nil }}
			d.roleLoops = []part{func(ctx context.Context) error {
				guests := <-serving
				graced, cancel := wait.WithGrace(ctx)
				defer cancel()
				terminate()
				wait.For(graced, takes)
				done <- graced.Err() == nil && guests.Err() == nil
				return nil
			}}
			began := time.Now() // the bubble's clock
			if err := d.runParts(ctx); err != nil || <-done != wantDone || time.Since(began) != min(takes, wait.ExitGrace) {
				t.Errorf("with a change of %v: ended after %v with %v", takes, time.Since(began), err)
			}
		})
	}
}

func TestAPartsPanicEndsTheDaemonInOrder(t *testing.T) {
	d, saved := bareDaemon(), false
	d.parts = []part{func(context.Context) error { panic("a bug") }}
	d.roleLoops = []part{func(ctx context.Context) error { <-ctx.Done(); saved = true; return nil }}
	if err := d.runParts(t.Context()); err == nil || !strings.Contains(err.Error(), "a bug") || !saved {
		t.Errorf("ended with %v; the role has saved: %v", err, saved)
	}
}
