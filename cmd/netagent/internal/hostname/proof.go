// Package hostname decides whether the name under which the roles report can be trusted.
package hostname

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
)

// Proof keeps the roles from acting under a wrong host name, for which the server would list none of the routers
// and networks that are here.
//
// A role's name is in doubt if the role has namespaces here, and either the server did not know the name or the role
// last ran under another. While any is, no role reports or syncs: the server schedules to every agent that reports.
type Proof struct {
	log *slog.Logger
	// hasNamespaces reports whether a role has namespaces here, and pluggedPorts lists the ports in them.
	hasNamespaces func(config.Role) bool
	pluggedPorts  func(config.Role) []pluggedPort
	findPorts     func(context.Context, []neutron.MAC) ([]neutron.Port, error)
	doubted       chan struct{}

	mu    sync.Mutex
	roles map[config.Role]*roleName
	// settled is closed while no name is in doubt.
	settled chan struct{}
}

type roleName struct {
	host    string
	records Records
	record  record
	// unsaved is set while the last write of the record has failed.
	unsaved   bool
	saveFault *retry.Fault
	// firstProof is closed by the name's first proof. It is nil unless the role's namespaces still wait for that.
	firstProof chan struct{}
	// doubt is why the name is not trusted, if it is not.
	doubt string
}

func (r *roleName) proven() bool {
	return r.record.Host == r.host && !slices.Contains(r.record.Unproven, r.host)
}

func (r *roleName) vouched() bool { return r.proven() && r.record.Vouched }

// NewProof returns a Proof that asks the server for ports by findPorts.
func NewProof(log *slog.Logger, findPorts func(context.Context, []neutron.MAC) ([]neutron.Port, error)) *Proof {
	p := &Proof{
		log: log, hasNamespaces: hasNamespaces, pluggedPorts: pluggedPorts, findPorts: findPorts,
		doubted: make(chan struct{}, 1), roles: map[config.Role]*roleName{}, settled: make(chan struct{}),
	}
	close(p.settled)
	return p
}

// Add judges a role's name by what earlier runs have left. Call it before the role reports.
func (p *Proof) Add(host string, records Records) {
	role := records.Role
	name := &roleName{host: host, records: records, record: records.load()}
	name.saveFault = &retry.Fault{Log: p.log, Begins: "a record of the host name cannot be written"}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.roles[role] = name
	if name.proven() || !p.hasNamespaces(role) {
		return
	}
	name.firstProof = make(chan struct{})
	switch {
	case name.record.Host != "" && name.record.Host != host:
		p.doubt(role, fmt.Sprintf("the %s role last ran here as %q", role, name.record.Host))
	case slices.Contains(name.record.Unproven, host):
		p.doubt(role, "it was not proven when netagent last ran")
	}
}

// doubt needs mu.
func (p *Proof) doubt(role config.Role, why string) {
	name := p.roles[role]
	if name.doubt != "" {
		return
	}
	if p.describeDoubt() == "" {
		p.settled = make(chan struct{})
	}
	name.doubt = why
	name.noteUnproven()
	p.log.Warn("the host name is in doubt; nothing changes until the server's ports or an operator confirm it", "host", name.host, "reason", why)
	wait.Signal(p.doubted)
}

func (r *roleName) noteUnproven() {
	if !slices.Contains(r.record.Unproven, r.host) {
		r.record.Unproven = append(r.record.Unproven, r.host)
		r.save()
	}
}

func (r *roleName) save() {
	err := r.records.save(r.record)
	r.saveFault.Note(err)
	r.unsaved = err != nil
}

// evidence is what proves a name.
type evidence string

const (
	byServer   evidence = "the server"
	byPorts    evidence = "ports that are here and bound to it"
	byOperator evidence = "an operator"
)

// prove needs mu.
func (p *Proof) prove(name *roleName, by evidence) {
	if vouched := by != byServer; !name.proven() || name.record.Vouched != vouched || name.unsaved {
		name.record = record{Host: name.host, Vouched: vouched}
		name.save()
	}
	if name.firstProof != nil {
		close(name.firstProof)
		name.firstProof = nil
	}
	if name.doubt == "" {
		return
	}
	name.doubt = ""
	p.log.Info("the host name is proven", "host", name.host, "by", string(by))
	if p.describeDoubt() == "" {
		close(p.settled)
	}
}

