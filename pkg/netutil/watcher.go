package netutil

import (
	"bytes"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"netagent/internal/wait"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// record is what the host remembers of a namespace. It holds no descriptor, and so keeps nothing alive.
type record struct {
	name spec.Namespace

	// mu is held while the namespace is compared or written, and guards the fields down to the next gap.
	mu          sync.Mutex
	hasFirewall bool
	// firewall is that of the last plan, less its rules.
	firewall spec.Firewall
	// patchable is set while nothing is known to tell the namespace from its plan.
	patchable bool
	// failedChanges are those that the last Apply could not make. Its caller knows of them, so they are no drift.
	failedChanges []spec.Change

	// The rest is guarded by the watcher's mu. Writing plan takes both, so either is enough to read it.
	plan    *spec.Plan
	users   int
	id      int
	ports   []string
	drifted func()
	// dirty is set from a notice until the comparison. retryFailed has that comparison count failedChanges too.
	dirty, retryFailed bool
	// firewallDue is the same as dirty, for the firewall.
	firewallDue    bool
	addressWatches []*addressWatch
	// expected are the notices that patches have caused, and that have not come yet.
	expected []expectedNotice
	// restsUntil holds back the next comparison.
	restsUntil time.Time
}

// expectedNotice stands for one notice. If a foreign one is taken for it, ours is then taken for a foreign one.
type expectedNotice struct {
	kind  uint16
	about []byte
}

type addressWatch struct {
	address netip.Addr
	wake    chan struct{}
}

// watcher leads from a notice to the namespace that it is about.
type watcher struct {
	mu     sync.Mutex
	byName map[spec.Namespace]*record
	byID   map[int]*record
	// byPort is keyed by deviceSuffix.
	byPort             map[string]*record
	wake, wakeFirewall chan struct{}
}

func newWatcher() *watcher {
	return &watcher{
		byName: map[spec.Namespace]*record{}, byID: map[int]*record{}, byPort: map[string]*record{},
		wake: make(chan struct{}, 1), wakeFirewall: make(chan struct{}, 1),
	}
}

// update changes a record under the lock. A record lasts only while it has a use.
func (w *watcher) update(ns spec.Namespace, change func(*record)) *record {
	w.mu.Lock()
	defer w.mu.Unlock()
	rec := w.byName[ns]
	if rec == nil {
		rec = &record{name: ns}
		w.byName[ns] = rec
	}
	change(rec)
	if rec.users == 0 && rec.plan == nil && rec.drifted == nil && len(rec.addressWatches) == 0 {
		w.dropID(rec)
		w.dropPorts(rec)
		delete(w.byName, ns)
	}
	return rec
}

func (w *watcher) lock(ns spec.Namespace) *record {
	rec := w.update(ns, func(rec *record) { rec.users++ })
	rec.mu.Lock()
	return rec
}

func (w *watcher) unlock(rec *record) {
	rec.mu.Unlock()
	w.update(rec.name, func(rec *record) { rec.users-- })
}

func (w *watcher) dropID(rec *record) {
	if w.byID[rec.id] == rec {
		delete(w.byID, rec.id)
	}
}

func (w *watcher) dropPorts(rec *record) {
	for _, suffix := range rec.ports {
		if w.byPort[suffix] == rec {
			delete(w.byPort, suffix)
		}
	}
	rec.ports = nil
}

// follow has the namespace's notices reach its record. It is called often, since a name can pass to a new namespace.
func (w *watcher) follow(ns spec.Namespace) error {
	id, err := namespace.ID(ns)
	if err != nil {
		return err
	}
	w.update(ns, func(rec *record) {
		if w.byID[id] != rec {
			w.dropID(rec)
			rec.id = id
			w.byID[id] = rec
			rec.wakeAddressWatches(nil)
		}
	})
	return nil
}

// setPlan notes what drift is measured against. With nil nothing is, but the ports stay known for their removal.
func (w *watcher) setPlan(rec *record, plan *spec.Plan) {
	w.mu.Lock()
	defer w.mu.Unlock()
	rec.plan = plan
	if plan == nil {
		return
	}
	w.dropPorts(rec)
	for _, link := range plan.Links {
		if suffix, _ := deviceSuffix(link.Name); link.Port != nil {
			rec.ports = append(rec.ports, suffix)
			w.byPort[suffix] = rec
		}
	}
}

// holdsPort is false once a plan for another namespace has taken the port.
func (w *watcher) holdsPort(ns spec.Namespace, device string) bool {
	suffix, _ := deviceSuffix(device)
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.byPort[suffix] != nil && w.byPort[suffix].name == ns
}

// linkOf finds the planned link behind a device or its outer end.
func (w *watcher) linkOf(device string) (spec.Namespace, spec.Link, bool) {
	suffix, ours := deviceSuffix(device)
	w.mu.Lock()
	defer w.mu.Unlock()
	if rec := w.byPort[suffix]; ours && rec != nil && rec.plan != nil {
		for _, link := range rec.plan.Links {
			if own, _ := deviceSuffix(link.Name); link.Port != nil && own == suffix {
				return rec.name, link, true
			}
		}
	}
	return "", spec.Link{}, false
}

func (w *watcher) forget(rec *record) {
	w.mu.Lock()
	defer w.mu.Unlock()
	rec.drifted = nil
	w.dropID(rec)
}

func (w *watcher) records() []*record {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Values(w.byName))
}

