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
)

const (
	// maxRefusedClaims bounds the calls of one round, since reserved ports may lie about by the hundred.
	maxRefusedClaims = 16
	// maxClaimInterval is how often a port that has long been in reserve is tried.
	maxClaimInterval = 10 * time.Minute
	// maxPollInterval bounds the pause after a slow call.
	maxPollInterval = 30 * time.Minute
)

// pace spaces a recurring call: by least, or so that it takes one part in share of a server worker's time.
type pace struct {
	least time.Duration
	share int
}

// after returns the pause that follows a call, be it one that timed out: the server works on that all the same. Pauses
// grow by steps, so that one call that sat out a restart of the server does not put the next far off.
func (p pace) after(took, lastPause time.Duration) time.Duration {
	return max(p.least, min(took*time.Duration(p.share), took+2*lastPause, maxPollInterval))
}

// rest waits a little longer than pause, so that hosts do not fall into step.
func rest(ctx context.Context, pause time.Duration) { wait.For(ctx, pause+rand.N(pause/4)) }

// movePaces are those of the looks for networks that were moved.
type movePaces struct {
	reserved, ownPorts, listing, prompted pace
	// quiet is how long a newly reserved port holds the unprompted listing back.
	quiet time.Duration
}

var defaultMovePaces = movePaces{
	reserved: pace{5 * time.Second, 20}, ownPorts: pace{20 * time.Second, 100},
	listing: pace{time.Minute, 100}, prompted: pace{10 * time.Second, 10}, quiet: 2 * time.Minute,
}

// recur calls look at a pace until ctx ends. Before the first sync has an answer there is nothing to compare with.
func (a *Agent) recur(ctx context.Context, p pace, look func(context.Context) error) {
	pause := p.least
	for rest(ctx, pause); ctx.Err() == nil; rest(ctx, pause) {
		if a.answered.Load() {
			pause = p.after(a.timeLook(ctx, look), pause)
		}
	}
}

// timeLook leaves it to the syncs to report outages.
func (a *Agent) timeLook(ctx context.Context, look func(context.Context) error) time.Duration {
	began := time.Now()
	if err := look(ctx); err != nil {
		a.options.Logger.Debug("a look for moved networks failed", "error", err)
	}
	return time.Since(began)
}

// listWhenPrompted merges the prompts that come during a pause into one look.
func (a *Agent) listWhenPrompted(ctx context.Context) {
	var pause time.Duration
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.listingWanted:
		}
		took := a.timeLook(ctx, func(ctx context.Context) error {
			err := a.compareListing(ctx)
			if err != nil {
				signal(a.listingWanted)
			}
			return err
		})
		pause = a.paces.prompted.after(took, pause)
		rest(ctx, pause)
	}
}

// compareListing asks for a full sync if the server lists other networks than are served here.
func (a *Agent) compareListing(ctx context.Context) error {
	answer, err := a.options.Server.ActiveNetworks(ctx)
	if err != nil {
		return err
	}
	listed := slices.Collect(maps.Keys(answer.Invalid))
	for _, item := range answer.Items {
		listed = append(listed, item.ID)
	}
	slices.Sort(listed)
	if !slices.Equal(listed, a.store.ScheduledIDs()) {
		a.requestSync()
	}
	return nil
}

// listUnprompted finds a network that came with neither a notice nor a reserved port. The server takes the question
// for a wish to host whatever lacks an agent, which would spoil a move that an operator has only begun.
func (a *Agent) listUnprompted(ctx context.Context) error {
	ports, err := a.reservedPorts(ctx)
	if err != nil {
		return err
	}
	earlier := a.reservedRevisions
	a.reservedRevisions = make(map[neutron.ID]int, len(ports))
	for _, p := range ports {
		if revision, seen := earlier[p.ID]; !seen || revision != p.RevisionNumber {
			a.reservedAt = time.Now()
		}
		a.reservedRevisions[p.ID] = p.RevisionNumber
	}
	if time.Since(a.reservedAt) < a.paces.quiet {
		return nil
	}
	return a.compareListing(ctx)
}

func (a *Agent) reservedPorts(ctx context.Context) ([]neutron.Port, error) {
	return a.options.Ports.Ports(ctx, neutron.PortFilter{DeviceID: reservedDeviceID, DeviceOwners: []string{neutron.OwnerDHCP}})
}

