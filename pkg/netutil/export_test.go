package netutil

import (
	"context"
	"errors"
	"time"

	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/spec"
)

// SetSweepInterval must be called before Run.
func (h *Host) SetSweepInterval(interval time.Duration) { h.sweepInterval = interval }

// UseIptables has the host write with the programs of one back end, "-nft" or "-legacy".
func (h *Host) UseIptables(variant string) {
	h.firewall = firewall.New(variant)
}

// Occupy takes the namespace, as a Diff does, until the result is called.
func (h *Host) Occupy(ns spec.Namespace) (release func()) {
	rec := h.watcher.lock(ns)
	return func() { h.watcher.unlock(rec) }
}

// ApplyUntilTheFlows is an Apply that is killed just before it ends flows.
func (h *Host) ApplyUntilTheFlows(ctx context.Context, plan spec.Plan) error {
	p := h.newPass(ctx, plan)
	defer p.close()
	p.write = true
	p.runStages()
	return errors.Join(p.errs...)
}

// Remembers counts the host's entries about namespaces.
func (h *Host) Remembers() int {
	h.watcher.mu.Lock()
	defer h.watcher.mu.Unlock()
	return len(h.watcher.byName) + len(h.watcher.byID) + len(h.watcher.byPort)
}

// IsDirty reports whether a notice about the namespace still waits for its comparison.
func (h *Host) IsDirty(ns spec.Namespace) (dirty bool) {
	rec := h.watcher.lock(ns)
	defer h.watcher.unlock(rec)
	h.watcher.update(ns, func(rec *record) { dirty = rec.dirty || rec.firewallDue })
	return dirty
}

// ExpectsNotices reports whether some notice of a patch has not come yet.
func (h *Host) ExpectsNotices(ns spec.Namespace) (expects bool) {
	h.watcher.update(ns, func(rec *record) { expects = len(rec.expected) > 0 })
	return expects
}
