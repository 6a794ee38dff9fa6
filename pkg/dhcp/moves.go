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

func (p pace) after(took time.Duration) time.Duration {
	pause := min(max(p.least, took*time.Duration(p.share)), maxPollInterval)
	return pause + rand.N(pause/4)
}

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
	var took time.Duration
	for wait.For(ctx, p.after(0)); ctx.Err() == nil; wait.For(ctx, p.after(took)) {
		if a.answered.Load() {
			took = a.timeLook(ctx, look)
		}
	}
}

// timeLook counts a failure as no time, so that an outage does not put the next look off. The syncs report outages.
func (a *Agent) timeLook(ctx context.Context, look func(context.Context) error) time.Duration {
	began := time.Now()
	if err := look(ctx); err != nil {
		a.options.Logger.Debug("a look for moved networks failed", "error", err)
		return 0
	}
	return time.Since(began)
}

// listWhenPrompted merges the prompts that come during a pause into one look.
func (a *Agent) listWhenPrompted(ctx context.Context) {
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
		wait.For(ctx, a.paces.prompted.after(took))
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
	if !slices.Equal(listed, a.registry.scheduledIDs()) {
		a.requestSync()
	}
	return nil
}

// listUnprompted finds a network that came with neither a notice nor a reserved port. The server takes the question
// for a wish to host whatever lacks an agent, which would spoil a move that an operator has only begun.
func (a *Agent) listUnprompted(ctx context.Context) error {
	if at := a.reservedAt.Load(); at != nil && time.Since(*at) < a.paces.quiet {
		return nil
	}
	return a.compareListing(ctx)
}

// compareOwnPorts finds the ports that another host has taken over, which would otherwise answer in two places.
func (a *Agent) compareOwnPorts(ctx context.Context) error {
	var networks []neutron.ID
	var believed []*neutron.Port
	for _, n := range a.registry.all() {
		if v := a.registry.view(n); v.confirmed() && len(a.ownPorts(v)) > 0 {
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
type reservation struct{ since, nextClaim time.Time }

// claimReserved finds moves by the port that the server keeps in reserve when it takes a network from an agent. The
// server lets only an agent that hosts the network claim it, so a claim tells, and schedules nothing.
func (a *Agent) claimReserved(ctx context.Context) error {
	ports, err := a.options.Ports.Ports(ctx, neutron.PortFilter{DeviceID: reservedDeviceID, DeviceOwners: []string{neutron.OwnerDHCP}})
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
		began := a.registry.now()
		claimed, err := a.options.Server.UpdateDHCPPort(ctx, p.ID,
			neutron.DHCPPortRequest{NetworkID: p.NetworkID, DeviceID: deviceID(a.options.HostName, p.NetworkID)})
		switch {
		case err == nil:
			if a.registry.putPort(&claimed).network == nil {
				a.requestSync() // which takes all other networks that came, and their ports
				return nil
			}
		case errors.Is(err, neutron.ErrNotScheduled):
			if a.registry.find(p.NetworkID) != nil && a.registry.unschedule(p.NetworkID, began) {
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

// dueForClaim picks the reserved ports that were ours, and then those of networks that are not served here, the
// longest due first.
func (a *Agent) dueForClaim(reserved []neutron.Port) []neutron.Port {
	now, earlier := time.Now(), a.reservations
	a.reservations = make(map[neutron.ID]reservation, len(reserved))
	var ours, others []neutron.Port
	scheduled := a.registry.scheduledIDs()
	for _, p := range reserved {
		r, seen := earlier[p.ID]
		if !seen {
			r.since = now
			a.reservedAt.Store(&now)
		}
		a.reservations[p.ID] = r
		_, served := slices.BinarySearch(scheduled, p.NetworkID)
		switch believed := a.registry.portOf(p.NetworkID, p.ID).Port; {
		case now.Before(r.nextClaim):
		case believed != nil && a.owns(believed):
			ours = append(ours, p)
		case !served:
			others = append(others, p)
		}
	}
	slices.SortFunc(others, func(p, q neutron.Port) int {
		return a.reservations[p.ID].nextClaim.Compare(a.reservations[q.ID].nextClaim)
	})
	return append(ours, others...)
}
