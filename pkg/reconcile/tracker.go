package reconcile

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const (
	eventsKept       = 12
	changesLogged    = 8
	progressInterval = 5 * time.Second
)

// Tracker keeps what a role has done, and logs it: a line for each pass that changed something, and a standing
// error once. It may be used from any goroutine.
type Tracker struct {
	role, kind string
	log        *slog.Logger
	synced     func()

	mu           sync.Mutex
	resources    map[neutron.ID]*resourceStatus
	sharedErrors map[string]string
	repairs      uint64
	sync         inspect.Sync
	// untried is nil unless a full sync has had its listing, and is not done.
	untried   map[neutron.ID]bool
	syncBegan time.Time
	loggedAt  time.Time
}

type resourceStatus struct {
	inspect.Resource
	events []inspect.Event
}

func newTracker(role, kind string, log *slog.Logger, synced func()) *Tracker {
	if synced == nil {
		synced = func() {}
	}
	return &Tracker{
		role: role, kind: kind, log: log, synced: synced,
		resources: map[neutron.ID]*resourceStatus{}, sharedErrors: map[string]string{},
	}
}

func (t *Tracker) resource(id neutron.ID) *resourceStatus {
	if t.resources[id] == nil {
		t.resources[id] = &resourceStatus{Resource: inspect.Resource{Kind: t.kind, ID: id, State: inspect.Pending}}
	}
	return t.resources[id]
}

// Restored enters a resource that is served from saved state.
func (t *Tracker) Restored(id neutron.ID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.resource(id).State = inspect.Saved
}

// SetHAState notes a router's HA state.
func (t *Tracker) SetHAState(id neutron.ID, state string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.resource(id).HAState = state
}

// Pass is one attempt to make a resource what it should be.
type Pass struct {
	// Began is set by the loop for its own applies.
	Began   time.Time
	Changes []spec.Change
	// Repair says that the server had asked for nothing new, so that the changes undid someone else's.
	Repair bool
	// Removed ends the resource's status, unless the pass failed.
	Removed bool
	// Skipped says that there is nothing to apply yet. Only an error is recorded then.
	Skipped bool
	Err     error
}

// Record enters a pass, and counts the resource as tried by the running sync.
func (t *Tracker) Record(id neutron.ID, pass Pass) {
	if errors.Is(pass.Err, context.Canceled) {
		return
	}
	if t.record(id, pass) {
		t.synced()
	}
}

func (t *Tracker) record(id neutron.ID, pass Pass) (syncDone bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.resource(id)
	now := time.Now()
	if len(pass.Changes) > 0 {
		t.recordChanges(r, pass, now)
	}
	if pass.Err != nil {
		if text := pass.Err.Error(); r.State != inspect.Failing || r.LastError != text {
			r.LastError = text
			t.log.Error(t.kind+" failed, and will be retried", t.kind, id, "error", text)
		}
		r.State = inspect.Failing
		r.LastErrorAt = now
	} else {
		if r.State == inspect.Failing {
			t.log.Info(t.kind+" recovered", t.kind, id)
		}
		r.State = inspect.OK
		r.AppliedAt = now
		if pass.Removed {
			delete(t.resources, id)
		}
	}
	delete(t.untried, id)
	return t.progress()
}

func (t *Tracker) recordChanges(r *resourceStatus, pass Pass, now time.Time) {
	for _, change := range mainChanges(pass.Changes, eventsKept) {
		r.events = append(r.events, inspect.Event{At: now, Change: change.String(), Repair: pass.Repair})
	}
	r.events = slices.Clone(r.events[max(0, len(r.events)-eventsKept):])
	t.logChanges(t.kind, string(r.ID), pass)
}

// mainChanges picks a few changes. A new namespace's many rules and sysctls would crowd out its ports and addresses.
func mainChanges(changes []spec.Change, most int) []spec.Change {
	if len(changes) <= most {
		return changes
	}
	var main, routine []spec.Change
	for _, change := range changes {
		if change.Kind == spec.KindFirewall || change.Kind == spec.KindSysctl {
			routine = append(routine, change)
		} else {
			main = append(main, change)
		}
	}
	return append(main, routine...)[:most]
}

