package netutil

import (
	"bytes"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// record is what the host remembers of a namespace. It holds no descriptor, and so keeps nothing alive.
type record struct {
	name spec.Namespace

	// turn is held while the namespace is compared or written, and guards the two fields below it.
	turn        sync.Mutex
	hasFirewall bool
	// unmet are the differences that the last Apply failed to remove. Its caller knows of them, so they are no drift.
	unmet []spec.Change

	// The rest is guarded by the registry's lock. Writing plan takes turn as well, so either is enough to read it.
	plan    *spec.Plan
	users   int
	id      int
	hasID   bool
	ports   []string
	drifted func()
	// suspected is set from a notice until the comparison. retry has that comparison count unmet differences too.
	suspected, retry bool
	// firewallDue is the same as suspected, for the firewall.
	firewallDue    bool
	addressWatches []*addressWatch
}

type addressWatch struct {
	address netip.Addr
	wake    chan struct{}
}

// registry leads from a notice to the namespace that it is about.
type registry struct {
	mu     sync.Mutex
	byName map[spec.Namespace]*record
	byID   map[int]*record
	// byPort is keyed by deviceSuffix.
	byPort                     map[string]*record
	suspects, firewallSuspects chan struct{}
}

func newRegistry() *registry {
	return &registry{
		byName: map[spec.Namespace]*record{}, byID: map[int]*record{}, byPort: map[string]*record{},
		suspects: make(chan struct{}, 1), firewallSuspects: make(chan struct{}, 1),
	}
}

func nudge(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// update changes a record under the lock. A record lasts only while it has a use.
func (r *registry) update(ns spec.Namespace, change func(*record)) *record {
	r.mu.Lock()
	defer r.mu.Unlock()
	rec := r.byName[ns]
	if rec == nil {
		rec = &record{name: ns}
		r.byName[ns] = rec
	}
	change(rec)
	if rec.users == 0 && rec.plan == nil && rec.drifted == nil && len(rec.addressWatches) == 0 {
		r.dropID(rec)
		r.dropPorts(rec)
		delete(r.byName, ns)
	}
	return rec
}

func (r *registry) lock(ns spec.Namespace) *record {
	rec := r.update(ns, func(rec *record) { rec.users++ })
	rec.turn.Lock()
	return rec
}

func (r *registry) unlock(rec *record) {
	rec.turn.Unlock()
	r.update(rec.name, func(rec *record) { rec.users-- })
}

func (r *registry) dropID(rec *record) {
	if rec.hasID && r.byID[rec.id] == rec {
		delete(r.byID, rec.id)
	}
	rec.hasID = false
}

func (r *registry) dropPorts(rec *record) {
	for _, suffix := range rec.ports {
		if r.byPort[suffix] == rec {
			delete(r.byPort, suffix)
		}
	}
	rec.ports = nil
}

// follow has the namespace's notices reach its record. It is called often, since a name can pass to a new namespace.
func (r *registry) follow(ns spec.Namespace) error {
	id, err := namespace.ID(ns)
	if err != nil {
		return err
	}
	r.update(ns, func(rec *record) {
		if r.byID[id] != rec {
			r.dropID(rec)
			rec.id, rec.hasID, r.byID[id] = id, true, rec
			rec.wakeAddressWatches(nil)
		}
	})
	return nil
}

// setPlan notes what drift is measured against. With nil nothing is, but the ports stay known for their removal.
func (r *registry) setPlan(rec *record, plan *spec.Plan) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if rec.plan = plan; plan == nil {
		return
	}
	r.dropPorts(rec)
	for _, link := range plan.Links {
		if suffix, _ := deviceSuffix(link.Name); link.Port != nil {
			rec.ports, r.byPort[suffix] = append(rec.ports, suffix), rec
		}
	}
}

// holdsPort is false once a plan for another namespace has taken the port.
func (r *registry) holdsPort(ns spec.Namespace, device string) bool {
	suffix, _ := deviceSuffix(device)
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byPort[suffix] != nil && r.byPort[suffix].name == ns
}

// linkOf finds the planned link behind a device or its outer end.
func (r *registry) linkOf(device string) (spec.Namespace, spec.Link, bool) {
	suffix, ours := deviceSuffix(device)
	r.mu.Lock()
	defer r.mu.Unlock()
	if rec := r.byPort[suffix]; ours && rec != nil && rec.plan != nil {
		for _, link := range rec.plan.Links {
			if own, _ := deviceSuffix(link.Name); link.Port != nil && own == suffix {
				return rec.name, link, true
			}
		}
	}
	return "", spec.Link{}, false
}

func (r *registry) forget(rec *record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	rec.drifted = nil
	r.dropID(rec)
}

func (r *registry) records() []*record {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.byName))
}

// suspect needs the lock, and takes nil.
func (r *registry) suspect(rec *record) {
	if rec != nil {
		rec.suspected = true
		nudge(r.suspects)
	}
}

// suspectAll is for when notices may have been missed, or a failed Apply may now succeed.
func (r *registry) suspectAll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, rec := range r.byName {
		// A first Apply that is under way waits for OVSDB, and needs no second look.
		if rec.plan != nil {
			rec.retry = true
			r.suspect(rec)
		}
		rec.wakeAddressWatches(nil)
	}
}

func (r *registry) suspectPort(device string) {
	if suffix, ours := deviceSuffix(device); ours {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.suspect(r.byPort[suffix])
	}
}

func (r *registry) suspectName(ns spec.Namespace) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if rec := r.byName[ns]; rec != nil {
		r.suspect(rec)
		rec.wakeAddressWatches(nil)
	}
}

// suspectFirewall needs the lock, and takes nil.
func (r *registry) suspectFirewall(rec *record) {
	if rec != nil {
		rec.firewallDue = true
		nudge(r.firewallSuspects)
	}
}

// suspectFirewalls is for when notices of commits may have been missed.
func (r *registry) suspectFirewalls() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, rec := range r.byName {
		r.suspectFirewall(rec)
	}
}

func (r *registry) noticeCommit(id int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.suspectFirewall(r.byID[id])
}

// takeSuspect returns whom to tell of drift, if the record is suspected and watched. The caller then holds its turn.
func (r *registry) takeSuspect(rec *record) (drifted func(), retry bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !rec.suspected || rec.drifted == nil {
		return nil, false
	}
	if !rec.turn.TryLock() {
		r.suspect(rec) // an Apply or a Diff is at work: look again afterwards
		return nil, false
	}
	retry = rec.retry
	rec.suspected, rec.retry = false, false
	return rec.drifted, retry
}

// takeFirewallSuspect is takeSuspect for the firewall.
func (r *registry) takeFirewallSuspect(rec *record) (drifted func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !rec.firewallDue || rec.drifted == nil {
		return nil
	}
	if !rec.turn.TryLock() {
		r.suspectFirewall(rec)
		return nil
	}
	rec.firewallDue = false
	return rec.drifted
}

// wakeAddressWatches wakes those whose address occurs in a notice or, with nil, all. A chance match costs one look.
func (rec *record) wakeAddressWatches(notice []byte) {
	for _, watch := range rec.addressWatches {
		if notice == nil || bytes.Contains(notice, watch.address.AsSlice()) {
			nudge(watch.wake)
		}
	}
}
