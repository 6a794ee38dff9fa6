// Package monitor is root's side of the guests' services. It opens their sockets, and starts and feeds the process
// that reads them. It holds every socket too, so that packets wait in the kernel while either side restarts.
//
// Each agent starts a process of its own, and moves the endpoints to it from those that earlier agents left. So a
// restart and an upgrade are one path. Nothing that a process says is believed: see calls.go and report.go.
package monitor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor/hostdns"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// A process that keeps ending is started again at this pace.
const startInterval, startsAtOnce = 250 * time.Millisecond, 8

// Options configure a Monitor.
type Options struct {
	Home     Home
	Settings guest.Settings
	// Signs are files that another program changes when it is about to take this agent's place. This agent must not change
	// them once it serves an endpoint.
	Signs []string
	// Foreign, if set, reports whether a namespace belongs to a role that this agent lacks.
	Foreign func(spec.Namespace) bool
	// Claimed, if set, is told what the clients of a network with a dynamic pool are said to have asked.
	Claimed func(network neutron.ID, claims []guest.Claim)
	// KeepNetwork and KeepUser are for an agent that lacks the capabilities to give the process a network namespace, or a
	// user, of its own. The rest of the sandbox needs none.
	KeepNetwork, KeepUser bool
	Logger                *slog.Logger
}

// Monitor holds a host's endpoints. Its methods are safe for concurrent use.
type Monitor struct {
	options   Options
	resolvers *hostdns.Resolvers
	signs     signs
	table     table
	report    report
	// lost is signalled when a process has ended.
	lost chan struct{}
	// settled is set once no more endpoints will be claimed from the predecessors.
	settled atomic.Bool
	// exchanges bounds the metadata requests under way, and spares the sockets that are opened on request.
	exchanges chan struct{}
	spares    *rate.Limiter

	// starting is held while a process starts.
	starting sync.Mutex
	starts   *rate.Limiter

	mu sync.Mutex
	// life is Run's context, and nil before.
	life context.Context
	// current may have ended. It is nil before the first start.
	current      *process
	predecessors []*process
	restarts     uint64
	fault        error
}

// New returns a monitor that starts no process before Run or the first endpoint.
func New(options Options) *Monitor {
	// Whatever started netagent may have left it descriptors, which the process must not get.
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	return &Monitor{
		options: options, resolvers: hostdns.New("/etc/resolv.conf"), table: table{byNamespace: map[string][]*entry{}},
		signs: signs{fault: retry.Fault{
			Log: options.Logger, Begins: "guests will not be served while netagent is stopped", MinInterval: time.Hour,
		}},
		lost: make(chan struct{}, 1), exchanges: make(chan struct{}, maxExchanges), spares: rate.NewLimiter(sparesOnHost, sparesOnHost),
		starts: rate.NewLimiter(rate.Every(startInterval), startsAtOnce),
	}
}

// Run keeps a process running and filled. When ctx ends it returns nil, and leaves that process serving.
func (m *Monitor) Run(ctx context.Context) error {
	m.mu.Lock()
	m.life = ctx
	m.mu.Unlock()
	defer m.close()
	backoff := retry.Default()
	fault := retry.Fault{Log: m.options.Logger, Level: slog.LevelError, Begins: "guests are not served", Ends: "guests are served again"}
	for {
		err := panics.Catch(m.refill)
		if m.exiting() {
			return nil
		}
		fault.Note(err)
		var again <-chan time.Time
		if err != nil {
			again = time.After(backoff.Next())
		} else {
			backoff.Reset()
		}
		select {
		case <-ctx.Done():
			return nil
		case <-m.lost:
		case <-again:
		}
	}
}

func (m *Monitor) exiting() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.life != nil && m.life.Err() != nil
}

// refill gives the running process each endpoint whose own process has ended.
func (m *Monitor) refill() (failure error) {
	if _, err := m.running(); err != nil {
		return err
	}
	m.table.each(func(e *entry) {
		if e.wanted.Load() == nil || e.servedBy.alive() {
			return
		}
		if err := m.feed(e, nil, false); err != nil {
			failure = fmt.Errorf("serve %s: %w", e.key, err)
		}
	})
	return failure
}

var errExiting = errors.New("netagent is exiting")

// running returns this agent's own process, which it starts if need be.
func (m *Monitor) running() (*process, error) {
	m.starting.Lock()
	defer m.starting.Unlock()
	m.mu.Lock()
	current, fault := m.current, m.fault
	m.mu.Unlock()
	switch {
	case m.exiting():
		return nil, errExiting
	case current.alive():
		return current, nil
	case fault != nil && m.starts.Tokens() < 1:
		return nil, fault
	}
	time.Sleep(m.starts.Reserve().Delay())
	started, err := m.start()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fault = nil
	if err != nil {
		m.fault = fmt.Errorf("the guest-services process does not start: %w", err)
		return nil, m.fault
	}
	if current != nil {
		m.restarts++
	}
	m.current = started
	return started, nil
}

// attend answers a process until its link is lost. It then makes sure that the process is gone, unless the agent exits.
func (m *Monitor) attend(p *process) {
	cause := p.conn.Run(m.handlers(p), processLimits)
	if m.exiting() {
		return
	}
	p.kill()
	if !p.dismissed.Load() {
		m.options.Logger.Warn("the guest-services process has ended; another takes its sockets over", "pid", p.pid, "error", cause)
	}
	wait.Signal(m.lost)
	if p.isPredecessor {
		p.closeHandle()
	}
}

// processes lists those that are alive, this agent's own first.
func (m *Monitor) processes() (alive []*process) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range append([]*process{m.current}, m.predecessors...) {
		if p.alive() {
			alive = append(alive, p)
		}
	}
	return alive
}

func (m *Monitor) close() {
	m.starting.Lock()
	for _, p := range m.processes() {
		p.conn.Close()
	}
	m.signs.close()
	m.starting.Unlock()
	m.table.each((*entry).clear)
}
