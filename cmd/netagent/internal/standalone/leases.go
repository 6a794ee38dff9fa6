package standalone

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"netagent/pkg/guest"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// fullTime is how long status tells of a machine that got no address.
const fullTime = 10 * time.Minute

type savedLeases struct {
	versioned
	SavedAt  time.Time               `json:"saved_at"`
	Networks map[neutron.ID][]*lease `json:"networks"`
}

// leaseTime is what DHCP tells guests, which has a floor.
func (s *Server) leaseTime() time.Duration {
	const forever = 100 * 365 * 24 * time.Hour
	if s.options.LeaseDuration < 0 {
		return forever
	}
	return min(max(s.options.LeaseDuration, 2*time.Minute), forever)
}

func (s *Server) loadLeases() {
	var saved savedLeases
	if err := readRecord(s.options.Store, leasesFile, &saved); err != nil {
		store := s.options.Store
		if text, readErr := store.ReadFile(recordPath(store, leasesFile)); readErr == nil {
			err = errors.Join(err, store.WriteFile(recordPath(store, leasesFile+".bad"), text, 0o600))
		}
		s.options.Logger.Warn("the leases cannot be read, and are set aside; each machine gets its address again when it asks", "error", err)
	}
	s.ledgers = saved.ledgers(s.leaseTime())
}

func (saved savedLeases) ledgers(leaseTime time.Duration) map[neutron.ID]*ledger {
	ledgers := map[neutron.ID]*ledger{}
	for network, leases := range saved.Networks {
		ledgers[network] = newLedger()
		for _, l := range slices.DeleteFunc(leases, func(l *lease) bool { return l == nil }) {
			// The guest-services process renews leases while no daemon runs, and nobody has noted that.
			if l.ExpiresAt.After(saved.SavedAt) {
				l.keptUntil = time.Now().Add(leaseTime)
			}
			ledgers[network].leases[l.MAC] = l
		}
	}
	return ledgers
}

func (s *Server) saveLeases() {
	saved := savedLeases{versioned{recordFormat}, time.Now(), map[neutron.ID][]*lease{}}
	for network, d := range s.ledgers {
		if len(d.leases) > 0 {
			saved.Networks[network] = d.sorted()
		}
	}
	s.leaseFault.Note(writeRecord(s.options.Store, leasesFile, saved))
}

// addLeases returns a topology that was just built with the leases that it has room for. The caller holds reloadMu.
func (s *Server) addLeases(next *topology) *topology {
	if !s.options.ServesDHCP {
		return next
	}
	s.leaseMu.Lock()
	defer s.leaseMu.Unlock()
	hadPools := len(s.ledgers) > 0
	maps.DeleteFunc(s.ledgers, func(network neutron.ID, _ *ledger) bool { return next.pools[network] == nil })
	for network, p := range next.pools {
		if s.ledgers[network] == nil {
			s.ledgers[network] = newLedger()
		}
		for _, l := range s.ledgers[network].fit(p) {
			s.options.Logger.Warn("a lease ends, as the file now uses or excludes its address or its MAC", "network", network, "address", l.Address, "mac", l.MAC)
		}
		next = next.withLeases(network, s.ledgers[network].leases, s.options.DNSDomain)
	}
	if hadPools {
		s.saveLeases()
	}
	return next
}

// Claim takes what the clients of a network have asked, and returns the notices for the leases that change. Whoever
// tells of the claims may have made them up.
func (s *Server) Claim(network neutron.ID, claims []guest.Claim) []neutron.Notice {
	return s.claimAt(time.Now(), network, claims)
}

func (s *Server) claimAt(now time.Time, network neutron.ID, claims []guest.Claim) []neutron.Notice {
	s.reloadMu.Lock()
	defer s.reloadMu.Unlock()
	s.leaseMu.Lock()
	defer s.leaseMu.Unlock()
	d, changed := s.ledgers[network], false
	if d == nil {
		return nil
	}
	wasFull := now.Sub(d.fullAt) < fullTime
	for _, claim := range claims {
		changed = d.take(claim, s.leaseTime(), now) || changed
	}
	if !wasFull && d.fullAt.Equal(now) {
		s.options.Logger.Warn("a machine gets no address, as the dynamic_pool is full", "network", network)
	}
	if !changed {
		return nil
	}
	s.saveLeases()
	former := s.current()
	next := former.withLeases(network, d.leases, s.options.DNSDomain)
	s.mu.Lock()
	s.topology = next
	s.mu.Unlock()
	return changesWithin(former.networks[network], next.networks[network])
}

// FullPools has a sentence for each pool that has lately turned a machine away.
func (s *Server) FullPools() (sentences []string) {
	s.leaseMu.Lock()
	defer s.leaseMu.Unlock()
	for _, d := range s.ledgers {
		if time.Since(d.fullAt) < fullTime {
			sentences = append(sentences, fmt.Sprintf("the dynamic_pool %s to %s is full, and a machine has got no address", d.pool.first, d.pool.last))
		}
	}
	slices.Sort(sentences)
	return sentences
}

// PortsInUse lists a network's ports and leases, by address.
func (s *Server) PortsInUse(id neutron.ID) (ports []inspect.Target) {
	s.leaseMu.Lock()
	defer s.leaseMu.Unlock()
	network := s.current().networks[id]
	if network == nil {
		return nil
	}
	for _, port := range network.Ports {
		target := inspect.TargetOf(&port)
		if len(port.DNSAssignments) > 0 {
			target.DNSName = port.DNSAssignments[0].Hostname
		}
		if d := s.ledgers[id]; d != nil && d.leases[port.MAC] != nil {
			target.LeaseExpiresAt = d.leases[port.MAC].ExpiresAt
		}
		ports = append(ports, target)
	}
	slices.SortStableFunc(ports, func(a, b inspect.Target) int { return slices.CompareFunc(a.Addresses, b.Addresses, netip.Addr.Compare) })
	return ports
}
