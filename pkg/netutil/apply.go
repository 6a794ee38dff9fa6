package netutil

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/shaping"
	"netagent/pkg/netutil/spec"
)

// maxParallelSteps bounds the threads that one plan can hold in the kernel.
const maxParallelSteps = 16

// Apply makes a namespace match its plan, and returns what it changed. It carries on past a failure wherever that
// exposes no traffic, and joins the errors. The host keeps the plan, so the caller must not change it afterwards.
func (h *Host) Apply(ctx context.Context, plan spec.Plan) ([]spec.Change, error) {
	if err := validate(plan); err != nil {
		return nil, err
	}
	record := h.watcher.lock(plan.Namespace)
	defer h.watcher.unlock(record)
	p := h.newPass(ctx, plan)
	p.write = true
	p.previous = record.plan
	record.patchable = false // also after a panic
	err := p.run()
	h.noteApplied(record, plan, err)
	if err != nil {
		record.failedChanges = h.compare(ctx, *record.plan).changes
	}
	return p.changes, err
}

func (h *Host) noteApplied(record *record, plan spec.Plan, err error) {
	record.hasFirewall = plan.Firewall.Prefix != ""
	record.firewall = withoutRules(plan.Firewall)
	record.patchable = err == nil
	record.failedChanges = nil
	plan.Firewall = spec.Firewall{} // watched by other means
	h.watcher.setPlan(record, &plan)
}

// Diff returns what Apply would change, and writes nothing.
func (h *Host) Diff(ctx context.Context, plan spec.Plan) ([]spec.Change, error) {
	if err := validate(plan); err != nil {
		return nil, err
	}
	record := h.watcher.lock(plan.Namespace)
	defer h.watcher.unlock(record)
	p := h.compare(ctx, plan)
	return p.changes, errors.Join(append(p.errs, p.ovsdbErr)...)
}

func (h *Host) compare(ctx context.Context, plan spec.Plan) *pass {
	p := h.newPass(ctx, plan)
	_ = p.run() // the errors stay in the pass
	return p
}

// Remove unplugs a namespace's ports, also if the namespace itself is gone, deletes it and ends its Watch. If a port
// cannot be unplugged, the namespace stays.
func (h *Host) Remove(ctx context.Context, ns spec.Namespace) ([]spec.Change, error) {
	record := h.watcher.lock(ns)
	defer h.watcher.unlock(record)
	p := h.newPass(ctx, spec.Plan{Namespace: ns})
	p.write = true
	p.previous = record.plan
	err := p.open()
	defer p.close()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if err := p.readLinks(); err != nil {
		return nil, err
	}
	h.watcher.setPlan(record, nil)
	record.hasFirewall = false
	p.removeLinks()
	if len(p.errs) > 0 {
		return p.changes, errors.Join(p.errs...)
	}
	h.announcer.Forget(ns)
	h.flows.Forget(ns)
	h.firewall.Forget(ns)
	h.watcher.forget(record)
	if _, err := os.Lstat(namespace.Path(ns)); err == nil {
		p.do(step{spec.Removed(spec.KindNamespace, string(ns)), func() error { return namespace.Delete(ns) }})
	}
	return p.changes, errors.Join(p.errs...)
}

// pass is one comparison of a plan with the kernel. Each stage reads the kernel after the stages before it have
// written, since one write can undo much else: a link that goes down loses its routes.
type pass struct {
	ctx   context.Context
	host  *Host
	plan  spec.Plan
	write bool
	// previous is the plan applied before, if this process knows it.
	previous *spec.Plan

	// switchCtx is for the waits on Open vSwitch. It ends when one of them has run out.
	switchCtx    context.Context
	giveUpSwitch context.CancelCauseFunc

	// kernel is nil if the namespace is missing, and all lists are then empty.
	kernel *netlink.Handle
	links  map[string]netlink.Link
	// sysctls are for use inside the namespace.
	sysctls namespace.Sysctls
	// created is set if this pass made the namespace.
	created bool
	// connected are the addresses that the kernel should have a route for.
	connected []deviceAddress

	changes []spec.Change
	errs    []error
	// ovsdbErr is why the switch could not be compared. ownerMissing is set if a port there names no namespace.
	ovsdbErr     error
	ownerMissing bool

	// journal is nil until a pass that writes has its namespace.
	journal       *firewall.Journal
	endedFlows    []conntrack.Filter
	announcements map[string][]netip.Addr
}

// step is a change and the way to make it.
type step struct {
	spec.Change
	make func() error
}

// newPass returns a pass that only compares. Run or close it.
func (h *Host) newPass(ctx context.Context, plan spec.Plan) *pass {
	p := &pass{ctx: ctx, host: h, plan: plan}
	p.switchCtx, p.giveUpSwitch = context.WithCancelCause(ctx)
	return p
}

func (p *pass) run() error {
	defer p.close()
	p.runStages()
	return p.finish()
}

func (p *pass) finish() error {
	if p.write {
		p.endFlows()
		for device, addresses := range p.announcements {
			p.host.Announce(p.plan.Namespace, device, addresses...)
		}
	}
	return errors.Join(p.errs...)
}

