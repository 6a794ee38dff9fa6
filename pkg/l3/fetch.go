package l3

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// fullSync queues every router that is scheduled here, and every one that has left a trace here. The latter go,
// unless a notice has brought them back meanwhile.
func (a *Agent) fullSync(ctx context.Context, _ []struct{}, _ queue.Priority) map[struct{}]error {
	a.ledger.SyncAsking()
	ids, err := a.list(ctx)
	if err != nil {
		a.ledger.SyncFailed(err)
		return map[struct{}]error{{}: err}
	}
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
	askedAt := time.Now()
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
	a.externals.found(owners(namespaces, plan.FIPPrefix))
	a.chunks.keep(ids)

	a.mutex.Lock()
	defer a.mutex.Unlock()
	a.noteListing(ids, askedAt)
	for _, id := range slices.Concat(ids, owners(namespaces, plan.RouterPrefix), owners(namespaces, plan.SNATPrefix)) {
		a.enter(id)
	}
	return slices.Sorted(maps.Keys(a.routers)), nil
}

// freshlyBooted takes a host without any router namespace for one that has just booted.
func freshlyBooted() bool {
	namespaces, err := namespace.List()
	return err == nil && len(owners(namespaces, plan.RouterPrefix)) == 0
}

// owners lists the ids in the names of namespaces of one kind.
func owners(namespaces []spec.Namespace, prefix string) (ids []neutron.ID) {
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
	// A queue's Repair is only its way to keep a backoff.
	failed, priority := map[neutron.ID]error{}, min(priority, queue.Resync)
	for rest := ids; len(rest) > 0; {
		var chunk []neutron.ID
		for ; len(rest) > 0 && len(chunk) < a.chunks.limit(); rest = rest[1:] {
			if askedAt := time.Now(); a.mayAsk(rest[0]) {
				chunk = append(chunk, rest[0])
			} else {
				a.accept(rest[0], &answer{askedAt: askedAt}, priority)
			}
		}
		if len(chunk) > 0 {
			a.fetchChunk(ctx, chunk, priority, failed)
		}
	}
	return failed
}

func (a *Agent) countFetches(ids []neutron.ID, step int) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	for _, id := range ids {
		r := a.enter(id)
		if r.fetches += step; r.fetches == 0 {
			r.pruneNeighbours()
			a.forgetIfDone(r)
		}
	}
}

func (a *Agent) fetchChunk(ctx context.Context, ids []neutron.ID, priority queue.Priority, failed map[neutron.ID]error) {
	askedAt := time.Now()
	var batch neutron.Batch[neutron.Router]
	var objects map[neutron.ID]ext.Objects
	err := panics.Catch(func() (err error) {
		batch, objects, err = a.ask(ctx, ids)
		return err
	})
	fail := func(id neutron.ID, err error) {
		failed[id] = err
		a.noteFetchError(id, err)
	}
	if a.chunks.isOutage(ids, err) {
		a.ledger.SyncFailed(err)
		for _, id := range ids {
			failed[id] = err
		}
		return
	}
	a.ledger.Answered()
	switch {
	case err != nil && len(ids) > 1:
		// One router may be all that the server, or an extension, trips over.
		a.fetchChunk(ctx, ids[:len(ids)/2], priority, failed)
		a.fetchChunk(ctx, ids[len(ids)/2:], priority, failed)
		return
	case err != nil:
		fail(ids[0], err)
		return
	}
	a.chunks.answered(ids)

	routers := map[neutron.ID]*neutron.Router{}
	for i, router := range batch.Items {
		routers[router.ID] = &batch.Items[i]
		// The answer also holds the distributed routers that share a network with those asked for. One that is
		// known gets notices of its own.
		if router.Distributed && a.find(router.ID) == nil {
			a.noteScheduled(router.ID)
			a.liveFetches.Add(router.ID, queue.Repair)
		}
	}
	for _, id := range ids {
		fetched := &answer{askedAt: askedAt}
		if err := batch.Invalid[id]; err != nil {
			fail(id, fmt.Errorf("it stays as it is, because the server's data is unusable: %w", err))
			continue
		}
		if router := routers[id]; router != nil && a.belongsHere(router) {
			fetched.router, fetched.objects = router, objects[id]
			if err := panics.Catch(func() error { return a.complete(ctx, fetched, priority) }); err != nil {
				fail(id, err)
				continue
			}
			failed[id] = fetched.lack
		}
		a.accept(id, fetched, priority)
	}
}

func (a *Agent) ask(ctx context.Context, ids []neutron.ID) (neutron.Batch[neutron.Router], map[neutron.ID]ext.Objects, error) {
	batch, err := a.options.Server.Routers(ctx, ids)
	if err != nil {
		return batch, nil, fmt.Errorf("fetch routers: %w", err)
	}
	// The objects of a router that the server added of its own accord must not fail those asked for.
	var routers []*neutron.Router
	for i, router := range batch.Items {
		if slices.Contains(ids, router.ID) {
			routers = append(routers, &batch.Items[i])
		}
	}
	objects, err := a.options.Extensions.Fetch(ctx, routers)
	return batch, objects, err
}

// complete sets aside the floating IPs that cannot be served, and fetches what a distributed router needs besides.
func (a *Agent) complete(ctx context.Context, fetched *answer, priority queue.Priority) (err error) {
	router, mode := fetched.router, a.options.Mode
	router.FloatingIPs = slices.DeleteFunc(slices.Clone(router.FloatingIPs), func(floating neutron.FloatingIP) bool {
		if !floating.FixedAddress.IsValid() {
			fetched.unusable = append(fetched.unusable, floating)
		}
		return !floating.FixedAddress.IsValid()
	})
	switch {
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
			fetched.unusable = append(fetched.unusable, plan.LocalFloatingIPs(router, a.options.HostName)...)
			fetched.lack = fmt.Errorf("this host has no port on the external network: %w", err)
		} else if err != nil {
			return fmt.Errorf("get this host's port on the external network: %w", err)
		}
	}
	return a.fetchNeighbours(ctx, router, priority != queue.Live)
}

func (a *Agent) noteFetchError(id neutron.ID, err error) {
	a.mutex.Lock()
	a.routers[id].fetchErr = err
	a.mutex.Unlock()
	a.ledger.Record(id, inspect.Pass{Err: err})
}

// accept drops an answer that a newer one has overtaken. The router is applied either way, for a sync to count it.
func (a *Agent) accept(id neutron.ID, fetched *answer, priority queue.Priority) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	r := a.routers[id]
	if r.answer == nil || !fetched.askedAt.Before(r.answer.askedAt) {
		a.confirmPushes(id, fetched)
		r.answer = a.withPushes(*fetched)
	}
	r.removed, r.fetchErr = false, nil
	a.applies.Add(id, priority)
}
