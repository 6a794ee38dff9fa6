package unit

import (
	"context"
	"errors"
	"os"
	"slices"

	"netagent/cmd/netagent/internal/config"
)

// TakeoverVariable is set by the unit, so that a daemon that is started in any other way stops no unit.
const TakeoverVariable = "NETAGENT_REPLACES_STOCK_UNITS"

// Takeover is one start of the daemon by its unit. Until it has Synced, a failure brings the stock agents back.
type Takeover struct {
	record Record
	// stock are the roles whose stock units run, or are about to.
	stock []config.Role
	// installed are the roles that have a stock unit.
	installed []config.Role
	// Running says that one of them does run, so that a bad start would harm a host that works.
	Running bool
	// outdated says that systemd may not have read the stock units' drop-ins, without which they do not hand over.
	outdated bool
}

// BeginTakeover notes which stock units are in the way, and stops none.
func (r Record) BeginTakeover(ctx context.Context, roles []config.Role) (*Takeover, error) {
	t := &Takeover{record: r}
	var err error
	t.stock, err = stockWhere(ctx, roles, func(role config.Role, unit state) bool {
		if unit.installed {
			t.installed = append(t.installed, role)
		}
		t.Running = t.Running || unit.active
		t.outdated = t.outdated || unit.installed && unit.outdated
		return unit.active || unit.queued
	})
	if err != nil {
		return nil, err
	}
	if t.Running && r.read(syncedEntry) == "" {
		err = r.write(liveSwitchEntry, "yes")
	}
	replaced := slices.Concat(r.roles(replacedEntry), t.stock)
	return t, errors.Join(err, r.writeRoles(servedEntry, roles), r.writeRoles(replacedEntry, replaced))
}

// StopStock returns when the stock units have stopped. At boot it cancels their start.
func (t *Takeover) StopStock(ctx context.Context) error {
	if t.outdated {
		if _, err := systemctl(ctx, "daemon-reload"); err != nil {
			return err
		}
	}
	return order(ctx, t.stock, "stop")
}

// OnTrial reports whether stock agents wait to come back, and can do all of the daemon's work.
func (t *Takeover) OnTrial() bool {
	return len(t.record.roles(replacedEntry)) > 0 && t.record.stockSuffices(t.installed)
}

// Synced ends the trial. From now on systemd answers a failure with a restart.
func (t *Takeover) Synced() error {
	return errors.Join(t.record.write(syncedEntry, os.Getenv("INVOCATION_ID")), t.record.endTrial())
}
