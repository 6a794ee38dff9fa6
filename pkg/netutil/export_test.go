package netutil

import (
	"context"
	"errors"
	"time"

	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/spec"
)

// SweepEvery must be called before Run.
func (h *Host) SweepEvery(interval time.Duration) { h.sweepEvery = interval }

// UseIptables has the host write with the programs of one back end, "-nft" or "-legacy".
func (h *Host) UseIptables(variant string) {
	h.firewall = firewall.New(variant)
}

// Occupy takes the namespace, as a Diff does, until the result is called.
func (h *Host) Occupy(ns spec.Namespace) (release func()) {
	rec := h.registry.lock(ns)
	return func() { h.registry.unlock(rec) }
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
	h.registry.mu.Lock()
	defer h.registry.mu.Unlock()
	return len(h.registry.byName) + len(h.registry.byID) + len(h.registry.byPort)
}

// Suspects reports whether a notice about the namespace still waits for its comparison.
func (h *Host) Suspects(ns spec.Namespace) (suspected bool) {
	rec := h.registry.lock(ns)
	defer h.registry.unlock(rec)
	h.registry.update(ns, func(rec *record) { suspected = rec.suspected || rec.firewallDue })
	return suspected
}
