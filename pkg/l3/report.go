package l3

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"netagent/internal/queue"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// reportFloatingIPs tells the server where it is wrong about a floating IP that this host serves.
func (a *Agent) reportFloatingIPs(r *router, fetched *answer, planned *plan.Router, done *outcome) {
	if errors.Is(done.err, context.Canceled) {
		return
	}
	broken := map[netip.Addr]bool{}
	wholly := !itemFailures(done.err, broken)
	before, statuses := a.view(r).statuses, make(map[neutron.ID]neutron.FloatingIPStatus, len(planned.FloatingIPs))
	news := map[neutron.ID]neutron.FloatingIPStatus{}
	for _, floating := range fetched.unusable {
		broken[floating.Address] = true
	}
	// A standby's trouble is not the floating IP's.
	standby := planned.VRRP != nil && planned.SNATNS == nil && r.role != plan.Active
	for _, floating := range slices.Concat(planned.FloatingIPs, fetched.unusable) {
		believed, status := floating.Status, neutron.FloatingIPActive
		if r.reported == fetched {
			believed = before[floating.ID]
		}
		// Trouble with the whole router, such as OVSDB being away, does not stop what already works.
		if broken[floating.Address] || wholly && believed != neutron.FloatingIPActive {
			if status = neutron.FloatingIPError; standby {
				status = believed
			}
		}
		if statuses[floating.ID] = status; status != believed {
			news[floating.ID] = status
		}
	}
	// Any report has the server mark the router's loose floating IPs DOWN. Naming one could overrule its next router.
	loose := before == nil && (done.has(spec.KindAddress, spec.ActionRemove) || done.has(spec.KindRule, spec.ActionRemove))
	for id := range before {
		loose = loose || statuses[id] == ""
	}
	if r.reported != nil {
		for _, floating := range r.reported.router.PortForwardingIPs {
			if before[floating.ID] != "" && statuses[floating.ID] == "" {
				news[floating.ID] = neutron.FloatingIPDown
			}
		}
	}
	if len(news) > 0 || loose {
		a.outbox.floatingIPStatuses(r.id, news, statuses)
	}
	r.reported = fetched
	a.mutex.Lock()
	defer a.mutex.Unlock()
	r.statuses = statuses
}

// itemFailures notes the addresses that failed on their own, and reports whether nothing else did.
func itemFailures(err error, broken map[netip.Addr]bool) (onlyItems bool) {
	switch err := err.(type) { //nolint:errorlint // errors.As would stop at the first
	case nil:
		return true
	case *spec.ItemError:
		broken[err.Address] = true
		return true
	case interface{ Unwrap() []error }:
		onlyItems = true
		for _, each := range err.Unwrap() {
			onlyItems = itemFailures(each, broken) && onlyItems
		}
		return onlyItems
	}
	return errors.Unwrap(err) != nil && itemFailures(errors.Unwrap(err), broken)
}

// outbox holds what the server has yet to hear, and retries until it has. Only the latest word on a thing is sent.
type outbox struct {
	server                            neutron.L3Server
	log                               *slog.Logger
	statusQueue, haQueue, prefixQueue *queue.Queue[neutron.ID]

	mutex       sync.Mutex
	statuses    map[neutron.ID]map[neutron.ID]neutron.FloatingIPStatus
	haStates    map[neutron.ID]haReport
	delegated   map[neutron.ID]netip.Prefix
	lastError   string
	unsupported bool
}

type haReport struct {
	state   neutron.HAState
	against *answer
}

func newOutbox(server neutron.L3Server, log *slog.Logger) *outbox {
	return &outbox{
		server: server, log: log,
		statusQueue: queue.New[neutron.ID](), haQueue: queue.New[neutron.ID](), prefixQueue: queue.New[neutron.ID](),
		statuses: map[neutron.ID]map[neutron.ID]neutron.FloatingIPStatus{}, haStates: map[neutron.ID]haReport{},
		delegated: map[neutron.ID]netip.Prefix{},
	}
}

func (o *outbox) run(ctx context.Context) {
	var senders sync.WaitGroup
	senders.Go(func() { o.statusQueue.Work(ctx, 1, 1, o.sender(o.sendStatuses)) })
	senders.Go(func() { o.haQueue.Work(ctx, 1, largestChunk, o.sender(o.sendHAStates)) })
	senders.Go(func() { o.prefixQueue.Work(ctx, 1, 1, o.sender(o.sendPrefix)) })
	senders.Wait()
}

