package daemon

import (
	"slices"
	"strings"

	"netagent/cmd/netagent/internal/config"
)

// reloadConfig takes what a running daemon can of the files as they are now, and returns what it is then running on.
// Whatever needs a restart is compared with the start's configuration, and so is named until that restart.
func (d *daemon) reloadConfig(current *config.Config) *config.Config {
	next := current.Reload()
	if err := next.Err(); err != nil {
		d.log.Error("SIGHUP changes nothing, because the configuration is refused", "error", err)
		return current
	}
	for _, role := range next.Roles {
		settings := next.Of(role)
		d.loggers[role].SetDebug(settings.Log.Debug)
		d.source.reconfigure(role, settings)
	}
	d.reloaded.Store(next)
	d.guests.FollowLogLevel()
	if settings := next.Of(config.Metadata); settings != nil {
		d.metadata.SetSharedSecret(settings.Nova.SharedSecret)
	}

	d.log.Debug("the configuration has been read again", "files", next.Files)
	var taken []string
	for _, change := range next.ChangesSince(current) {
		if change.Reloadable {
			taken = append(taken, change.Setting)
		}
	}
	d.log.Info("SIGHUP has reloaded the configuration", "changed", strings.Join(taken, ", "))
	for _, change := range next.ChangesSince(d.Config) {
		if !change.Reloadable {
			d.log.Warn("a changed setting needs a restart", "setting", change.Setting, "at", change.Origin)
		}
	}
	logged := func(diagnostic config.Diagnostic) bool { return slices.Contains(current.Diagnostics, diagnostic) }
	d.logDiagnostics(slices.DeleteFunc(slices.Clone(next.Diagnostics), logged))
	return next
}
