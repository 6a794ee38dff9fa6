package netutil

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
)

const (
	// settleTime merges a burst of notices, and bounds how often a namespace is compared.
	settleTime = 500 * time.Millisecond
	// sweepsPerRound is how many sweeps it takes until every namespace has been compared in full.
	sweepsPerRound = 8
	// sweepShares is the number of steps that a sweep is spread over, so that it is no burst of work.
	sweepShares = 8
)

// Watch has drifted called when the namespace no longer matches the plan that was last applied. It replaces an
// earlier function, and ends with Remove. The function must not block.
//
// A notice from the kernel or from OVSDB only prompts a comparison, so neither Apply's own writes nor traffic count.
func (h *Host) Watch(ns Namespace, drifted func()) {
	h.registry.update(ns, func(rec *record) {
		if rec.drifted = drifted; rec.suspected {
			h.registry.suspect(rec)
		}
	})
}

func (h *Host) lookForDrift(ctx context.Context) {
	sweep := time.NewTicker(h.sweepEvery / sweepShares)
	defer sweep.Stop()
	for step := 0; ; {
		select {
		case <-ctx.Done():
			return
		case <-sweep.C:
			h.sweep(step/sweepShares, step%sweepShares)
			step++
		case <-h.registry.suspects:
			select {
			case <-ctx.Done():
			case <-time.After(settleTime):
				for _, rec := range h.registry.records() {
					h.examine(ctx, rec)
				}
			}
		}
	}
}

// examine compares a namespace with its plan, if it is suspected and watched.
func (h *Host) examine(ctx context.Context, rec *record) {
	r := h.registry
	r.mu.Lock()
	drifted, retry, unswept := rec.drifted, rec.retry, rec.unswept
	due := rec.suspected && drifted != nil
	if due && !rec.turn.TryLock() {
		r.suspect(rec) // an Apply or a Diff is at work: look again afterwards
		due = false
	} else if due {
		rec.suspected, rec.retry, rec.unswept = false, false, false
	}
	r.mu.Unlock()
	if !due {
		return
	}
	differs := rec.plan != nil && (unswept && h.firewallChanged(rec) || h.differs(ctx, rec, retry))
	rec.turn.Unlock()
	if differs && ctx.Err() == nil {
		drifted()
	}
}

func (h *Host) differs(ctx context.Context, rec *record, retry bool) bool {
	p := h.compare(ctx, *rec.plan)
	known := make(map[Change]bool, len(rec.unmet))
	for _, change := range rec.unmet {
		known[change] = !retry
	}
	if p.kernel != nil {
		// Someone may have put another namespace under the name.
		if err := h.registry.follow(rec.name); err != nil {
			return true
		}
	}
	return retry && p.unmarked || slices.ContainsFunc(p.changes, func(change Change) bool { return !known[change] })
}

// sweep looks at a share of the namespaces for what sends no notice: for changes to the firewall and to proxy entries
// each time, and to sysctls in turns.
func (h *Host) sweep(round, share int) {
	r := h.registry
	for _, rec := range r.records() {
		r.mu.Lock()
		drifted, plan := rec.drifted, rec.plan
		due := drifted != nil && plan != nil && rec.id%sweepShares == share
		if due && ((rec.id/sweepShares+round)%sweepsPerRound == 0 || slices.ContainsFunc(plan.Neighbours, func(n Neighbour) bool { return n.Proxy })) {
			r.suspect(rec)
		}
		if due && !rec.turn.TryLock() {
			// Whoever is at work may only be reading, and the next sweep would come too late.
			rec.unswept, due = true, false
			r.suspect(rec)
		}
		r.mu.Unlock()
		if !due {
			continue
		}
		changed := h.firewallChanged(rec)
		rec.turn.Unlock()
		if changed {
			drifted()
		}
	}
}

// firewallChanged needs the record's turn.
func (h *Host) firewallChanged(rec *record) bool {
	return rec.hasFirewall && h.firewall.changed(rec.name)
}

// WatchAddress reports whether a device holds an address, at once and then on each change, until the context ends.
// A missing device or namespace holds nothing, and the watch carries on when it is made. A failed look is retried.
func (h *Host) WatchAddress(ctx context.Context, ns Namespace, device string, address netip.Addr, report func(present bool)) {
	watch := &addressWatch{address: address, wake: make(chan struct{}, 1)}
	h.registry.update(ns, func(rec *record) { rec.addressWatches = append(rec.addressWatches, watch) })
	defer h.registry.update(ns, func(rec *record) {
		rec.addressWatches = slices.DeleteFunc(rec.addressWatches, func(other *addressWatch) bool { return other == watch })
	})
	var reported, last, failing bool
	for {
		var present bool
		var again <-chan time.Time
		err := h.registry.follow(ns)
		if err == nil {
			present, err = ns.holds(device, address)
		}
		switch err = unless(err, fs.ErrNotExist); {
		case err != nil:
			// Giving up would leave an HA router's state unknown for good.
			if !failing {
				h.log.Warn("cannot read a watched address", "namespace", ns, "device", device, "error", err)
			}
			again = time.After(time.Second)
		case !reported || present != last:
			reported, last = true, present
			report(present)
		}
		failing = err != nil
		select {
		case <-ctx.Done():
			return
		case <-watch.wake:
		case <-again:
		}
	}
}

func (n Namespace) holds(device string, address netip.Addr) (bool, error) {
	kernel, err := n.routeHandle()
	if err != nil {
		return false, err
	}
	defer kernel.Close()
	link, linkErr := foundLink(kernel.LinkByName(device))
	all, err := dumpAddresses(kernel)
	return link != nil && slices.ContainsFunc(all, func(held netlink.Addr) bool {
		return held.LinkIndex == link.Attrs().Index && addressOfIP(held.IP) == address
	}), errors.Join(linkErr, err)
}
