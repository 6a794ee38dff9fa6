package standalone

import (
	"cmp"
	"encoding/binary"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"netagent/pkg/guest"
	"netagent/pkg/neutron"
)

const (
	// offerTime is how long an address is kept for a machine that has only asked for it.
	offerTime = time.Minute
	// declinedTime is how long an address is left alone that a machine has found in use.
	declinedTime = 10 * time.Minute
	// A network's pool takes so many new machines, and as many other changes, in a second and at once.
	changeRate, changeBurst = 10, 64
)

// lease stays its machine's after it has expired, until the address is needed for another.
type lease struct {
	MAC       neutron.MAC `json:"mac_address"`
	Address   netip.Addr  `json:"ip_address"`
	Hostname  string      `json:"hostname,omitempty"`
	ExpiresAt time.Time   `json:"expires_at"`
	// Offered is set until the machine has taken the address.
	Offered bool `json:"offered,omitempty"`

	// keptUntil outranks ExpiresAt, and is not saved.
	keptUntil time.Time
	// takenAt is when the machine took the address.
	takenAt time.Time
}

func (l *lease) expired(now time.Time) bool { return now.After(l.ExpiresAt) && now.After(l.keptUntil) }

// ledger holds one network's leases. No claim ever takes the address or the name of a lease that has not expired.
type ledger struct {
	pool              *pool
	leases            map[neutron.MAC]*lease
	declinedUntil     map[netip.Addr]time.Time
	arrivals, changes *rate.Limiter
	// fullAt is when a machine was last turned away for want of an address.
	fullAt time.Time
}

// impersonable are names that other machines look up by themselves, and trust.
var impersonable = []string{"wpad", "isatap"}

// claimedName returns "" unless the first label of a machine's text is a harmless host name.
func claimedName(text string) string {
	label, _, _ := strings.Cut(strings.TrimRight(text, "\x00"), ".")
	if label = impliedDNSName(label); slices.Contains(impersonable, label) {
		return ""
	}
	return label
}

func newLedger() *ledger {
	return &ledger{
		leases: map[neutron.MAC]*lease{}, declinedUntil: map[netip.Addr]time.Time{},
		arrivals: rate.NewLimiter(changeRate, changeBurst), changes: rate.NewLimiter(changeRate, changeBurst),
	}
}

func (d *ledger) sorted() []*lease {
	return slices.SortedFunc(maps.Values(d.leases), func(a, b *lease) int {
		return cmp.Or(a.Address.Compare(b.Address), slices.Compare(a.MAC[:], b.MAC[:]))
	})
}

// fit makes the leases give way to the file, and returns those that end. They may come from a record that was edited.
func (d *ledger) fit(p *pool) (ended []*lease) {
	d.pool = p
	addresses, names := map[netip.Addr]bool{}, map[string]bool{}
	for _, l := range d.sorted() {
		if !p.offers(l.Address) || addresses[l.Address] || !d.admits(l.MAC) {
			delete(d.leases, l.MAC)
			ended = append(ended, l)
			continue
		}
		if l.Hostname = claimedName(l.Hostname); p.names[l.Hostname] || names[l.Hostname] {
			l.Hostname = ""
		}
		addresses[l.Address], names[l.Hostname] = true, true
	}
	return ended
}

func (d *ledger) admits(mac neutron.MAC) bool { return isUnicast(mac) && d.pool.macs[mac] == 0 }

// take reports whether the claim has changed anything.
func (d *ledger) take(claim guest.Claim, leaseTime time.Duration, now time.Time) (changed bool) {
	l := d.leases[claim.MAC]
	switch {
	case l == nil && claim.Kind == guest.Seeks && d.admits(claim.MAC) && d.arrivals.AllowN(now, 1):
		return d.offer(claim, now)
	case l == nil:
		return false
	case claim.Kind == guest.Seeks:
		l.keptUntil = later(l.keptUntil, now.Add(offerTime))
		return false
	case claim.Kind == guest.Holds && claim.Address == l.Address:
		return d.renew(l, claim, leaseTime, now)
	// A machine declines at once. A later word in its name is another's, who wants its address.
	case claim.Kind == guest.Declines && claim.Address == l.Address && (l.Offered || now.Sub(l.takenAt) < offerTime) && d.changes.AllowN(now, 1):
		d.declinedUntil[l.Address] = now.Add(declinedTime)
		delete(d.leases, l.MAC)
		return true
	}
	return false
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func (d *ledger) offer(claim guest.Claim, now time.Time) (offered bool) {
	address := d.vacate(claim, now)
	if !address.IsValid() {
		d.fullAt = now
		return false
	}
	l := &lease{MAC: claim.MAC, Address: address, ExpiresAt: now.Add(offerTime), Offered: true}
	d.leases[l.MAC] = l
	d.rename(l, claimedName(claim.Hostname), now)
	return true
}

// vacate prefers an address that has no lease: the one that the machine asks for, or else one that follows from its MAC.
// After that it ends an expired lease: one that was never taken, or else the oldest.
func (d *ledger) vacate(claim guest.Claim, now time.Time) netip.Addr {
	maps.DeleteFunc(d.declinedUntil, func(_ netip.Addr, until time.Time) bool { return now.After(until) })
	used := map[netip.Addr]bool{}
	for address := range d.declinedUntil {
		used[address] = true
	}
	var spare *lease
	for _, l := range d.leases {
		used[l.Address] = true
		if l.expired(now) && (spare == nil || l.Offered && !spare.Offered || l.Offered == spare.Offered && l.ExpiresAt.Before(spare.ExpiresAt)) {
			spare = l
		}
	}
	if d.pool.offers(claim.Address) && !used[claim.Address] {
		return claim.Address
	}
	sum, addresses := digest("lease", claim.MAC.String()), d.pool.addresses
	for step := range addresses {
		if address := addresses[(int(binary.BigEndian.Uint16(sum[:]))+step)%len(addresses)]; !used[address] {
			return address
		}
	}
	if spare == nil {
		return netip.Addr{}
	}
	delete(d.leases, spare.MAC)
	return spare.Address
}

func (d *ledger) renew(l *lease, claim guest.Claim, leaseTime time.Duration, now time.Time) (changed bool) {
	if l.Offered {
		l.takenAt = now
	}
	if l.Offered || now.Add(leaseTime).After(l.ExpiresAt) {
		// With this margin a machine that keeps asking causes few writes.
		margin := min(leaseTime/10, 10*time.Minute)
		l.ExpiresAt, l.Offered, changed = now.Add(leaseTime+margin), false, true
	}
	if name := claimedName(claim.Hostname); name != "" && name != l.Hostname && !d.pool.names[name] && (changed || d.changes.AllowN(now, 1)) {
		changed = d.rename(l, name, now) || changed
	}
	return changed
}

func (d *ledger) rename(l *lease, name string, now time.Time) (renamed bool) {
	if name == "" || d.pool.names[name] {
		return false
	}
	for _, other := range d.leases {
		if other.Hostname != name {
			continue
		} else if !other.expired(now) {
			return false
		}
		other.Hostname = ""
	}
	l.Hostname = name
	return true
}