// describeDoubt needs mu.
func (p *Proof) describeDoubt() string {
	for _, role := range slices.Sorted(maps.Keys(p.roles)) {
		if name := p.roles[role]; name.doubt != "" {
			return fmt.Sprintf("the host name %q is in doubt, because %s; netagent changes nothing. Correct `host` and restart it, "+
				"or run `netagent confirm-host`, which removes from here all that is not scheduled to this name", name.host, name.doubt)
		}
	}
	return ""
}

// Doubt says what an operator must decide, or nothing.
func (p *Proof) Doubt() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.describeDoubt()
}

// Confirm takes an operator's word.
func (p *Proof) Confirm() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.describeDoubt() == "" {
		return errors.New("the host name is not in doubt")
	}
	for _, name := range p.roles {
		p.prove(name, byOperator)
	}
	return nil
}

// roleGuard is one role's rpc.HostGuard.
type roleGuard struct {
	*Proof
	role config.Role
}

// Guard returns what holds back a role's reports.
func (p *Proof) Guard(role config.Role) rpc.HostGuard { return roleGuard{p, role} }

func (g roleGuard) AwaitReport(ctx context.Context) {
	for hold := g.admit(); hold != nil; hold = g.admit() {
		select {
		case <-hold:
		case <-ctx.Done():
			return
		}
	}
}

// admit returns what the role must wait for, or nil if it is now to report.
func (g roleGuard) admit() (hold <-chan struct{}) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.describeDoubt() != "" {
		return g.settled
	}
	if name := g.roles[g.role]; name != nil && !name.proven() && (name.firstProof != nil || g.hasNamespaces(g.role)) {
		// The server calls a name new only once, and a crash could lose that answer.
		name.noteUnproven()
		return nil
	}
	// A role with nothing to lose would build under a name that another role's answer then puts in doubt.
	for _, other := range g.roles {
		if other.firstProof != nil {
			return other.firstProof
		}
	}
	return nil
}

func (g roleGuard) Reported(registration rpc.Registration) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch name := g.roles[g.role]; {
	case name == nil, name.doubt != "", registration == rpc.NotDelivered:
	case registration == rpc.NewAgent && !name.vouched() && g.hasNamespaces(g.role):
		g.doubt(g.role, fmt.Sprintf("the server had no %s agent of that name", g.role))
	case registration != rpc.Unanswered:
		g.prove(name, byServer)
	case !name.proven() && g.hasNamespaces(g.role):
		g.doubt(g.role, "the server's answer to the first report under that name was lost")
	}
	return g.describeDoubt() == ""
}

// Run asks the server about the ports that are here for as long as a name is in doubt.
func (p *Proof) Run(ctx context.Context) error {
	backoff := retry.Default()
	for {
		var again <-chan time.Time
		if p.Doubt() != "" {
			p.checkPortBindings(ctx)
			again = time.After(backoff.Next())
		}
		select {
		case <-ctx.Done():
			return nil
		case <-p.doubted:
			backoff.Reset()
		case <-again:
		}
	}
}

// checkPortBindings asks only about the namespaces of roles in doubt. Nothing has been added to those under this name.
func (p *Proof) checkPortBindings(ctx context.Context) {
	for _, role := range config.Roles {
		p.mu.Lock()
		var name roleName
		if p.roles[role] != nil {
			name = *p.roles[role]
		}
		p.mu.Unlock()
		if name.doubt == "" {
			continue
		}
		hosts, err := p.boundHosts(ctx, role)
		if err != nil {
			p.log.Debug("the server was not asked where this host's ports are bound", "error", err)
		}
		// A router that has moved to the host whose name was copied would otherwise prove that name.
		stillFormer := name.record.Host != name.host && hosts[name.record.Host]
		if !hosts[name.host] || stillFormer {
			continue
		}
		p.mu.Lock()
		for _, same := range p.roles {
			if same.host == name.host {
				p.prove(same, byPorts)
			}
		}
		p.mu.Unlock()
	}
}

// boundHosts returns the hosts to which a role's ports here are bound.
func (p *Proof) boundHosts(ctx context.Context, role config.Role) (map[string]bool, error) {
	idPrefixes := map[neutron.MAC]string{}
	for _, port := range p.pluggedPorts(role) {
		idPrefixes[port.mac] = port.idPrefix
	}
	ports, err := p.findPorts(ctx, slices.Collect(maps.Keys(idPrefixes)))
	hosts := map[string]bool{}
	for _, port := range ports {
		// A MAC is unique only on its network.
		if prefix, here := idPrefixes[port.MAC]; here && port.BindingHost != "" && strings.HasPrefix(string(port.ID), prefix) {
			hosts[port.BindingHost] = true
		}
	}
	return hosts, err
}
