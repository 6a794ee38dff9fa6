// Package bridges is the host's own side of networks that no L2 agent wires: their Linux bridges, what keeps the host
// and the guests apart, and the way out through the host's own address.
//
// All that must be undone one day is marked in the kernel, so a restart or a cleanup needs no file.
package bridges

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"netagent/internal/wait"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Network is a network as the host must know it.
type Network struct {
	ID, Name string
	Bridge   string
	// Named is set if the operator chose the bridge. Such a one is never made, raised or removed: the host's own
	// connection may come to depend on it, and libvirt and Incus refuse to start a bridge that exists.
	Named bool
	// External networks may be shared with the host. The others are the guests' alone.
	External bool
	MTU      int
	// Subnets and Routers, the MACs of its router ports, tell what the host has learned from this network.
	Subnets []netip.Prefix
	Routers [][6]byte
	Uplink  *Uplink
}

// Uplink makes the host a network's gateway, behind whatever address one of its devices has.
type Uplink struct {
	Device string
	// Gateway is the host's IPv4 address on the bridge.
	Gateway  netip.Prefix
	Forwards []Forward
}

// Forward leads ports of the uplink's address to the same ports of an address on the network.
type Forward struct {
	Protocol uint8
	Ports    spec.Ports
	To       netip.Addr
}

// Finding is something on the host that an operator should know of.
type Finding struct {
	Network, Text string
	// Harmless is set if the network works all the same.
	Harmless bool
}

func (f Finding) String() string {
	if f.Network == "" {
		return f.Text
	}
	return "network " + f.Network + ": " + f.Text
}

// Keeper makes the host match a list of networks. Until it has one, a network's bridge comes with its first port, and
// goes with its last. It is safe for concurrent use.
type Keeper struct {
	log *slog.Logger
	// moved is called when ports belong elsewhere than before.
	moved  func()
	passed chan struct{}

	// passMu is held for a whole pass, and guards the fields up to mu.
	passMu                     sync.Mutex
	bridgeChains, uplinkChains firewall.HostChains
	// foreign are the bridges that others made, and inUse says why a bridge was found to be the host's own. Both outlast
	// the moment in which ifupdown makes a bridge anew, and end with the next Keep.
	foreign map[string]bool
	inUse   map[string]string

	mu       sync.Mutex
	networks []Network
	kept     bool
	routing  bool
	// places holds the index of each network's bridge, or nowhere.
	places   map[string]int
	findings []Finding
}

// nowhere is the place of a network whose ports must be on no bridge.
const nowhere = 0

// NewKeeper touches nothing yet.
func NewKeeper(log *slog.Logger, moved func()) *Keeper {
	return &Keeper{
		log: log, moved: moved, passed: make(chan struct{}, 1), foreign: map[string]bool{}, inUse: map[string]string{},
		bridgeChains: firewall.HostChains{Prefix: "netagent-br", AgainstPolicy: true}, uplinkChains: firewall.HostChains{Prefix: uplinkPrefix},
	}
}

// Keep sets the networks for the next Reconcile. Without routing, their uplinks are another process's work.
func (k *Keeper) Keep(networks []Network, routing bool) {
	k.passMu.Lock()
	defer k.passMu.Unlock()
	clear(k.foreign)
	clear(k.inUse)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.networks = networks
	k.routing = routing
	k.kept = true
}

// Keeps reports whether Keep has been called.
func (k *Keeper) Keeps() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.kept
}

// DoubtFirewall tells that someone has committed to the host's nftables.
func (k *Keeper) DoubtFirewall() {
	k.bridgeChains.Doubt()
	k.uplinkChains.Doubt()
}

// Reconcile makes the host match the networks. What it cannot do is among the Findings.
func (k *Keeper) Reconcile(ctx context.Context) {
	k.passMu.Lock()
	defer k.passMu.Unlock()
	p := k.newPass(ctx)
	p.write = true
	p.run()
	if ctx.Err() != nil {
		return
	}
	for _, change := range p.changes {
		k.log.Debug("changed on the host", "change", change.String())
	}

	k.mu.Lock()
	known := k.findings
	k.findings = p.findings
	moved := p.places != nil && !maps.Equal(k.places, p.places)
	if moved {
		k.places = p.places
	}
	k.mu.Unlock()
	for _, finding := range p.findings {
		if !slices.Contains(known, finding) {
			k.log.Warn(finding.String())
		}
	}
	if moved {
		k.moved()
	}
	wait.Signal(k.passed)
}

