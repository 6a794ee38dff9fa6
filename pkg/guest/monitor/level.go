package monitor

import (
	"context"
	"log/slog"

	"netagent/pkg/guest/link"
)

func (m *Monitor) logLevel() slog.Level {
	if m.options.Logger.Enabled(context.Background(), slog.LevelDebug) {
		return slog.LevelDebug
	}
	return slog.LevelInfo
}

// FollowLogLevel has the process log at the level that Options.Logger has now.
func (m *Monitor) FollowLogLevel() {
	for _, p := range m.processes() {
		// A predecessor may be of a build that lacks the call.
		if !p.isPredecessor {
			_, _ = call(p, link.SetLogLevel, m.logLevel()) // a process that fails is replaced, and its successor told
		}
	}
}
