package fwaas

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"netagent/pkg/l3/ext"
	"netagent/pkg/neutron"
)

// rig stands for the server and for the role, whose applies take no kernel and wait for the test.
type rig struct {
	ext.Routers
	t *testing.T
	e *extension

	mu        sync.Mutex
	router    *neutron.Router
	committed []*neutron.FirewallGroup
	listErr   error
	listings  int
	reports   []neutron.FirewallStatus
	dirty     bool
	outcome   enforcement
}

func withRig(t *testing.T, committed *neutron.FirewallGroup, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, router: newRouter(), committed: []*neutron.FirewallGroup{committed}}
		r.e = Settings{Enabled: true}.New(r).(*extension)
		r.e.Attach(ext.Role{Logger: slog.New(slog.DiscardHandler), Routers: r})
		go r.e.Run(t.Context())
		r.e.Notify(neutron.ResyncNeeded{})
		r.pass(time.Second)
		test(r)
	})
}

func (r *rig) locked(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
}

func (r *rig) All() []ext.Router { return []ext.Router{{Router: r.router}} }

func (r *rig) Apply(neutron.ID) { r.locked(func() { r.dirty = true }) }

func (r *rig) FirewallGroups(context.Context) (groups []*neutron.FirewallGroup, err error) {
	r.locked(func() {
		r.listings++
		for _, group := range r.committed {
			groups = append(groups, new(*group))
		}
		err = r.listErr
	})
	return groups, err
}

func (r *rig) SetFirewallGroupStatus(_ context.Context, id neutron.ID, status neutron.FirewallStatus) error {
	r.locked(func() {
		r.reports = append(r.reports, status)
		for _, group := range r.committed {
			if group.ID == id {
				group.Status = status
			}
		}
	})
	return nil
}

func (r *rig) FirewallGroupDeleted(context.Context, neutron.ID) error {
	r.locked(func() { r.reports, r.committed = append(r.reports, "deleted"), nil })
	return nil
}

func (r *rig) commit(group *neutron.FirewallGroup) {
	r.locked(func() { r.committed = []*neutron.FirewallGroup{group} })
}

func (r *rig) cast(group *neutron.FirewallGroup) {
	r.e.Notify(neutron.FirewallGroupChanged{Group: new(*group)})
}

// pass lets time go by, with an apply each second if one is due.
func (r *rig) pass(period time.Duration) {
	for range period / time.Second {
		time.Sleep(time.Second)
		synctest.Wait()
		var due bool
		r.locked(func() { due, r.dirty = r.dirty, false })
		if now := r.outcome; due {
			now.groups = map[neutron.ID]*neutron.FirewallGroup{}
			for _, group := range r.e.groupsOf(r.router) {
				now.groups[group.ID] = group
			}
			r.e.setEnforcement(r.router.ID, now)
		}
		synctest.Wait()
	}
}

func (r *rig) wantReports(want ...neutron.FirewallStatus) {
	r.t.Helper()
	synctest.Wait()
	r.locked(func() {
		if !slices.Equal(r.reports, want) {
			r.t.Errorf("the reports are %v, want %v", r.reports, want)
		}
		r.reports = nil
	})
}

// wantOpen takes 0 for a router without a group.
func (r *rig) wantOpen(port uint16) {
	r.t.Helper()
	var got uint16
	for _, group := range r.e.enforcementOf(r.router.ID).groups {
		got = group.Ingress[0].DestinationPorts.First
	}
	if got != port {
		r.t.Errorf("port %d is open, want %d", got, port)
	}
}

func opening(port uint16, status neutron.FirewallStatus) *neutron.FirewallGroup {
	made := group(eastGroup, eastPort, tcpRule("allow", port))
	made.Status = status
	return made
}

const pending = "PENDING_UPDATE"

func TestAStatusFollowsTheApplyAndIsNotRepeated(t *testing.T) {
	withRig(t, opening(22, "ACTIVE"), func(r *rig) {
		r.wantReports()
		r.cast(opening(80, pending))
		r.commit(opening(80, pending))
		r.wantReports()
		r.pass(time.Second)
		r.wantReports("ACTIVE")

		r.cast(opening(80, pending)) // as for a rule's new name
		r.wantReports("ACTIVE")
		r.pass(5 * time.Minute)
		r.wantReports()
		if r.listings != 11 {
			t.Errorf("%d listings in five minutes", r.listings)
		}
	})
}

