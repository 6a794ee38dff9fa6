package netutil

import "time"

// SweepEvery must be called before Run.
func (h *Host) SweepEvery(interval time.Duration) { h.sweepEvery = interval }

// SweepWhileBusy sweeps once while the namespace is taken, as it is during a Diff.
func (h *Host) SweepWhileBusy(ns Namespace) {
	defer h.registry.unlock(h.registry.lock(ns))
	for share := range sweepShares {
		h.sweep(0, share)
	}
}

// Remembers counts the host's entries about namespaces.
func (h *Host) Remembers() int {
	h.registry.mu.Lock()
	defer h.registry.mu.Unlock()
	return len(h.registry.byName) + len(h.registry.byID) + len(h.registry.byPort)
}

// Suspects reports whether a notice about the namespace still waits for its comparison.
func (h *Host) Suspects(ns Namespace) (suspected bool) {
	rec := h.registry.lock(ns)
	defer h.registry.unlock(rec)
	h.registry.update(ns, func(rec *record) { suspected = rec.suspected })
	return suspected
}
