package dhcp

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"netagent/internal/queue"
	"netagent/internal/wait"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

const (
	// maxRefusedClaims bounds the calls of one round, since reserved ports may lie about by the hundred.
	maxRefusedClaims = 16
	// networksPerPoll bounds the answer to a call for DHCP ports.
	networksPerPoll = 500
	// maxClaimInterval is how often a port that has long been in reserve is tried.
	maxClaimInterval = 10 * time.Minute
	// maxPollInterval bounds the interval after a slow call.
	maxPollInterval = 30 * time.Minute
)

// pollInterval spaces a recurring call: by least, or so that it takes one part in share of a server worker's time.
type pollInterval struct {
	least time.Duration
	share int
}

// after returns the interval that follows a call, be it one that timed out: the server works on that all the same. It
// grows by steps, so that one call that sat out a restart of the server does not put the next far off.
func (p pollInterval) after(took, last time.Duration) time.Duration {
	return max(p.least, min(took*time.Duration(p.share), took+2*last, maxPollInterval))
}

// waitJittered waits a little longer than interval, so that hosts do not fall into step.
func waitJittered(ctx context.Context, interval time.Duration) {
	wait.For(ctx, interval+rand.N(interval/4))
}

type pollIntervals struct {
	reserved, ownPorts, listing, prompted pollInterval
	// quiet is how long a newly reserved port holds the unprompted listing back.
	quiet time.Duration
}

var defaultPollIntervals = pollIntervals{
	reserved: pollInterval{5 * time.Second, 20}, ownPorts: pollInterval{20 * time.Second, 100},
	listing: pollInterval{time.Minute, 100}, prompted: pollInterval{10 * time.Second, 10}, quiet: 2 * time.Minute,
}

// movePoller finds the networks that were moved to or from this host. Neutron 29.0.0 tells neither host of a move.
type movePoller struct {
	*Agent
	intervals     pollIntervals
	listingWanted chan struct{}
	// reservations is claimReserved's alone.
	reservations map[neutron.ID]reservation
	// reservedRevisions is listUnprompted's alone. reservedAt is when it last found a newly reserved port.
	reservedRevisions map[neutron.ID]int
	reservedAt        time.Time
}

func newMovePoller(a *Agent) *movePoller {
	return &movePoller{Agent: a, intervals: defaultPollIntervals, listingWanted: make(chan struct{}, 1)}
}

func (m *movePoller) run(ctx context.Context) {
	tasks := reconcile.Tasks{"the prompted listing of networks": m.listWhenPrompted}
	if m.options.Ports != nil {
		tasks["the poll of reserved ports"] = m.onceListed(m.intervals.reserved, m.claimReserved)
		tasks["the poll of our ports"] = m.onceListed(m.intervals.ownPorts, m.compareOwnPorts)
		tasks["the poll of all networks"] = m.onceListed(m.intervals.listing, m.listUnprompted)
	}
	tasks.Run(ctx)
}

// onceListed returns a task that polls. It skips the calls until the first sync has an answer to compare with.
func (m *movePoller) onceListed(every pollInterval, call func(context.Context) error) func(context.Context) {
	return func(ctx context.Context) {
		m.poll(ctx, every, func(ctx context.Context) error {
			if !m.loop.Listed() {
				return nil
			}
			return call(ctx)
		})
	}
}

// poll repeats a call until ctx ends.
func (m *movePoller) poll(ctx context.Context, every pollInterval, call func(context.Context) error) {
	interval := every.least
	for {
		waitJittered(ctx, interval)
		if ctx.Err() != nil {
			return
		}
		took, _ := m.timeCall(ctx, call)
		interval = every.after(took, interval)
	}
}

// timeCall returns how long a call took. It logs a failure only for debugging, since the syncs report outages.
func (m *movePoller) timeCall(ctx context.Context, call func(context.Context) error) (time.Duration, error) {
	began := time.Now()
	err := call(ctx)
	if err != nil {
		m.options.Logger.Debug("a look for moved networks failed", "error", err)
	}
	return time.Since(began), err
}

func (m *movePoller) promptListing() { wait.Signal(m.listingWanted) }

// listWhenPrompted merges the prompts that come during an interval into one listing.
func (m *movePoller) listWhenPrompted(ctx context.Context) {
	var interval time.Duration
	for {
		select {
		case <-ctx.Done():
			return
		case <-m.listingWanted:
		}
		took, err := m.timeCall(ctx, m.compareListing)
		if err != nil {
			m.promptListing()
		}
		interval = m.intervals.prompted.after(took, interval)
		waitJittered(ctx, interval)
	}
}

// compareListing asks for a full sync if the server lists other networks than are served here.
func (m *movePoller) compareListing(ctx context.Context) error {
	answer, err := m.source.activeNetworks(ctx)
	if err != nil {
		return err
	}
	listed := slices.Collect(maps.Keys(answer.Invalid))
	for _, item := range answer.Items {
		listed = append(listed, item.ID)
	}
	slices.Sort(listed)
	if !slices.Equal(listed, m.store.ScheduledIDs()) {
		m.requestSync()
	}
	return nil
}

