package pd

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"

	"netagent/internal/panics"
)

// reporter tells a subnet's prefixes in order, apart from the session: a lease must not run out while nobody listens.
type reporter struct {
	ended context.Context
	tell  func(netip.Prefix)

	// next is set while a call waits for its turn.
	next  atomic.Pointer[netip.Prefix]
	turn  sync.Mutex
	calls sync.WaitGroup
}

// report never blocks. It replaces a prefix that still waits to be told.
func (r *reporter) report(prefix netip.Prefix) {
	if r.next.Swap(&prefix) == nil {
		r.calls.Go(func() { panics.Log("the report of a delegated prefix", r.tellNext) })
	}
}

func (r *reporter) tellNext() {
	r.turn.Lock()
	defer r.turn.Unlock()
	prefix := r.next.Swap(nil)
	if r.ended.Err() == nil {
		r.tell(*prefix)
	}
}