func (o *outbox) sender(send func(context.Context, []neutron.ID) error) func(context.Context, []neutron.ID, queue.Priority) map[neutron.ID]error {
	return func(ctx context.Context, ids []neutron.ID, _ queue.Priority) map[neutron.ID]error {
		err := send(ctx, ids)
		o.mutex.Lock()
		defer o.mutex.Unlock()
		if err == nil || errors.Is(err, neutron.ErrNotFound) || ctx.Err() != nil {
			o.lastError = ""
			return nil
		}
		if o.lastError != err.Error() {
			o.lastError = err.Error()
			o.log.Warn("a report to the server failed, and will be retried", "error", err)
		}
		failed := map[neutron.ID]error{}
		for _, id := range ids {
			failed[id] = err
		}
		return failed
	}
}

func (o *outbox) forget(router neutron.ID) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	delete(o.statuses, router)
	delete(o.haStates, router)
}

// floatingIPStatuses queues news, and brings what is still unsent up to date with all current statuses.
func (o *outbox) floatingIPStatuses(router neutron.ID, news, current map[neutron.ID]neutron.FloatingIPStatus) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	for id, unsent := range o.statuses[router] {
		if status, served := current[id]; served {
			news[id] = status
		} else if unsent == neutron.FloatingIPDown {
			news[id] = unsent
		}
	}
	o.statuses[router] = news
	o.statusQueue.Add(router, queue.Live)
}

func (o *outbox) sendStatuses(ctx context.Context, routers []neutron.ID) error {
	o.mutex.Lock()
	statuses, unsent := o.statuses[routers[0]]
	o.mutex.Unlock()
	if !unsent {
		return nil
	}
	if err := o.server.SetFloatingIPStatuses(ctx, routers[0], statuses); err != nil {
		return err
	}
	o.mutex.Lock()
	defer o.mutex.Unlock()
	// A report that came meanwhile has queued the router again, and needs an entry even if it is empty.
	if len(statuses) > 0 && maps.Equal(o.statuses[routers[0]], statuses) {
		o.statuses[routers[0]] = map[neutron.ID]neutron.FloatingIPStatus{}
	}
	return nil
}

// haState reports each change, and corrects each answer in which the server believes otherwise. Saying
// "active" again also has the server bind the router's ports to this host.
func (o *outbox) haState(router neutron.ID, state neutron.HAState, against *answer, misbound bool) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	last, known := o.haStates[router]
	o.haStates[router] = haReport{state, against}
	if known && last.state != state || last.against != against && (against.router.HAState != state || misbound) {
		o.haQueue.Add(router, queue.Live)
	}
}

func (o *outbox) sendHAStates(ctx context.Context, routers []neutron.ID) error {
	states := map[neutron.ID]neutron.HAState{}
	o.mutex.Lock()
	for _, id := range routers {
		if report, known := o.haStates[id]; known {
			states[id] = report.state
		}
	}
	o.mutex.Unlock()
	if len(states) == 0 {
		return nil
	}
	return o.server.SetHAStates(ctx, states)
}

// prefixDelegated takes the zero prefix, or plan.Undelegated, for one that is lost.
func (o *outbox) prefixDelegated(subnet neutron.ID, prefix netip.Prefix) {
	if !prefix.IsValid() {
		prefix = plan.Undelegated
	}
	o.mutex.Lock()
	defer o.mutex.Unlock()
	o.delegated[subnet] = prefix
	o.prefixQueue.Add(subnet, queue.Live)
}

func (o *outbox) forgetPrefix(subnet neutron.ID) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	delete(o.delegated, subnet)
}

// prefixSeen corrects a server that has lost a prefix which we still hold.
func (o *outbox) prefixSeen(subnet neutron.ID, believed netip.Prefix) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if held, ok := o.delegated[subnet]; ok && held != believed && held != plan.Undelegated {
		o.prefixQueue.Add(subnet, queue.Live)
	}
}

func (o *outbox) sendPrefix(ctx context.Context, subnets []neutron.ID) error {
	subnet := subnets[0]
	o.mutex.Lock()
	prefix, ok := o.delegated[subnet]
	o.mutex.Unlock()
	if !ok {
		return nil
	}
	err := o.server.SetDelegatedPrefixes(ctx, map[neutron.ID]netip.Prefix{subnet: prefix})
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if errors.Is(err, neutron.ErrUnsupported) {
		if !o.unsupported {
			o.log.Warn("this Neutron release has no process_prefix_update, so subnets cannot take delegated prefixes")
		}
		o.unsupported, err = true, nil
	}
	if prefix == plan.Undelegated && o.delegated[subnet] == prefix && (err == nil || errors.Is(err, neutron.ErrNotFound)) {
		delete(o.delegated, subnet)
	}
	return err
}
