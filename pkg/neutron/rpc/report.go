package rpc

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

// Agent is one role of this host as the server knows it. It reports the role's state, and decides when to resync.
type Agent struct {
	client         *rpcclient.Client
	options        AgentOptions
	state          agentState
	configurations func(commonConfigurations) any
	updated        chan struct{}
	// reporting replaces the options of those names, and reportingChanged is signalled when it changes.
	reporting        atomic.Pointer[reporting]
	reportingChanged chan struct{}

	mu     sync.Mutex
	status ReportStatus
}

type reporting struct {
	interval      time.Duration
	logHeartbeats bool
}

// ReportStatus tells how an agent's state reports fare.
type ReportStatus struct {
	// Accepted is when the server last accepted a report, and zero before the first.
	Accepted time.Time
	// Err is why the latest report failed, or nil.
	Err error
}

type agentState struct {
	Type             string `json:"agent_type"`
	Binary           string `json:"binary"`
	Topic            string `json:"topic"`
	Host             string `json:"host"`
	AvailabilityZone string `json:"availability_zone,omitempty"`
	Configurations   any    `json:"configurations"`
	UUID             string `json:"uuid"`
	Starting         bool   `json:"start_flag,omitempty"`
}

func newAgent(client *rpcclient.Client, options AgentOptions, state agentState, configurations func(commonConfigurations) any) *Agent {
	options.Logger = orDiscard(options.Logger).With("agent", state.Type)
	if options.Notify == nil {
		options.Notify = func(neutron.Notice) {}
	}
	state.Host = options.Host
	a := &Agent{
		client: client, options: options, state: state, configurations: configurations,
		updated: make(chan struct{}, 1), reportingChanged: make(chan struct{}, 1),
	}
	a.reporting.Store(&reporting{options.ReportInterval, options.LogHeartbeats})
	return a
}

// SetReporting changes ReportInterval and LogHeartbeats. A change is followed by a report at once.
func (a *Agent) SetReporting(interval time.Duration, logHeartbeats bool) {
	next := reporting{interval, logHeartbeats}
	if before := a.reporting.Swap(&next); *before != next {
		wait.Signal(a.reportingChanged)
	}
}

// Status returns the outcome of the latest report.
func (a *Agent) Status() ReportStatus {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.status
}

// agentUpdated leaves the resync to Run, because a stale cast can arrive before the server knows this agent.
func (a *Agent) agentUpdated(json.RawMessage) (any, error) {
	wait.Signal(a.updated)
	return nil, nil
}

const (
	firstBackoff = 100 * time.Millisecond
	maxBackoff   = 2 * time.Second
	// A server that has the report, and is too busy to answer, is not helped by more of them.
	leastReportTimeout = 10 * time.Second
)

// Run reports as soon as the client is connected, and then at each interval, until ctx ends. It then returns nil.
func (a *Agent) Run(ctx context.Context) error {
	for {
		lost, err := a.client.Connected(ctx)
		if err != nil {
			return nil //nolint:nilerr // The only error is the end of ctx.
		}
		reason := "reconnected to the broker, or to one of its queues"
		if a.Status().Accepted.IsZero() {
			reason = "started"
		}
		a.reportUntil(ctx, lost, reason)
	}
}

