package inspect

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const (
	eventsKept       = 12
	changesLogged    = 8
	progressInterval = 5 * time.Second
)

// Ledger keeps what a role has done, and logs it: a line for each pass that changed something, and a standing
// error once. It may be used from any goroutine.
type Ledger struct {
	role, kind string
	log        *slog.Logger
	// Synced, if set before the first sync, is called when a full sync has tried every resource.
	Synced func()

	mutex        sync.Mutex
	accounts     map[neutron.ID]*account
	sharedErrors map[string]string
	repairs      uint64
	sync         Sync
	untried      map[neutron.ID]bool
	syncBegan    time.Time
	loggedAt     time.Time
}

type account struct {
	Resource
	events []Event
}

// NewLedger returns the ledger of a role ("l3") whose resources are of one kind ("router").
func NewLedger(role, kind string, log *slog.Logger) *Ledger {
	return &Ledger{role: role, kind: kind, log: log, accounts: map[neutron.ID]*account{}, sharedErrors: map[string]string{}}
}

func (l *Ledger) account(id neutron.ID) *account {
	if l.accounts[id] == nil {
		l.accounts[id] = &account{Resource: Resource{Kind: l.kind, ID: id, State: Pending}}
	}
	return l.accounts[id]
}

// Restored enters a resource that is served from saved state.
func (l *Ledger) Restored(id neutron.ID) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.account(id).State = Saved
}

// SetHAState notes a router's HA state.
func (l *Ledger) SetHAState(id neutron.ID, state string) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.account(id).HAState = state
}

// Pass is one attempt to make a resource what it should be.
type Pass struct {
	Began   time.Time
	Changes []spec.Change
	// Repair says that the server had asked for nothing new, so that the changes undid someone else's.
	Repair bool
	// Removed ends the resource's account, unless the pass failed.
	Removed bool
	Err     error
}

// Record enters a pass, and counts the resource as tried by the running sync.
func (l *Ledger) Record(id neutron.ID, pass Pass) {
	if errors.Is(pass.Err, context.Canceled) {
		return
	}
	l.mutex.Lock()
	a, now := l.account(id), time.Now()
	if len(pass.Changes) > 0 {
		l.recordChanges(a, pass, now)
	}
	if pass.Err != nil {
		if text := pass.Err.Error(); a.State != Failing || a.LastError != text {
			a.LastError = text
			l.log.Error(l.kind+" failed, and will be retried", l.kind, id, "error", text)
		}
		a.State, a.LastErrorAt = Failing, now
	} else {
		if a.State == Failing {
			l.log.Info(l.kind+" recovered", l.kind, id)
		}
		a.State, a.AppliedAt = OK, now
		if pass.Removed {
			delete(l.accounts, id)
		}
	}
	delete(l.untried, id)
	l.unlockAfterProgress()
}

func (l *Ledger) recordChanges(a *account, pass Pass, now time.Time) {
	for _, change := range telling(pass.Changes, eventsKept) {
		a.events = append(a.events, Event{At: now, Change: change.String(), Repair: pass.Repair})
	}
	a.events = slices.Clone(a.events[max(0, len(a.events)-eventsKept):])
	l.logChanges(l.kind, string(a.ID), pass)
}

// telling picks a few changes. A new namespace's many rules and sysctls would crowd out its ports and addresses.
func telling(changes []spec.Change, most int) []spec.Change {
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

func (l *Ledger) logChanges(kind, name string, pass Pass) {
	var first []string
	for _, change := range telling(pass.Changes, changesLogged) {
		first = append(first, change.String())
	}
	level, verb := slog.LevelInfo, " changed"
	if pass.Removed {
		verb = " removed"
	} else if pass.Repair {
		level, verb = slog.LevelWarn, " repaired"
		l.repairs++
	}
	l.log.Log(context.Background(), level, kind+verb, kind, name,
		"took", time.Since(pass.Began).Round(time.Millisecond), "changes", len(pass.Changes), "first", strings.Join(first, "; "))
}

// RecordShared logs and counts a pass over a namespace that several resources share.
func (l *Ledger) RecordShared(namespace string, pass Pass) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if len(pass.Changes) > 0 {
		l.logChanges("namespace", namespace, pass)
	}
	if pass.Err == nil || errors.Is(pass.Err, context.Canceled) {
		delete(l.sharedErrors, namespace)
	} else if text := pass.Err.Error(); l.sharedErrors[namespace] != text {
		l.sharedErrors[namespace] = text
		l.log.Error("namespace failed, and will be retried", "namespace", namespace, "error", text)
	}
}

// SyncAsking notes that a full sync has begun to ask the server.
func (l *Ledger) SyncAsking() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.sync.Running, l.sync.Done, l.sync.Total, l.untried = true, 0, 0, nil
	l.syncBegan, l.loggedAt = time.Now(), time.Now()
}

// SyncFailed notes why the server gave no complete answer.
func (l *Ledger) SyncFailed(err error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.sync.Error != err.Error() && !errors.Is(err, context.Canceled) {
		l.sync.Error = err.Error()
		l.log.Error("the server gave no usable answer and will be asked again; nothing is removed meanwhile", "error", err)
	}
}

// Answered ends what SyncFailed noted.
func (l *Ledger) Answered() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.sync.Error = ""
}

// SyncListed gives the resources of the running sync, before they are queued. It ends when each has had a Record.
func (l *Ledger) SyncListed(ids []neutron.ID) {
	l.mutex.Lock()
	l.untried = make(map[neutron.ID]bool, len(ids))
	for _, id := range ids {
		l.untried[id] = true
		l.account(id)
	}
	l.sync.Running, l.sync.Total = true, len(l.untried)
	l.unlockAfterProgress()
}

func (l *Ledger) unlockAfterProgress() {
	if l.untried == nil {
		l.mutex.Unlock()
		return
	}
	l.sync.Done = l.sync.Total - len(l.untried)
	finished := len(l.untried) == 0
	if finished {
		l.untried = nil
		l.sync = Sync{Ready: true, Done: l.sync.Total, Total: l.sync.Total, Finished: time.Now()}
		l.log.Info("full sync done", l.kind+"s", l.sync.Total, "took", time.Since(l.syncBegan).Round(time.Millisecond))
	} else if time.Since(l.loggedAt) > progressInterval {
		l.loggedAt = time.Now()
		l.log.Info("full sync under way", "done", l.sync.Done, l.kind+"s", l.sync.Total)
	}
	l.mutex.Unlock()
	if finished && l.Synced != nil {
		l.Synced()
	}
}

// Status returns the part of a role's status that the ledger knows: all but the queue and the outcomes.
func (l *Ledger) Status() RoleStatus {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	resources := make([]Resource, 0, len(l.accounts))
	for _, a := range l.accounts {
		resources = append(resources, a.Resource)
	}
	slices.SortFunc(resources, func(a, b Resource) int { return cmp.Compare(a.ID, b.ID) })
	return RoleStatus{Role: l.role, Sync: l.sync, Repairs: l.repairs, Resources: resources}
}

// Detail returns a resource with its recent changes, for the role to add its interfaces to.
func (l *Ledger) Detail(id neutron.ID) (Detail, bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	a, ok := l.accounts[id]
	if !ok {
		return Detail{}, false
	}
	return Detail{Resource: a.Resource, Interfaces: []Interface{}, Changes: append([]Event{}, a.events...)}, true
}
