// Package guesttest gives tests the real guest-services process.
package guesttest

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/guest/server"
)

// Main is nettest.Main for a test binary that is also its own guest-services process.
func Main(m *testing.M) {
	if len(os.Args) != 2 || os.Args[1] != link.Command {
		nettest.Main(m)
	}
	if err := server.Run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Home returns a place for processes, none of which outlives the test.
func Home(t testing.TB) monitor.Home {
	t.Helper()
	nettest.NeedRoot(t)
	// Too long for a socket's path, as one under state_path can be.
	directory, err := os.MkdirTemp("/run", strings.Repeat("guests", 20))
	if err != nil {
		t.Fatal(err)
	}
	home := monitor.Home{Directory: directory, Roles: []string{"test"}}
	t.Cleanup(func() {
		if _, err := home.Release(); err != nil {
			t.Error(err)
		}
	})
	return home
}

// Run runs a monitor, as a starting agent does, until stop is called or the test ends.
func Run(t testing.TB, options monitor.Options) (m *monitor.Monitor, stop func()) {
	m = monitor.New(options)
	m.Inherit()
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = m.Run(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return m, stop
}