// Reconciled is signalled after each Reconcile, and so after each change to the host's links. It is for one receiver.
func (k *Keeper) Reconciled() <-chan struct{} { return k.passed }

// Findings are those of the last Reconcile. The caller must not change them.
func (k *Keeper) Findings() []Finding {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.findings
}

// Inspect returns what a Reconcile would find. It writes nothing, and needs no privilege.
func Inspect(networks []Network) []Finding {
	p := &pass{keeper: NewKeeper(nil, nil), networks: networks, routing: true}
	if p.look() {
		p.judgeAll()
	}
	return p.findings
}

// Cleanup undoes all that a Keeper did, and names each thing. A bridge that still has ports of ours, which are
// another role's, stays as it is.
func Cleanup(ctx context.Context, routing, dryRun bool) (removed []string, err error) {
	p := &pass{ctx: ctx, keeper: NewKeeper(nil, nil), routing: routing, write: !dryRun, cleaning: true}
	p.run()
	for _, change := range p.changes {
		removed = append(removed, string(change.Kind)+" "+change.Detail)
	}
	for _, finding := range p.findings {
		err = errors.Join(err, errors.New(finding.String()))
	}
	return removed, err
}

// pass is one comparison of the networks with the host.
type pass struct {
	ctx      context.Context
	keeper   *Keeper
	networks []Network
	routing  bool
	write    bool
	cleaning bool

	host     *view
	sysctls  namespace.Sysctls
	sites    []*site
	places   map[string]int
	changes  []spec.Change
	findings []Finding
}

func (k *Keeper) newPass(ctx context.Context) *pass {
	k.mu.Lock()
	defer k.mu.Unlock()
	return &pass{ctx: ctx, keeper: k, networks: k.networks, routing: k.routing}
}

// run closes before it opens: the rules stand before anything forwards, and outlast it.
func (p *pass) run() {
	defer p.sysctls.Close()
	if !p.look() {
		return
	}
	p.judgeAll()
	p.places = map[string]int{}
	for _, s := range p.sites {
		p.places[s.ID] = p.settle(s)
	}
	if p.routing {
		p.reconcileUplinks()
	}
	p.releaseOthers()
	if !p.cleaning || !p.write || !slices.ContainsFunc(p.host.links, isOwnPort) {
		p.writeRules(&p.keeper.bridgeChains, p.bridgeRules())
	}
}

func (p *pass) look() bool {
	var err error
	p.host, err = readView()
	p.fail("read the host's devices", err)
	return err == nil
}

// do makes a change, unless the pass only compares, and reports whether that went well.
func (p *pass) do(change spec.Change, apply func() error) bool {
	if p.write {
		if err := apply(); err != nil {
			p.fail(change.String(), err)
			return false
		}
	}
	p.changes = append(p.changes, change)
	return true
}

// fail says nothing of a device that has gone meanwhile. Its notice brings another pass.
func (p *pass) fail(what string, err error) {
	if err != nil && !isGone(err) {
		p.findings = append(p.findings, Finding{Text: fmt.Sprintf("%s: %v", what, err)})
	}
}

func (p *pass) report(s *site, format string, args ...any) {
	p.findings = append(p.findings, Finding{Network: s.Name, Text: fmt.Sprintf(format, args...)})
}

func (p *pass) remark(s *site, format string, args ...any) {
	p.findings = append(p.findings, Finding{Network: s.Name, Text: fmt.Sprintf(format, args...), Harmless: true})
}

func (p *pass) writeRules(chains *firewall.HostChains, rules []firewall.HostRule) (changed, ok bool) {
	changes, err := chains.Reconcile(p.ctx, rules, p.write)
	p.changes = append(p.changes, changes...)
	if err != nil {
		p.findings = append(p.findings, Finding{Text: "write the host's firewall: " + err.Error()})
	}
	return len(changes) > 0, err == nil
}