// reportUntil reports over one connection. A reason to resync is owed until a report has been accepted.
func (a *Agent) reportUntil(ctx context.Context, lost <-chan struct{}, owed string) {
	backoff := retry.Backoff{First: firstBackoff}
	for {
		guard := a.options.Guard
		if guard != nil {
			guard.AwaitReport(ctx)
		}
		before, started := a.Status(), time.Now()
		verdict, err := a.report(ctx, before.Accepted.IsZero())
		if ctx.Err() != nil {
			return
		}
		proceed := guard == nil || guard.Reported(registrationOf(verdict, err))
		a.record(before, err)
		if err == nil && !proceed {
			owed = cmp.Or(owed, "the host name is proven")
			continue
		}

		var due <-chan time.Time
		if err != nil {
			// Only a broker or a server that is not there yet is worth asking so often.
			backoff.Max = maxBackoff
			if errors.Is(err, neutron.ErrRefused) || errors.Is(err, errDiscarded) {
				backoff.Max = max(maxBackoff, a.reporting.Load().interval/3)
			}
			due = time.After(backoff.Next())
		} else {
			if reason := cmp.Or(owed, a.reasonToResync(before, verdict)); reason != "" {
				a.options.Notify(neutron.ResyncNeeded{Reason: reason})
			}
			owed = ""
			backoff.Reset()
			if interval := a.reporting.Load().interval; interval > 0 {
				due = time.After(interval - time.Since(started))
			}
		}
		select {
		case <-due:
		case <-a.reportingChanged:
		case <-a.updated:
			owed = cmp.Or(owed, "the agent's admin state changed")
		case <-lost:
			return
		case <-ctx.Done():
			return
		}
	}
}

func registrationOf(verdict string, err error) Registration {
	switch {
	case errors.Is(err, rpcclient.ErrNoRoute), errors.Is(err, errDiscarded):
		return NotDelivered
	case err != nil:
		return Unanswered
	case verdict == "new":
		return NewAgent
	}
	return KnownAgent
}

func (a *Agent) reasonToResync(before ReportStatus, verdict string) string {
	switch {
	case verdict == "revived":
		return "the server had taken this agent for dead"
	case verdict == "new":
		return "the server had forgotten this agent"
	// One slow answer is no reason: every agent would then resync just when the server is overloaded.
	case before.Err != nil && time.Since(before.Accepted) > a.reporting.Load().interval*5/2:
		return "the server was unreachable"
	}
	return ""
}

func (a *Agent) record(before ReportStatus, err error) {
	after := ReportStatus{Accepted: before.Accepted, Err: err}
	log := a.options.Logger
	switch {
	case err == nil:
		after.Accepted = time.Now()
		if before.Accepted.IsZero() || before.Err != nil {
			log.Info("the server accepts state reports")
		}
	case errors.Is(err, rpcclient.ErrUnavailable): // The client has named the cause.
	case faultKind(err) != faultKind(before.Err):
		log.Warn("the state report failed; retrying", "error", err)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.status = after
}

// faultKind tells causes apart, whose texts vary from try to try. It is zero for no fault.
func faultKind(err error) int {
	kinds := []error{nil, rpcclient.ErrUnavailable, rpcclient.ErrNoRoute, neutron.ErrTimeout, neutron.ErrRefused, errDiscarded}
	for i, kind := range kinds {
		if errors.Is(err, kind) {
			return i
		}
	}
	return len(kinds)
}

var errDiscarded = errors.New("the server discarded the report as older than its own start; if this lasts, compare the clocks")

func (a *Agent) report(ctx context.Context, starting bool) (verdict string, err error) {
	state := a.state
	common := commonConfigurations{a.reporting.Load().logHeartbeats, a.options.Version}
	state.Configurations, state.UUID, state.Starting = a.configurations(common), uuid.NewString(), starting
	result, err := a.client.Call(ctx, rpcclient.Request{
		Target: rpcclient.Target{Topic: reportsTopic}, Method: "report_state", Version: "1.0",
		Args: arguments{
			"agent_state": arguments{"agent_state": state},
			"time":        time.Now().UTC().Format("2006-01-02T15:04:05.000000"),
		},
		Timeout: max(a.reporting.Load().interval, leastReportTimeout), Urgent: true,
	})
	switch {
	case err != nil:
		return "", classify(err)
	case isNull(result):
		return "", errDiscarded
	case json.Unmarshal(result, &verdict) != nil || verdict != "new" && verdict != "alive" && verdict != "revived":
		return "", badAnswer("report_state", fmt.Errorf("the verdict is %.64q", []byte(result)))
	}
	return verdict, nil
}