func (p *pass) runStages() {
	// The order of writes: what is unwanted stops forwarding before its filters go, and filters stand before
	// anything new forwards. A stage returns an error only if the later ones must not run.
	for _, stage := range []func() error{
		p.ensureNamespace, p.readLinks, p.removeStaleLinks, p.reconcileFirewall, p.reconcileSysctls, p.plugLinks,
		p.configureLinks, p.limitRates, p.reconcileAddresses, p.reconcileNeighbours, p.reconcileRoutes, p.reconcileRules,
	} {
		err := p.ctx.Err()
		if err == nil {
			err = stage()
		}
		if err != nil {
			p.fail(err)
			return
		}
	}
}

// endFlows does not heed the context: the changes have been made, and their flows must not outlast them.
func (p *pass) endFlows() {
	if p.journal == nil {
		return
	}
	p.endFlowsOf(p.journal.Addresses()...)
	if err := p.host.flows.Delete(p.plan.Namespace, p.endedFlows); err != nil {
		p.fail(err)
		return
	}
	p.journal.Settle()
}

func (p *pass) open() (err error) {
	p.kernel, err = namespace.Netlink(p.plan.Namespace)
	return err
}

func (p *pass) close() {
	p.giveUpSwitch(nil)
	p.sysctls.Close()
	if p.kernel != nil {
		p.kernel.Close()
	}
}

func (p *pass) ensureNamespace() error {
	ns := p.plan.Namespace
	err := p.open()
	if errors.Is(err, fs.ErrNotExist) {
		err = p.try(step{spec.Added(spec.KindNamespace, string(ns)), func() error { return namespace.Create(ns) }})
		if err == nil && p.write {
			p.host.firewall.Forget(ns)
			p.created = true
			err = p.open()
		}
	}
	if err != nil || !p.write {
		return err
	}
	p.journal = firewall.OpenJournal(ns)
	// Before anything is read, so that no later change goes unnoticed.
	return p.host.watcher.follow(ns)
}

func (p *pass) reconcileFirewall() error {
	wanted := p.plan.Firewall
	if wanted.Prefix == "" {
		if p.write {
			p.journal.KeepRules()
		}
		return nil
	}
	if p.kernel == nil {
		detail := fmt.Sprintf("%d rules under %s", len(wanted.IPv4)+len(wanted.IPv6), wanted.Prefix)
		p.changes = append(p.changes, spec.Added(spec.KindFirewall, detail))
		return nil
	}
	return p.takeFirewallOutcome(p.host.firewall.Reconcile(p.ctx, p.plan.Namespace, wanted, p.journal))
}

func (p *pass) takeFirewallOutcome(changes []spec.Change, flows []conntrack.Filter, err error) error {
	p.changes = append(p.changes, changes...)
	p.endedFlows = append(p.endedFlows, flows...)
	if spec.OnlyItemErrors(err) {
		p.fail(err)
		return nil
	}
	p.closeUnfiltered()
	return err
}

func (p *pass) limitRates() error {
	changes, err := shaping.Reconcile(p.plan.Namespace, p.kernel, p.plan.Links, p.write)
	p.changes = append(p.changes, changes...)
	p.fail(err)
	return nil
}

// try makes a step, unless the pass only compares, and notes its change.
func (p *pass) try(s step) error {
	if p.write {
		if err := s.make(); err != nil {
			return fmt.Errorf("%s: %w", s.Change, err)
		}
	}
	p.changes = append(p.changes, s.Change)
	return nil
}

// do is try for a step whose failure stops nothing else.
func (p *pass) do(s step) bool {
	err := p.try(s)
	p.fail(err)
	return err == nil
}

// doItem is do for one address or route.
func (p *pass) doItem(address netip.Addr, s step) bool {
	err := p.try(s)
	if err != nil {
		p.fail(&spec.ItemError{Kind: s.Kind, Address: address, Err: err})
	}
	return err == nil
}

// doTogether makes steps side by side: plugging and unplugging is mostly waiting. A step without a Change is
// bookkeeping, and is not reported.
func (p *pass) doTogether(steps []step) {
	errs := make([]error, len(steps))
	if p.write {
		var group errgroup.Group
		group.SetLimit(maxParallelSteps)
		for i, s := range steps {
			group.Go(func() error {
				errs[i] = panics.Catch(s.make)
				p.noteSwitch(errs[i])
				return nil
			})
		}
		_ = group.Wait()
	}
	for i, s := range steps {
		if s.Change == (spec.Change{}) {
			p.fail(errs[i])
		} else {
			p.do(step{s.Change, func() error { return errs[i] }})
		}
	}
}

func (p *pass) fail(err error) {
	if err != nil {
		p.errs = append(p.errs, err)
	}
}

func (p *pass) announce(device string, addresses ...netip.Addr) {
	if p.announcements == nil {
		p.announcements = map[string][]netip.Addr{}
	}
	p.announcements[device] = append(p.announcements[device], addresses...)
}
