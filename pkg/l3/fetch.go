package l3

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"netagent/internal/inspect"
	"netagent/internal/queue"
	"netagent/pkg/l3/internal/extension"
	"netagent/pkg/l3/internal/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
)

// largestChunk is small enough that the first routers are built while the server gathers the next.
const largestChunk = 32

// fullSync queues every router that is scheduled here, and every one that has left a trace here. The latter go only
// when the server, asked for them by id, leaves them out.
func (a *Agent) fullSync(ctx context.Context, _ []struct{}, _ queue.Priority) map[struct{}]error {
	a.ledger.SyncAsking()
	ids, err := a.list(ctx)
	if err != nil {
		a.ledger.SyncFailed(err)
		return map[struct{}]error{{}: err}
	}
	a.chunkSize.Store(min(2*a.chunkSize.Load(), largestChunk))
	a.ledger.SyncListed(ids)
	a.syncFetches.AddAll(ids, queue.Resync)
	if !a.hasListed() {
		close(a.listed)
	}
	return nil
}

func (a *Agent) hasListed() bool {
	select {
	case <-a.listed:
		return true
	default:
		return false
	}
}

func (a *Agent) list(ctx context.Context) ([]neutron.ID, error) {
	namespaces, err := a.options.Host.Namespaces(ctx)
	if err != nil {
		return nil, err
	}
	ids, err := a.options.Server.RouterIDs(ctx)
	if err != nil {
		return nil, fmt.Errorf("list routers: %w", err)
	}
	if len(ids) > 0 && !a.hasListed() && (a.options.Mode == Legacy || a.options.Mode == DVRSNAT) && freshlyBooted() {
		// The server still calls our HA ports ACTIVE. keepalived would hear no peer on them, and take over.
		if err := a.options.Server.ResetHAPorts(ctx); err != nil && !errors.Is(err, neutron.ErrUnsupported) {
			return nil, fmt.Errorf("reset HA ports: %w", err)
		}
	}
	a.externals.found(owners(namespaces, plan.ExternalPrefix))

	a.mutex.Lock()
	defer a.mutex.Unlock()
	for _, id := range slices.Concat(ids, owners(namespaces, plan.RouterPrefix), owners(namespaces, plan.SNATPrefix)) {
		a.enter(id)
	}
	return slices.Sorted(maps.Keys(a.routers)), nil
}

func freshlyBooted() bool {
	namespaces, err := netutil.Namespaces()
	return err == nil && len(owners(namespaces, plan.RouterPrefix)) == 0
}

// owners lists the ids in the names of namespaces of one kind.
func owners(namespaces []netutil.Namespace, prefix string) (ids []neutron.ID) {
	for _, namespace := range namespaces {
		if rest, ok := strings.CutPrefix(string(namespace), prefix); ok {
			if id, err := neutron.ParseID(rest); err == nil && string(id) == rest {
				ids = append(ids, id)
			}
		}
	}
	return ids
}

// fetch asks for routers in chunks, and returns the errors of those that must be asked for again.
func (a *Agent) fetch(ctx context.Context, ids []neutron.ID, priority queue.Priority) map[neutron.ID]error {
	a.countFetches(ids, +1)
	defer a.countFetches(ids, -1)
	failed := map[neutron.ID]error{}
	for chunk := range slices.Chunk(ids, int(a.chunkSize.Load())) {
		a.fetchChunk(ctx, chunk, priority, failed)
	}
	return failed
}

func (a *Agent) countFetches(ids []neutron.ID, step int) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	for _, id := range ids {
		r := a.enter(id)
		r.fetches += step
		a.forgetIfDone(r)
	}
}