// listUnprompted finds a network that came with neither a notice nor a reserved port. The server takes the question
// for a wish to host whatever lacks an agent, which would spoil a move that an operator has only begun.
func (m *movePoller) listUnprompted(ctx context.Context) error {
	ports, err := m.reservedPorts(ctx)
	if err != nil {
		return err
	}
	earlier := m.reservedRevisions
	m.reservedRevisions = make(map[neutron.ID]int, len(ports))
	for _, p := range ports {
		if revision, seen := earlier[p.ID]; !seen || revision != p.RevisionNumber {
			m.reservedAt = time.Now()
		}
		m.reservedRevisions[p.ID] = p.RevisionNumber
	}
	// A listing in pieces asks about every network of the cloud, which is too much for a poll.
	if time.Since(m.reservedAt) < m.intervals.quiet || m.source.hostIsLarge() {
		return nil
	}
	return m.compareListing(ctx)
}

func (m *movePoller) reservedPorts(ctx context.Context) ([]neutron.Port, error) {
	return m.options.Ports.Ports(ctx, neutron.PortFilter{DeviceID: neutron.ReservedDHCPPort, DeviceOwners: []string{neutron.OwnerDHCP}})
}

// compareOwnPorts finds the ports that another host has taken over, which would otherwise answer in two places.
func (m *movePoller) compareOwnPorts(ctx context.Context) error {
	var networks []neutron.ID
	var believed []*neutron.Port
	for _, id := range m.store.IDs() {
		if v := m.store.View(id); v.Confirmed() && len(m.ownPorts(v)) > 0 {
			networks = append(networks, id)
			believed = append(believed, m.ownPorts(v)...)
		}
	}
	deviceIDs := map[neutron.ID]string{}
	for some := range slices.Chunk(networks, networksPerPoll) {
		ports, err := m.options.Ports.Ports(ctx, neutron.PortFilter{NetworkIDs: some, DeviceOwners: []string{neutron.OwnerDHCP}})
		if err != nil {
			return err
		}
		for _, p := range ports {
			deviceIDs[p.ID] = p.DeviceID
		}
	}
	for _, own := range believed {
		// A reserved one is claimReserved's, and one that is gone was deleted with a notice.
		if now, exists := deviceIDs[own.ID]; exists && now != own.DeviceID && now != neutron.ReservedDHCPPort {
			m.requestSync()
		}
	}
	return nil
}

// reservation is what is remembered of a reserved port.
type reservation struct {
	since, nextClaim time.Time
	// hosted says that the port has led to a full sync, so that it has no more to tell.
	hosted bool
}

// claimReserved finds moves by the port that the server keeps in reserve when it takes a network from an agent. The
// server lets only an agent that hosts the network update it, so an update tells, and schedules nothing.
func (m *movePoller) claimReserved(ctx context.Context) error {
	ports, err := m.reservedPorts(ctx)
	if err != nil {
		return err
	}
	refused := 0
	for _, p := range m.dueForClaim(ports) {
		if refused == maxRefusedClaims {
			break
		}
		now := time.Now()
		r := m.reservations[p.ID]
		r.nextClaim = now.Add(min(now.Sub(r.since)/4, maxClaimInterval))
		m.reservations[p.ID] = r
		began := m.store.Now()
		// Any other port stays in reserve until its network is listed: a disabled agent hosts networks too.
		request := neutron.DHCPPortRequest{NetworkID: p.NetworkID}
		if m.wasOurs(p) {
			request.DeviceID = deviceID(m.options.HostName, p.NetworkID)
		}
		updated, err := m.options.Server.UpdateDHCPPort(ctx, p.ID, request)
		switch {
		case err == nil && request.DeviceID != "":
			m.store.PutPort(&updated)
		case err == nil:
			r.hosted = true
			m.reservations[p.ID] = r
			m.requestSync() // which takes all networks that came, and their ports
			return nil
		case errors.Is(err, neutron.ErrNotScheduled):
			if m.store.Has(p.NetworkID) && m.store.Unschedule(p.NetworkID, began) {
				m.requestApply(p.NetworkID, queue.Live)
			}
			refused++
		case errors.Is(err, neutron.ErrNotFound), errors.Is(err, neutron.ErrRefused):
			refused++
		default:
			return err
		}
	}
	return nil
}

func (m *movePoller) wasOurs(reserved neutron.Port) bool {
	believed := m.store.Port(reserved.NetworkID, reserved.ID).Port
	return believed != nil && m.owns(believed)
}

// dueForClaim picks the reserved ports that were ours, and then those of networks that are not served here, the
// longest due first.
func (m *movePoller) dueForClaim(reserved []neutron.Port) []neutron.Port {
	now := time.Now()
	earlier := m.reservations
	m.reservations = make(map[neutron.ID]reservation, len(reserved))
	var ours, others []neutron.Port
	scheduled := m.store.ScheduledIDs()
	for _, p := range reserved {
		r, seen := earlier[p.ID]
		if !seen {
			r.since = now
		}
		m.reservations[p.ID] = r
		_, here := slices.BinarySearch(scheduled, p.NetworkID)
		switch {
		case now.Before(r.nextClaim):
		case m.wasOurs(p):
			r.hosted = false // since it was claimed and reserved again between two polls
			m.reservations[p.ID] = r
			ours = append(ours, p)
		case !here && !r.hosted:
			others = append(others, p)
		}
	}
	slices.SortFunc(others, func(p, q neutron.Port) int {
		return m.reservations[p.ID].nextClaim.Compare(m.reservations[q.ID].nextClaim)
	})
	return append(ours, others...)
}
