package metadata

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"

	"netagent/internal/panics"
	guestmetadata "netagent/pkg/guest/metadata"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

const (
	trialTimeout = 10 * time.Second
	// nobody is the ID of no network, instance or project.
	nobody = "00000000-0000-0000-0000-000000000000"
	// signedPath is one for which Nova checks the signature and looks the instance up.
	signedPath = "/latest/meta-data/instance-id"

	// The latest failure of so many routers and networks is kept, and counts for so long.
	maxFailures, failureMemory = 16, 5 * time.Minute
)

// nobodysAddress is for documentation (RFC 5737). It only fills a header and a filter.
var nobodysAddress = netip.MustParseAddr("192.0.2.1")

// Try sends Nova a signed request for an instance that does not exist. Nova checks the signature first, so 404 is good news.
func (n Nova) Try(ctx context.Context) error {
	transport := n.transport()
	defer transport.CloseIdleConnections()
	request := upstreamRequest(ctx, trialRequest(guestmetadata.Origin{}, nobodysAddress, signedPath))
	n.sign(request, neutron.Port{DeviceID: nobody, ProjectID: nobody})
	response, err := transport.RoundTrip(request)
	if errors.Is(err, context.DeadlineExceeded) {
		return errors.New("it does not answer")
	} else if err != nil {
		return err
	}
	defer response.Body.Close()
	return faultOfStatus(response.StatusCode)
}

// String names the server.
func (n Nova) String() string { return "Nova at " + n.address() }

func trialRequest(origin guestmetadata.Origin, source netip.Addr, path string) *guestmetadata.Request {
	return &guestmetadata.Request{Origin: origin, Source: source, Method: http.MethodGet, Target: path, ConnectTimeout: trialTimeout}
}

func faultOfStatus(status int) error {
	switch status {
	case http.StatusOK, http.StatusBadRequest, http.StatusNotFound, http.StatusConflict:
		return nil
	case http.StatusForbidden:
		return errForbidden
	}
	return fmt.Errorf("it answers %d %s", status, http.StatusText(status))
}

// failure is a guest's request that got a bad status.
type failure struct {
	origin guestmetadata.Origin
	source netip.Addr
	status int
	at     time.Time
}

// health takes a guest's failure only as a reason to try for itself, since a tenant can make its own requests fail.
type health struct {
	mu sync.Mutex
	// seenAt is when a request or a trial last showed anything.
	seenAt time.Time
	// failures are those since a guest was last answered.
	failures map[guestmetadata.Origin]failure
	latest   failure
	// suspect is set from a failure until a trial has passed, or a guest is answered.
	suspect bool
	fault   error
	// tried is closed when the trial that is under way is over. It is nil if there is none.
	tried chan struct{}
}

// observe returns ask, with a note taken of how each request ends.
func (h *health) observe(ask monitor.AskFunc) monitor.AskFunc {
	return func(ctx context.Context, asked *guestmetadata.Request, lookedUp func()) guestmetadata.Response {
		response := ask(ctx, asked, lookedUp)
		h.note(failure{asked.Origin, asked.Source, response.Status, time.Now()})
		return response
	}
}

func (h *health) note(ended failure) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case ended.status == http.StatusOK:
		h.seenAt = ended.at
		h.suspect = false
		h.failures, h.fault = nil, nil
	case faultOfStatus(ended.status) != nil:
		h.suspect = true
		h.latest, h.seenAt = ended, ended.at
		if h.failures == nil {
			h.failures = map[guestmetadata.Origin]failure{}
		}
		if _, listed := h.failures[ended.origin]; listed || len(h.failures) < maxFailures {
			h.failures[ended.origin] = ended
		}
	}
}

// Health says whether guests get their metadata, and nothing before the first has asked. After a failure it tries for
// itself. A trial that outlasts ctx goes on, and counts the next time.
func (s *Service) Health(ctx context.Context) []inspect.Check {
	if tried := s.startTrial(); tried != nil {
		select {
		case <-tried:
		case <-ctx.Done():
		}
	}
	return s.verdict(http.StatusGatewayTimeout)
}

