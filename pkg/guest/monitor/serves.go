package monitor

import "netagent/pkg/guest"

// Serves reports whether a running process has an endpoint's sockets.
func (m *Monitor) Serves(key guest.Key) bool {
	e := m.table.lock(key)
	defer m.table.unlock(e)
	return e.servedBy.alive() && len(e.sockets) > 0
}
