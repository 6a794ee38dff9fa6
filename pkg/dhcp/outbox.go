package dhcp

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"

	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
)

// serviceOwners own Neutron's own ports, which the server does not hold back for DHCP.
var serviceOwners = []string{
	neutron.OwnerDHCP, neutron.OwnerFloatingIP, neutron.OwnerRouterInterface, neutron.OwnerHAReplicatedInterface,
	neutron.OwnerDistributedInterface, neutron.OwnerRouterHAInterface, "network:router_gateway",
	"network:router_centralized_snat", "network:floatingip_agent_gateway",
}

// isGuest is false for floating IPs and the ports of routers and DHCP agents, which ask for no lease.
func isGuest(p *neutron.Port) bool { return !slices.Contains(serviceOwners, p.DeviceOwner) }

type portKey struct{ network, port neutron.ID }

// lane is a queue of ports with its own calls in flight, so that no other lane can hold it up.
type lane struct {
	*queue.Queue[portKey]
	calls, portsPerCall int
}

// outbox declares served ports ready, and retries for as long as they exist. The server works through a call port by
// port, and sleeps 4.5 s on each that is bound to no host, so such a port goes alone.
type outbox struct {
	server        neutron.DHCPServer
	log           *slog.Logger
	store         *store.Store
	saver         *saver[store.SavedNetwork]
	routersSynced <-chan struct{}

	newBound, newUnbound, oldBound, oldUnbound, active lane
	failing                                            atomic.Bool
}

func newOutbox(options Options, networks *store.Store, saver *saver[store.SavedNetwork]) *outbox {
	return &outbox{
		server: options.Server, log: options.Logger, store: networks, saver: saver, routersSynced: options.RoutersSynced,
		newBound:   lane{queue.New[portKey](), 4, 16},
		newUnbound: lane{queue.New[portKey](), 16, 1},
		oldBound:   lane{queue.New[portKey](), 1, 64},
		oldUnbound: lane{queue.New[portKey](), 4, 1},
		active:     lane{queue.New[portKey](), 1, 64},
	}
}

func (o *outbox) lanes() []lane {
	return []lane{o.newBound, o.newUnbound, o.oldBound, o.oldUnbound, o.active}
}

// add takes the priority of the pass that served the ports.
func (o *outbox) add(network neutron.ID, ports []store.Port, priority queue.Priority) {
	for _, p := range ports {
		key, awaited := portKey{network, p.ID}, p.Noticed || priority == queue.Live && p.Status != store.StatusActive
		// The fetch of a large network finds old ports by the thousand, and every other network shares the lane.
		turn := queue.Resync
		if p.Noticed {
			turn = queue.Live
		}
		switch {
		case !isGuest(p.Port):
		case p.BindingHost != "" && awaited:
			o.newBound.Add(key, turn)
		case p.BindingHost != "" && p.Status != store.StatusActive:
			o.oldBound.Add(key, queue.Live)
		case p.BindingHost != "":
			o.active.Add(key, queue.Resync)
		case p.DeviceOwner == "":
			// It is blocked only if it once had an owner.
			o.oldUnbound.Add(key, queue.Resync)
		case awaited:
			o.newUnbound.Add(key, turn)
		default:
			o.oldUnbound.Add(key, queue.Live)
		}
	}
}

func (o *outbox) run(ctx context.Context) {
	all := loops{}
	for i, l := range o.lanes() {
		all[fmt.Sprint("lane ", i, " of ready ports")] = func(ctx context.Context) {
			if l == o.active && o.routersSynced != nil {
				select {
				case <-o.routersSynced:
				case <-ctx.Done():
				}
			}
			l.Work(ctx, l.calls, l.portsPerCall, o.declare)
		}
	}
	runLoops(ctx, all)
}

func (o *outbox) declare(ctx context.Context, keys []portKey, _ queue.Priority) map[portKey]error {
	told := map[portKey]store.Port{}
	var ids []neutron.ID
	for _, key := range keys {
		// A port that changed while it waited comes again, once it is served.
		if p := o.store.Port(key.network, key.port); p.Served && !p.Reported {
			told[key], ids = p, append(ids, key.port)
		}
	}
	if len(ids) == 0 {
		return nil
	}
	err := o.server.DeclarePortsReady(ctx, ids)
	if wasFailing := o.failing.Swap(err != nil); err != nil && !wasFailing && ctx.Err() == nil {
		o.log.Error("ports cannot be declared ready, and will be retried", "error", err)
	}
	failed := map[portKey]error{}
	for key, p := range told {
		if failed[key] = err; err == nil {
			o.store.MarkReported(key.network, p)
			o.saver.touch(key.network)
		}
	}
	return failed
}