// LastHealth tries nothing, and so believes a guest's failure of any kind that a guest can hardly cause.
func (s *Service) LastHealth() []inspect.Check {
	return s.verdict(http.StatusGatewayTimeout, http.StatusServiceUnavailable, http.StatusForbidden)
}

// verdict believes the latest failure, if it has one of these statuses and no trial has passed since.
func (s *Service) verdict(believed ...int) []inspect.Check {
	h := &s.health
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.seenAt.IsZero() {
		return nil
	}
	fault := h.fault
	if status := h.latest.status; fault == nil && h.suspect && slices.Contains(believed, status) {
		fault = fmt.Errorf("the latest request for %s ended in %d %s", s.upstream, status, http.StatusText(status))
	}
	check := inspect.Check{Kind: inspect.CheckMetadata, Subject: s.upstream, OK: true, Text: s.upstream + " answers", At: h.seenAt}
	if fault != nil {
		check.OK = false
		check.Text = "guests get no metadata: " + fault.Error()
	}
	return []inspect.Check{check}
}

// startTrial returns nil if none is due.
func (s *Service) startTrial() <-chan struct{} {
	h := &s.health
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.tried != nil || !h.suspect {
		return h.tried
	}
	h.tried = make(chan struct{})
	maps.DeleteFunc(h.failures, func(_ guestmetadata.Origin, f failure) bool { return time.Since(f.at) > failureMemory })
	latest, failures := h.latest, slices.Collect(maps.Values(h.failures))
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), trialTimeout)
		defer cancel()
		fault := panics.Catch(func() error { return s.try(ctx, latest, failures) })
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.suspect {
			h.fault, h.seenAt = fault, time.Now()
			h.suspect = fault != nil || h.latest != latest
		}
		close(h.tried)
		h.tried = nil
	}()
	return h.tried
}

func (s *Service) try(ctx context.Context, latest failure, failures []failure) error {
	if s.options.Server == nil {
		return s.tryStockAgent(ctx, latest, failures)
	}
	if _, err := s.findPort(ctx, guestmetadata.Origin{Network: nobody}, nobodysAddress); err != nil {
		return fmt.Errorf("neutron-server does not say whose request it is: %w", err)
	}
	if err := s.nova.Load().Try(ctx); err != nil {
		return fmt.Errorf("%s: %w", s.upstream, err)
	}
	// Nova may fail only for instances that exist, as when it cannot reach Neutron. One project could be to blame itself.
	projects := map[string]bool{}
	for _, f := range failures {
		// These two are Nova's own word, and not a way to it that has since been mended.
		if f.status != http.StatusInternalServerError && f.status != http.StatusBadGateway {
			continue
		}
		if port, _ := s.findPort(ctx, f.origin, f.source); port.ProjectID != "" {
			projects[port.ProjectID] = true
		}
		if len(projects) > 1 {
			return fmt.Errorf("%s fails the requests of several projects: see its log", s.upstream)
		}
	}
	return nil
}

// tryStockAgent believes a 500 only from two routers or networks: a tenant can give its port a device_id that causes one.
func (s *Service) tryStockAgent(ctx context.Context, latest failure, failures []failure) error {
	status := s.askAgain(ctx, latest)
	confirms := func(other failure) bool { return other.origin != latest.origin && s.askAgain(ctx, other) == status }
	switch {
	case faultOfStatus(status) == nil, status == http.StatusInternalServerError && !slices.ContainsFunc(failures, confirms):
		return nil
	case status == http.StatusForbidden:
		return fmt.Errorf("%s: %w", s.upstream, errForbidden)
	}
	return fmt.Errorf("%s, or Nova behind it, is down: guests get %d", s.upstream, status)
}

// askAgain asks in a guest's name, since the stock agent passes no other request on to Nova. The root path is the same
// for every guest.
func (s *Service) askAgain(ctx context.Context, failed failure) (status int) {
	path := "/"
	if failed.status == http.StatusForbidden {
		path = signedPath
	}
	response := s.askStockAgent(ctx, trialRequest(failed.origin, failed.source, path), nil)
	if response.Body != nil {
		_ = response.Body.Close()
	}
	return response.Status
}
