package budget

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

const (
	// overloadMemory is how long an overload is listed after its end.
	overloadMemory = time.Minute
	// maxListed bounds the list of one service, and so the metrics' series.
	maxListed = 10
	// maxLead bounds how long a guest that has stopped is named in the place of one that goes on.
	maxLead = 100
)

// Blame is told of each guest that a tenant's limit refuses or delays. It may be nil.
type Blame func(guest netip.Addr)

func (b Blame) note(guest netip.Addr) {
	if b != nil {
		b(guest)
	}
}

type overloads struct {
	mu       sync.Mutex
	byTenant map[neutron.ID]*overload
}

// overload finds the guest that meets the limits most by a majority vote (Boyer and Moore), which needs no table.
type overload struct {
	inspect.Overload
	lead int
}

// Blame returns what lists a "network" or a "router" among the Overloads.
func (c *Counters[R]) Blame(kind string, id neutron.ID) Blame {
	return func(guest netip.Addr) {
		c.overloads.note(inspect.Overload{Service: c.service, Kind: kind, ID: id}, guest)
	}
}

func (o *overloads) note(tenant inspect.Overload, guest netip.Addr) {
	o.mu.Lock()
	defer o.mu.Unlock()
	entry := o.byTenant[tenant.ID]
	if entry == nil || entry.expired() {
		o.forget()
		entry = &overload{Overload: tenant}
		o.byTenant[tenant.ID] = entry
	}
	entry.Count++
	entry.LastAt = time.Now()
	if entry.lead == 0 {
		entry.Guest = guest
	}
	if entry.Guest == guest {
		entry.lead = min(entry.lead+1, maxLead)
	} else {
		entry.lead--
	}
}

func (o *overload) expired() bool { return time.Since(o.LastAt) >= overloadMemory }

// forget needs o.mu held.
func (o *overloads) forget() {
	maps.DeleteFunc(o.byTenant, func(_ neutron.ID, entry *overload) bool { return entry.expired() })
}

// Overloads lists the tenants that have lately met a limit, the worst first.
func (c *Counters[R]) Overloads() (list []inspect.Overload) {
	o := &c.overloads
	o.mu.Lock()
	defer o.mu.Unlock()
	o.forget()
	for _, entry := range o.byTenant {
		list = append(list, entry.Overload)
	}
	slices.SortFunc(list, func(a, b inspect.Overload) int { return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.ID, b.ID)) })
	return list[:min(len(list), maxListed)]
}