func (w *watcher) isWatched(rec *record) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return rec.drifted != nil
}

// expect has the next notice of a kind that names the address prompt no comparison.
func (w *watcher) expect(rec *record, kind uint16, about netip.Addr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if about.IsValid() && !about.IsUnspecified() {
		rec.expected = append(rec.expected, expectedNotice{kind, about.AsSlice()})
	}
}

// takeExpected needs the lock.
func (rec *record) takeExpected(kind uint16, notice []byte) bool {
	i := slices.IndexFunc(rec.expected, func(e expectedNotice) bool { return e.kind == kind && bytes.Contains(notice, e.about) })
	if i >= 0 {
		rec.expected = slices.Delete(rec.expected, i, i+1)
	}
	return i >= 0
}

// markDirty needs the lock, and takes nil.
func (w *watcher) markDirty(rec *record) {
	if rec != nil {
		rec.dirty = true
		wait.Signal(w.wake)
	}
}

// markAllDirty is for when notices may have been missed, or a failed Apply may now succeed.
func (w *watcher) markAllDirty() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, rec := range w.byName {
		// A first Apply that is under way waits for OVSDB, and needs no second look.
		if rec.plan != nil {
			rec.retryFailed = true
			w.markDirty(rec)
		}
		rec.wakeAddressWatches(nil)
	}
}

func (w *watcher) markPortDirty(device string) {
	if suffix, ours := deviceSuffix(device); ours {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.markDirty(w.byPort[suffix])
	}
}

func (w *watcher) markNamespaceDirty(ns spec.Namespace) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if rec := w.byName[ns]; rec != nil {
		w.markDirty(rec)
		rec.wakeAddressWatches(nil)
	}
}

// markFirewallDue needs the lock, and takes nil.
func (w *watcher) markFirewallDue(rec *record) {
	if rec != nil {
		rec.firewallDue = true
		wait.Signal(w.wakeFirewall)
	}
}

// markFirewallsDue is for when notices of commits may have been missed.
func (w *watcher) markFirewallsDue() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, rec := range w.byName {
		w.markFirewallDue(rec)
	}
}

func (w *watcher) noticeCommit(id int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.markFirewallDue(w.byID[id])
}

// takeDirty returns whom to tell of drift, if the record is dirty and watched. The caller then holds its mu.
func (w *watcher) takeDirty(rec *record) (drifted func(), retryFailed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !rec.dirty || rec.drifted == nil {
		return nil, false
	}
	if time.Now().Before(rec.restsUntil) || !rec.mu.TryLock() {
		w.markDirty(rec) // it rests, or an Apply or a Diff is at work: look again afterwards
		return nil, false
	}
	if rec.plan != nil {
		rec.restsUntil = time.Now().Add(time.Duration(len(rec.plan.Links)) * restPerLink)
	}
	rec.expected = nil // they may be lost, or be those of writes that failed
	retryFailed = rec.retryFailed
	rec.dirty, rec.retryFailed = false, false
	return rec.drifted, retryFailed
}

// takeFirewallDue is takeDirty for the firewall.
func (w *watcher) takeFirewallDue(rec *record) (drifted func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !rec.firewallDue || rec.drifted == nil {
		return nil
	}
	if !rec.mu.TryLock() {
		w.markFirewallDue(rec)
		return nil
	}
	rec.firewallDue = false
	return rec.drifted
}

// wakeAddressWatches wakes those whose address occurs in a notice or, with nil, all. A chance match costs one look.
func (rec *record) wakeAddressWatches(notice []byte) {
	for _, watch := range rec.addressWatches {
		if notice == nil || bytes.Contains(notice, watch.address.AsSlice()) {
			wait.Signal(watch.wake)
		}
	}
}
