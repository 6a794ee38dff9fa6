package dhcp

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"netagent/internal/queue"
	"netagent/internal/retry"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// neutronOwners own Neutron's own ports, which the server does not hold back for DHCP.
var neutronOwners = []string{
	neutron.OwnerDHCP, neutron.OwnerFloatingIP, neutron.OwnerRouterInterface, neutron.OwnerHAReplicatedInterface,
	neutron.OwnerDistributedInterface, neutron.OwnerRouterHAInterface, neutron.OwnerRouterGateway,
	neutron.OwnerCentralizedSNAT, "network:floatingip_agent_gateway",
}

// isGuest is false for floating IPs and the ports of routers and DHCP agents, which ask for no lease.
func isGuest(p *neutron.Port) bool { return !slices.Contains(neutronOwners, p.DeviceOwner) }

type portKey struct{ network, port neutron.ID }

// readyPorts reports served ports ready, and retries for as long as they exist. Each kind of port has an outbox with
// its own calls in flight, so that no other can hold it up. The server works through a call port by port, and sleeps
// 4.5 s on each that is bound to no host, so such a port goes alone.
type readyPorts struct {
	server        neutron.DHCPServer
	store         *store.Store
	saver         *reconcile.Saver[store.SavedNetwork]
	routersSynced <-chan struct{}

	newBound, newUnbound, oldBound, oldUnbound, active *portOutbox
}

// portOutbox has no values: a port is reported as the store has it when its turn comes.
type portOutbox = reconcile.Outbox[portKey, struct{}]

func newReadyPorts(options Options, networks *store.Store, saver *reconcile.Saver[store.SavedNetwork]) *readyPorts {
	r := &readyPorts{server: options.Server, store: networks, saver: saver, routersSynced: options.RoutersSynced}
	fault := &retry.Fault{
		Log: options.Logger, Level: slog.LevelError, Begins: "ports cannot be declared ready, and will be retried",
		// A batch that needs no call counts as a success.
		MinInterval: time.Minute,
	}
	outbox := func(calls, portsPerCall int) *portOutbox {
		return reconcile.NewOutbox(reconcile.Sender[portKey, struct{}]{Send: r.reportReady, Workers: calls, BatchMax: portsPerCall, Fault: fault})
	}
	r.newBound = outbox(4, 16)
	r.newUnbound = outbox(16, 1)
	r.oldBound = outbox(1, 64)
	r.oldUnbound = outbox(4, 1)
	r.active = outbox(1, 64)
	return r
}

// add queues the guests' ports for a report. priority is that of the apply that served them.
func (r *readyPorts) add(network neutron.ID, ports []store.Port, priority queue.Priority) {
	for _, p := range ports {
		if isGuest(p.Port) {
			outbox, turn := r.outboxFor(p, priority)
			outbox.Put(portKey{network, p.ID}, struct{}{}, turn)
		}
	}
}

func (r *readyPorts) outboxFor(p store.Port, priority queue.Priority) (*portOutbox, queue.Priority) {
	bound := p.BindingHost != ""
	active := p.Status == neutron.PortActive
	awaited := p.Noticed || priority == queue.Live && !active
	// The fetch of a large network finds old ports by the thousand, and every other network shares the outbox.
	turn := queue.Resync
	if p.Noticed {
		turn = queue.Live
	}
	switch {
	case bound && awaited:
		return r.newBound, turn
	case bound && !active:
		return r.oldBound, queue.Live
	case bound:
		return r.active, queue.Resync
	case p.DeviceOwner == "":
		// It is blocked only if it once had an owner.
		return r.oldUnbound, queue.Resync
	case awaited:
		return r.newUnbound, turn
	}
	return r.oldUnbound, queue.Live
}

func (r *readyPorts) run(ctx context.Context) {
	reconcile.Tasks{
		"the report of new bound ports":   r.newBound.Run,
		"the report of new unbound ports": r.newUnbound.Run,
		"the report of old bound ports":   r.oldBound.Run,
		"the report of old unbound ports": r.oldUnbound.Run,
		"the report of active ports":      r.runActive,
	}.Run(ctx)
}

func (r *readyPorts) runActive(ctx context.Context) {
	select {
	case <-r.routersSynced:
		r.active.Run(ctx)
	case <-ctx.Done():
	}
}

func (r *readyPorts) reportReady(ctx context.Context, batch map[portKey]struct{}) error {
	told := map[portKey]store.Port{}
	var ids []neutron.ID
	for key := range batch {
		// A port that changed while it waited comes again, once it is served.
		if p := r.store.Port(key.network, key.port); p.Served && !p.Reported {
			told[key] = p
			ids = append(ids, key.port)
		}
	}
	if len(ids) == 0 {
		return nil
	}
	if err := r.server.DeclarePortsReady(ctx, ids); err != nil {
		return err
	}
	for key, p := range told {
		r.store.MarkReported(key.network, p)
		r.saver.Touch(key.network)
	}
	return nil
}
