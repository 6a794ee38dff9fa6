package netutil

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"netagent/internal/addr"
	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	// settleTime merges a burst of notices, and bounds how often a namespace is compared.
	settleTime = 500 * time.Millisecond
	// restPerLink lies between two comparisons of a namespace, so that one that keeps growing, as a fip- namespace does in
	// a start, takes a fixed share of the CPU.
	restPerLink = 10 * time.Millisecond
	// sweepsPerRound is how many sweeps it takes until every namespace has been compared in full.
	sweepsPerRound = 8
	// sweepShares is the number of steps that a sweep is spread over, so that it is no burst of work.
	sweepShares = 8
)

// Watch has drifted called when the namespace no longer matches the plan that was last applied. It replaces an
// earlier function, and ends with Remove. The function must not block.
//
// A notice from the kernel or from OVSDB only prompts a comparison, so neither Apply's own writes nor traffic count.
func (h *Host) Watch(ns spec.Namespace, drifted func()) {
	h.watcher.update(ns, func(rec *record) {
		rec.drifted = drifted
		if rec.dirty {
			h.watcher.markDirty(rec)
		}
		if rec.firewallDue {
			h.watcher.markFirewallDue(rec)
		}
	})
}

func (h *Host) watchDrift(ctx context.Context) {
	sweep := time.NewTicker(h.sweepInterval / sweepShares)
	defer sweep.Stop()
	for step := 0; ; {
		select {
		case <-ctx.Done():
			return
		case <-sweep.C:
			h.sweep(step/sweepShares, step%sweepShares)
			step++
		case <-h.watcher.wake:
			wait.For(ctx, settleTime)
			if ctx.Err() != nil {
				return
			}
			for _, rec := range h.watcher.records() {
				panics.Log("comparing "+string(rec.name), func() { h.checkDrift(ctx, rec) })
			}
		}
	}
}

// checkDrift compares a namespace with its plan, if it is dirty and watched.
func (h *Host) checkDrift(ctx context.Context, rec *record) {
	drifted, retryFailed := h.watcher.takeDirty(rec)
	if drifted == nil {
		return
	}
	defer rec.mu.Unlock()
	if rec.plan != nil && h.differs(ctx, rec, retryFailed) && ctx.Err() == nil {
		rec.patchable = false
		drifted()
	}
}

func (h *Host) differs(ctx context.Context, rec *record, retryFailed bool) bool {
	p := h.compare(ctx, *rec.plan)
	known := make(map[spec.Change]bool, len(rec.failedChanges))
	for _, change := range rec.failedChanges {
		known[change] = !retryFailed
	}
	if p.kernel != nil {
		// Someone may have put another namespace under the name.
		if err := h.watcher.follow(rec.name); err != nil {
			return true
		}
	}
	return retryFailed && p.ownerMissing || slices.ContainsFunc(p.changes, func(change spec.Change) bool { return !known[change] })
}

// sweep marks a share of the namespaces dirty, for the changes that send no notice: those with proxy entries each
// time, and the others, for their sysctls, in turns.
func (h *Host) sweep(round, share int) {
	w := h.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, rec := range w.byName {
		if rec.drifted == nil || rec.plan == nil || rec.id%sweepShares != share {
			continue
		}
		if (rec.id/sweepShares+round)%sweepsPerRound == 0 {
			w.markDirty(rec)
			w.markFirewallDue(rec) // in case a repair was lost
		} else if slices.ContainsFunc(rec.plan.Neighbours, func(n spec.Neighbour) bool { return n.Proxy }) {
			w.markDirty(rec)
		}
	}
}

// WatchAddress reports whether a device holds an address, at once and then on each change, until the context ends.
// A missing device or namespace holds nothing, and the watch carries on when it is made. A failed look is retried.
func (h *Host) WatchAddress(ctx context.Context, ns spec.Namespace, device string, address netip.Addr, report func(present bool)) {
	watch := &addressWatch{address: address, wake: make(chan struct{}, 1)}
	h.watcher.update(ns, func(rec *record) { rec.addressWatches = append(rec.addressWatches, watch) })
	defer h.watcher.update(ns, func(rec *record) {
		rec.addressWatches = slices.DeleteFunc(rec.addressWatches, func(other *addressWatch) bool { return other == watch })
	})
	fault := retry.Fault{Log: h.log, Begins: "cannot read a watched address"}
	var reported, last bool
	for {
		var present bool
		var again <-chan time.Time
		err := h.watcher.follow(ns)
		if err == nil {
			present, err = holdsAddress(ns, device, address)
		}
		err = namespace.IgnoreMissing(err)
		fault.Note(err, "namespace", ns, "device", device)
		switch {
		case err != nil:
			// Giving up would leave an HA router's state unknown for good.
			again = time.After(time.Second)
		case !reported || present != last:
			reported = true
			last = present
			report(present)
		}
		select {
		case <-ctx.Done():
			return
		case <-watch.wake:
		case <-again:
		}
	}
}

func holdsAddress(ns spec.Namespace, device string, address netip.Addr) (bool, error) {
	kernel, err := namespace.Netlink(ns)
	if err != nil {
		return false, err
	}
	defer kernel.Close()
	link, linkErr := namespace.LinkByName(kernel, device)
	all, err := namespace.Addresses(kernel)
	return link != nil && slices.ContainsFunc(all, func(held netlink.Addr) bool {
		return held.LinkIndex == link.Attrs().Index && addr.FromIP(held.IP) == address
	}), errors.Join(linkErr, err)
}
