package daemon

import (
	"context"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/netutil/bridges"
	"netagent/pkg/neutron"
)

// heldInterval passes between two questions for an address that another machine holds.
const heldInterval = 15 * time.Second

// hostSide is what a topology asks of the host's own namespace. A daemon with only the metadata role has no keeper.
type hostSide struct {
	keeper  *bridges.Keeper
	routing bool
	claims  *bridges.Claims
}

func (f *fileSource) addHostSide(d *daemon, claims *bridges.Claims) {
	f.host = hostSide{claims: claims, routing: d.Config.Of(config.L3) != nil}
	roles := d.Config.NamespaceRoles()
	if len(roles) == 0 {
		return
	}
	host := d.host(d.Config.Of(roles[0]))
	f.host.keeper = host.Bridges()
	f.host.keeper.Keep(f.server.HostNetworks(), f.host.routing)
	d.parts = append(d.parts, host.RepairBridges, f.recheckClaims)
}

// keepHost comes before the roles hear of a change, so that their ports find their bridges.
func (f *fileSource) keepHost(ctx context.Context) {
	if f.host.keeper != nil {
		f.host.keeper.Keep(f.server.HostNetworks(), f.host.routing)
		f.host.keeper.Reconcile(ctx)
	}
}

// recheckClaims takes an address when its holder has left, and gives one up that an uplink, once joined, shows as held.
func (f *fileSource) recheckClaims(ctx context.Context) error {
	for {
		var again <-chan time.Time
		if len(f.host.claims.Problems()) > 0 {
			again = time.After(heldInterval)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-f.host.keeper.Reconciled():
		case <-again:
		}
		if !f.host.claims.Recheck(ctx) {
			continue
		}
		f.change(func() []neutron.Notice {
			notices, err := f.server.Rebuild()
			if err != nil {
				f.log.Error("the topology cannot be built again; what runs stays as it is", "error", err)
			}
			return notices
		})
	}
}

func (h hostSide) problems() (problems []string) {
	if h.keeper == nil {
		return nil
	}
	for _, finding := range h.keeper.Findings() {
		if !finding.Harmless {
			problems = append(problems, finding.String())
		}
	}
	return append(problems, h.claims.Problems()...)
}
