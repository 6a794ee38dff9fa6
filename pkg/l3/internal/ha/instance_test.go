package ha

import (
	"errors"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"netagent/internal/state"
)

func TestBecomingActiveIsToldToConntrackdUntilItListens(t *testing.T) {
	const router = "11111111-1111-4111-8111-111111111111"
	folder := t.TempDir()
	store, err := state.Open(folder, "host", slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	instance := New(Options{ConfsPath: folder, Conntrackd: true}, store, router)

	// The stand-in for the daemon says when its command line can be read, and ends with its input.
	daemon := exec.Command("sh", "-c", "echo; read line", router)
	input, inputErr := daemon.StdinPipe()
	output, outputErr := daemon.StdoutPipe()
	if err := errors.Join(inputErr, outputErr, daemon.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = input.Close(), daemon.Wait() })
	_, readErr := output.Read(make([]byte, 1))
	// The stand-in for its client fails until the file of orders exists.
	orders := filepath.Join(folder, "orders")
	t.Setenv("PATH", folder)
	if err := errors.Join(readErr,
		store.WriteFile(instance.path("conntrackd.pid"), []byte(strconv.Itoa(daemon.Process.Pid)), 0o644),
		os.WriteFile(filepath.Join(folder, "conntrackd"), []byte("#!/bin/sh\n[ -e "+orders+" ] && printf %s $3 >>"+orders), 0o755),
	); err != nil {
		t.Fatal(err)
	}

	if instance.Entered(t.Context(), true) == nil {
		t.Fatal("conntrackd's failure is not reported")
	}
	if err := errors.Join(os.WriteFile(orders, nil, 0o644), instance.Entered(t.Context(), true), instance.Entered(t.Context(), true)); err != nil {
		t.Fatal(err)
	}
	if given, _ := os.ReadFile(orders); string(given) != "-R-B" {
		t.Errorf("conntrackd was given %q, want -R and -B once", given)
	}
}