func TestAListingFromBeforeTheCommitDoesNotUndoACast(t *testing.T) {
	withRig(t, opening(22, "ACTIVE"), func(r *rig) {
		r.cast(opening(80, pending))
		for range 10 {
			r.e.Notify(neutron.ResyncNeeded{})
			r.pass(time.Second)
			r.wantOpen(80)
		}
		// The group's creation is not committed either.
		r.locked(func() { r.committed = nil })
		r.e.Notify(neutron.ResyncNeeded{})
		r.pass(time.Second)
		r.wantOpen(80)
		r.wantReports("ACTIVE")

		r.commit(opening(80, pending))
		r.pass(pollInterval)
		r.wantOpen(80)
		r.wantReports("ACTIVE")
	})
}

func TestACastThatIsRolledBackGivesWay(t *testing.T) {
	withRig(t, opening(22, "ACTIVE"), func(r *rig) {
		r.pass(pollInterval - 3*time.Second)
		r.cast(opening(80, pending))
		r.pass(castTrust + 2*time.Second)
		r.wantOpen(22)
	})
}

func TestAdminDownIsFoundWithoutACastEvenRightAfterOne(t *testing.T) {
	withRig(t, opening(22, "ACTIVE"), func(r *rig) {
		r.pass(pollInterval - 5*time.Second)
		r.cast(opening(80, pending))
		r.pass(time.Second)
		down := opening(80, "ACTIVE")
		down.AdminStateUp = false
		r.commit(down)
		r.pass(5 * time.Second)
		r.wantReports("ACTIVE", "DOWN")
	})
}

func TestGroupsStayThroughAnOutageAndNewPortsWait(t *testing.T) {
	withRig(t, opening(22, "ACTIVE"), func(r *rig) {
		fetch := func(router *neutron.Router) error { return r.e.Fetch(r.t.Context(), []*neutron.Router{router}, nil) }
		check(r.t, fetch(r.router))
		r.locked(func() { r.listErr = neutron.ErrTimeout })
		r.pass(5 * time.Minute)
		r.wantOpen(22)
		check(r.t, fetch(r.router))

		grown := newRouter()
		grown.Interfaces = append(grown.Interfaces, port(13, 93, "10.0.3.1/24"))
		if err := fetch(grown); !errors.Is(err, neutron.ErrTimeout) {
			t.Errorf("a new port was let in: %v", err)
		}
	})
}

func TestWhoReports(t *testing.T) {
	elsewhere, empty := group(eastGroup, 99), opening(22, pending)
	elsewhere.Status, empty.Ports = pending, nil
	t.Run("not a host without its ports", func(t *testing.T) {
		withRig(t, elsewhere, func(r *rig) {
			r.cast(elsewhere)
			r.pass(time.Minute)
			r.wantReports()
		})
	})
	t.Run("the host that had its last port", func(t *testing.T) {
		withRig(t, opening(22, "ACTIVE"), func(r *rig) {
			r.cast(empty)
			r.wantReports()
			r.pass(time.Second)
			r.wantOpen(0)
			r.wantReports("INACTIVE")
		})
	})
	t.Run("any host, if that one was away", func(t *testing.T) {
		withRig(t, new(*empty), func(r *rig) { r.wantReports("INACTIVE") })
	})
	t.Run("a standby, if the active host has not", func(t *testing.T) {
		withRig(t, opening(22, "ACTIVE"), func(r *rig) {
			r.outcome.bystander = true
			r.cast(opening(80, pending))
			r.commit(opening(80, pending))
			r.pass(time.Second)
			r.wantReports()
			r.pass(pollInterval)
			r.wantReports("ACTIVE")
		})
	})
	t.Run("a deletion, to an older server", func(t *testing.T) {
		withRig(t, opening(22, "ACTIVE"), func(r *rig) {
			r.cast(opening(22, neutron.FirewallPendingDelete))
			r.wantReports()
			r.pass(time.Minute)
			r.wantOpen(0)
			r.wantReports("deleted")
			if len(r.e.groups) > 0 {
				t.Errorf("still known: %v", r.e.groups)
			}
		})
	})
}

func TestAnErrorOutlastsOtherHostsReports(t *testing.T) {
	withRig(t, opening(22, pending), func(r *rig) {
		r.wantReports("ACTIVE")
		r.commit(opening(22, "ERROR"))
		r.pass(time.Minute)
		r.wantReports()

		r.outcome.fault = errors.New("refused")
		r.cast(opening(80, pending))
		r.pass(time.Second)
		r.commit(opening(80, "ACTIVE"))
		r.pass(time.Minute)
		r.wantReports("ERROR", "ERROR")

		r.outcome.fault = nil
		r.Apply(r.router.ID)
		r.pass(time.Second)
		r.wantReports("ACTIVE")
	})
}