// compareOwnPorts finds the ports that another host has taken over, which would otherwise answer in two places.
func (a *Agent) compareOwnPorts(ctx context.Context) error {
	var networks []neutron.ID
	var believed []*neutron.Port
	for _, n := range a.all() {
		if v := a.store.View(n.id); v.Confirmed() && len(a.ownPorts(v)) > 0 {
			networks, believed = append(networks, n.id), append(believed, a.ownPorts(v)...)
		}
	}
	if len(networks) == 0 {
		return nil
	}
	ports, err := a.options.Ports.Ports(ctx, neutron.PortFilter{NetworkIDs: networks, DeviceOwners: []string{neutron.OwnerDHCP}})
	deviceIDs := make(map[neutron.ID]string, len(ports))
	for _, p := range ports {
		deviceIDs[p.ID] = p.DeviceID
	}
	for _, own := range believed {
		// A reserved one is claimReserved's, and one that is gone was deleted with a notice.
		if now, exists := deviceIDs[own.ID]; exists && now != own.DeviceID && now != reservedDeviceID {
			a.requestSync()
		}
	}
	return err
}

// reservation is what is remembered of a reserved port.
type reservation struct {
	since, nextClaim time.Time
	// hosted says that the port has led to a full sync, so that it has no more to tell.
	hosted bool
}

// claimReserved finds moves by the port that the server keeps in reserve when it takes a network from an agent. The
// server lets only an agent that hosts the network update it, so an update tells, and schedules nothing.
func (a *Agent) claimReserved(ctx context.Context) error {
	ports, err := a.reservedPorts(ctx)
	if err != nil {
		return err
	}
	refused := 0
	for _, p := range a.dueForClaim(ports) {
		if refused == maxRefusedClaims {
			break
		}
		now, r := time.Now(), a.reservations[p.ID]
		r.nextClaim = now.Add(min(now.Sub(r.since)/4, maxClaimInterval))
		a.reservations[p.ID] = r
		began := a.store.Now()
		// Any other port stays in reserve until its network is listed: a disabled agent hosts networks too.
		request := neutron.DHCPPortRequest{NetworkID: p.NetworkID}
		if a.wasOurs(p) {
			request.DeviceID = deviceID(a.options.HostName, p.NetworkID)
		}
		updated, err := a.options.Server.UpdateDHCPPort(ctx, p.ID, request)
		switch {
		case err == nil && request.DeviceID != "":
			a.store.PutPort(&updated)
		case err == nil:
			r.hosted = true
			a.reservations[p.ID] = r
			a.requestSync() // which takes all networks that came, and their ports
			return nil
		case errors.Is(err, neutron.ErrNotScheduled):
			if a.find(p.NetworkID) != nil && a.store.Unschedule(p.NetworkID, began) {
				a.enqueue(p.NetworkID, queue.Live)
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

func (a *Agent) wasOurs(reserved neutron.Port) bool {
	believed := a.store.Port(reserved.NetworkID, reserved.ID).Port
	return believed != nil && a.owns(believed)
}

// dueForClaim picks the reserved ports that were ours, and then those of networks that are not served here, the
// longest due first.
func (a *Agent) dueForClaim(reserved []neutron.Port) []neutron.Port {
	now, earlier := time.Now(), a.reservations
	a.reservations = make(map[neutron.ID]reservation, len(reserved))
	var ours, others []neutron.Port
	scheduled := a.store.ScheduledIDs()
	for _, p := range reserved {
		r, seen := earlier[p.ID]
		if !seen {
			r.since = now
		}
		a.reservations[p.ID] = r
		_, served := slices.BinarySearch(scheduled, p.NetworkID)
		switch {
		case now.Before(r.nextClaim):
		case a.wasOurs(p):
			r.hosted = false // since it was claimed and reserved again between two looks
			a.reservations[p.ID] = r
			ours = append(ours, p)
		case !served && !r.hosted:
			others = append(others, p)
		}
	}
	slices.SortFunc(others, func(p, q neutron.Port) int {
		return a.reservations[p.ID].nextClaim.Compare(a.reservations[q.ID].nextClaim)
	})
	return append(ours, others...)
}