func (a *Agent) fetchChunk(ctx context.Context, ids []neutron.ID, priority queue.Priority, failed map[neutron.ID]error) {
	askedAt := time.Now()
	batch, additions, err := a.ask(ctx, ids)
	if errors.Is(err, neutron.ErrRefused) && len(ids) > 1 {
		// One router may be all that the server trips over.
		a.fetchChunk(ctx, ids[:len(ids)/2], priority, failed)
		a.fetchChunk(ctx, ids[len(ids)/2:], priority, failed)
		return
	}
	fail := func(id neutron.ID, err error) {
		failed[id] = err
		a.ledger.Record(id, inspect.Pass{Err: err})
	}
	switch {
	case errors.Is(err, neutron.ErrRefused):
		fail(ids[0], err)
		return
	case err != nil:
		if errors.Is(err, neutron.ErrTimeout) && len(ids) > 1 {
			a.chunkSize.Store(int64(len(ids) / 2))
		}
		a.ledger.SyncFailed(err)
		for _, id := range ids {
			failed[id] = err
		}
		return
	}
	a.ledger.Answered()

	present := map[neutron.ID]bool{}
	for id, err := range batch.Invalid {
		present[id] = true
		if slices.Contains(ids, id) {
			fail(id, fmt.Errorf("it stays as it is, because the server's data is unusable: %w", err))
		}
	}
	// The answer may hold more than was asked for: distributed routers that share a network with those.
	for _, router := range batch.Items {
		if router.GatewayPort == nil && a.options.SkipInternalOnlyRouters {
			continue
		}
		if a.find(router.ID) == nil {
			// It may have been removed while this answer was on its way.
			a.liveFetches.Add(router.ID, priority)
			continue
		}
		present[router.ID] = true
		fetched := &answer{askedAt: askedAt, router: &router, additions: additions[router.ID]}
		if err := a.complete(ctx, fetched, priority); err == nil {
			a.accept(router.ID, fetched, priority)
		} else if slices.Contains(ids, router.ID) {
			fail(router.ID, err)
		} else {
			a.liveFetches.Add(router.ID, priority)
		}
	}
	for _, id := range ids {
		if !present[id] {
			a.accept(id, &answer{askedAt: askedAt}, priority)
		}
	}
}

func (a *Agent) ask(ctx context.Context, ids []neutron.ID) (neutron.Batch[neutron.Router], map[neutron.ID][]plan.Addition, error) {
	batch, err := a.options.Server.Routers(ctx, ids)
	if err != nil {
		return batch, nil, fmt.Errorf("fetch routers: %w", err)
	}
	routers := make([]*neutron.Router, len(batch.Items))
	for i := range batch.Items {
		routers[i] = &batch.Items[i]
	}
	additions, err := extension.Fetch(ctx, a.options.Server, a.options.Extensions, routers)
	return batch, additions, err
}

// complete checks that this host can run a router, and fetches what a distributed one needs besides.
func (a *Agent) complete(ctx context.Context, fetched *answer, priority queue.Priority) (err error) {
	router, mode := fetched.router, a.options.Mode
	switch {
	case !router.Distributed && router.HA && router.HAInterface == nil:
		return errors.New("it is an HA router, but has no HA port on this host")
	case !router.Distributed:
		return nil
	case mode == Legacy:
		return errors.New("it is distributed, but agent_mode is legacy")
	}
	if gateway := router.GatewayPort; gateway != nil && mode != DVRNoExternal {
		onNetwork := func(port neutron.RouterPort) bool { return port.NetworkID == gateway.NetworkID }
		if i := slices.IndexFunc(router.AgentGatewayPorts, onNetwork); i >= 0 {
			fetched.externalPort = &router.AgentGatewayPorts[i]
		} else if fetched.externalPort, err = a.options.Server.AgentGatewayPort(ctx, gateway.NetworkID); errors.Is(err, neutron.ErrRefused) {
			// The external network may be out of addresses. All but local floating IPs work without the port.
			a.log.Warn("no port on the external network; this host serves no floating IP of it", "router", router.ID, "error", err)
		} else if err != nil {
			return fmt.Errorf("get this host's port on the external network: %w", err)
		}
	}
	return a.fetchNeighbours(ctx, router, priority != queue.Live)
}

// accept drops an answer that a newer one has overtaken. The router is applied either way, for a sync to count it.
func (a *Agent) accept(id neutron.ID, fetched *answer, priority queue.Priority) {
	a.mutex.Lock()
	if r := a.enter(id); r.answer == nil || !fetched.askedAt.Before(r.answer.askedAt) {
		r.answer = fetched
	}
	a.routers[id].removed = false
	a.mutex.Unlock()
	a.applies.Add(id, priority)
}
