package reconcile

import (
	"bytes"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestTrackerLogsAStandingErrorOnceAndCountsRepairs(t *testing.T) {
	var log bytes.Buffer
	tracker := newTracker("l3", "router", slog.New(slog.NewTextHandler(&log, nil)), nil)
	tracker.syncAsking()
	tracker.syncListed([]neutron.ID{"a", "b"})
	for range 3 {
		tracker.Record("a", Pass{Err: errors.New("no luck")})
	}
	if sync := tracker.status().Sync; sync.Ready || sync.Done != 1 || sync.Total != 2 {
		t.Errorf("half-way through: %+v", sync)
	}
	tracker.Record("b", Pass{Repair: true})
	tracker.Record("b", Pass{Repair: true, Changes: make([]spec.Change, 100)})

	status := tracker.status()
	if !status.Sync.Ready || status.Repairs != 1 || status.Resources[0].State != inspect.Failing || status.Resources[1].State != inspect.OK {
		t.Errorf("at the end: %+v", status)
	}
	if detail, _ := tracker.Detail("b"); len(detail.Changes) != eventsKept {
		t.Errorf("%d changes are kept", len(detail.Changes))
	}
	if count := strings.Count(log.String(), "no luck"); count != 1 {
		t.Errorf("the error is logged %d times", count)
	}
	tracker.Record("a", Pass{Removed: true})
	if _, ok := tracker.Detail("a"); ok {
		t.Error("a removed router is still there")
	}
}
