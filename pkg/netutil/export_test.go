package netutil

import "time"

// SweepEvery must be called before Run.
func (h *Host) SweepEvery(interval time.Duration) { h.sweepEvery = interval }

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