func (t *Tracker) logChanges(kind, name string, pass Pass) {
	var first []string
	for _, change := range mainChanges(pass.Changes, changesLogged) {
		first = append(first, change.String())
	}
	level, verb := slog.LevelInfo, " changed"
	if pass.Removed {
		verb = " removed"
	} else if pass.Repair {
		level, verb = slog.LevelWarn, " repaired"
		t.repairs++
	}
	t.log.Log(context.Background(), level, kind+verb, kind, name,
		"took", time.Since(pass.Began).Round(time.Millisecond), "changes", len(pass.Changes), "first", strings.Join(first, "; "))
}

// RecordShared logs and counts a pass over a namespace that several resources share.
func (t *Tracker) RecordShared(namespace string, pass Pass) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(pass.Changes) > 0 {
		t.logChanges("namespace", namespace, pass)
	}
	if pass.Err == nil || errors.Is(pass.Err, context.Canceled) {
		delete(t.sharedErrors, namespace)
	} else if text := pass.Err.Error(); t.sharedErrors[namespace] != text {
		t.sharedErrors[namespace] = text
		t.log.Error("namespace failed, and will be retried", "namespace", namespace, "error", text)
	}
}

// syncAsking notes that a full sync has begun to ask the server.
func (t *Tracker) syncAsking() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sync.Running = true
	t.sync.Done, t.sync.Total = 0, 0
	t.untried = nil
	t.syncBegan = time.Now()
	t.loggedAt = t.syncBegan
}

// serverFailed notes why the server gave no complete answer.
func (t *Tracker) serverFailed(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.sync.Error != err.Error() && !errors.Is(err, context.Canceled) {
		t.sync.Error = err.Error()
		t.log.Error("the server gave no usable answer and will be asked again; nothing is removed meanwhile", "error", err)
	}
}

// serverAnswered ends what serverFailed noted.
func (t *Tracker) serverAnswered() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sync.Error = ""
}

// syncListed gives the resources of the running sync, before they are queued. It ends when each has had a Record.
func (t *Tracker) syncListed(ids []neutron.ID) (syncDone bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.untried = make(map[neutron.ID]bool, len(ids))
	for _, id := range ids {
		t.untried[id] = true
		t.resource(id)
	}
	t.sync.Running = true
	t.sync.Total = len(t.untried)
	return t.progress()
}

// progress needs t.mu.
func (t *Tracker) progress() (syncDone bool) {
	if t.untried == nil {
		return false
	}
	t.sync.Done = t.sync.Total - len(t.untried)
	if len(t.untried) == 0 {
		t.untried = nil
		t.sync = inspect.Sync{Ready: true, Done: t.sync.Total, Total: t.sync.Total, Finished: time.Now()}
		t.log.Info("full sync done", t.kind+"s", t.sync.Total, "took", time.Since(t.syncBegan).Round(time.Millisecond))
		return true
	}
	if time.Since(t.loggedAt) > progressInterval {
		t.loggedAt = time.Now()
		t.log.Info("full sync under way", "done", t.sync.Done, t.kind+"s", t.sync.Total)
	}
	return false
}

func (t *Tracker) isFailing(id neutron.ID) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.resources[id]
	return r != nil && r.State == inspect.Failing
}

func (t *Tracker) status() inspect.RoleStatus {
	t.mu.Lock()
	defer t.mu.Unlock()
	resources := make([]inspect.Resource, 0, len(t.resources))
	for _, r := range t.resources {
		resources = append(resources, r.Resource)
	}
	slices.SortFunc(resources, func(a, b inspect.Resource) int { return cmp.Compare(a.ID, b.ID) })
	return inspect.RoleStatus{Role: t.role, Sync: t.sync, Repairs: t.repairs, Resources: resources}
}

// Detail returns a resource with its recent changes, for the role to add its interfaces to.
func (t *Tracker) Detail(id neutron.ID) (inspect.Detail, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r, ok := t.resources[id]
	if !ok {
		return inspect.Detail{}, false
	}
	return inspect.Detail{Resource: r.Resource, Interfaces: []inspect.Interface{}, Changes: append([]inspect.Event{}, r.events...)}, true
}
