package store

import (
	"time"

	"netagent/pkg/neutron"
)

// A tombstone outlives every late notice and answer: it lasts one to two of these spans, unless twice maxTombstones
// come first.
const (
	tombstoneSpan = time.Hour
	maxTombstones = 25_000
)

// tombstones remembers when things went, in two generations of which the older is dropped whole.
type tombstones struct {
	young, old map[neutron.ID]Sequence
	youngSince time.Time
}

func (t *tombstones) add(id neutron.ID, at Sequence) {
	if len(t.young) >= maxTombstones || time.Since(t.youngSince) > tombstoneSpan {
		*t = tombstones{young: map[neutron.ID]Sequence{}, old: t.young, youngSince: time.Now()}
	}
	t.young[id] = at
}

// at is zero for what has no tombstone.
func (t *tombstones) at(id neutron.ID) Sequence { return max(t.young[id], t.old[id]) }

func (t *tombstones) remove(id neutron.ID) {
	delete(t.young, id)
	delete(t.old, id)
}
