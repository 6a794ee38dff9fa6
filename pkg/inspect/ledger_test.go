package inspect

import (
	"bytes"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestLedgerLogsAStandingErrorOnceAndCountsRepairs(t *testing.T) {
	var log bytes.Buffer
	ledger := NewLedger("l3", "router", slog.New(slog.NewTextHandler(&log, nil)))
	ledger.SyncAsking()
	ledger.SyncListed([]neutron.ID{"a", "b"})
	for range 3 {
		ledger.Record("a", Pass{Err: errors.New("no luck")})
	}
	if sync := ledger.Status().Sync; sync.Ready || sync.Done != 1 || sync.Total != 2 {
		t.Errorf("half-way through: %+v", sync)
	}
	ledger.Record("b", Pass{Repair: true})
	ledger.Record("b", Pass{Repair: true, Changes: make([]spec.Change, 100)})

	status := ledger.Status()
	if !status.Sync.Ready || status.Repairs != 1 || status.Resources[0].State != Failing || status.Resources[1].State != OK {
		t.Errorf("at the end: %+v", status)
	}
	if detail, _ := ledger.Detail("b"); len(detail.Changes) != eventsKept {
		t.Errorf("%d changes are kept", len(detail.Changes))
	}
	if count := strings.Count(log.String(), "no luck"); count != 1 {
		t.Errorf("the error is logged %d times", count)
	}
	ledger.Record("a", Pass{Removed: true})
	if _, ok := ledger.Detail("a"); ok {
		t.Error("a removed router is still there")
	}
}
