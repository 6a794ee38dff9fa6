package monitor

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/guest/link"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

const (
	// refreshTimeout keeps `status` quick beside a hung process.
	refreshTimeout = time.Second
	// maxListed bounds each list of a report, and so the metrics' series.
	maxListed = 64
)

// report is what the processes last said of their requests.
type report struct {
	mu       sync.Mutex
	counters map[guest.Service]link.Counters
	// refreshed is closed when the refresh that is under way is over. It is nil if there is none.
	refreshed chan struct{}
}

// Refresh fetches the counters.
func (m *Monitor) Refresh() {
	r := &m.report
	r.mu.Lock()
	if r.refreshed == nil {
		r.refreshed = make(chan struct{})
		go m.refresh()
	}
	refreshed := r.refreshed
	r.mu.Unlock()
	select {
	case <-refreshed:
	case <-time.After(refreshTimeout):
	}
}

func (m *Monitor) refresh() {
	sums := map[guest.Service]link.Counters{}
	panics.Log("the guest-services process's report", func() {
		for _, p := range m.processes() {
			reported, _ := call(p, link.Report, link.None{})
			for _, service := range []guest.Service{guest.NativeDHCP, guest.DistributedDHCP, guest.Advertising, guest.Metadata} {
				sums[service] = addCounters(sums[service], reported[service], service)
			}
		}
	})
	r := &m.report
	r.mu.Lock()
	defer r.mu.Unlock()
	r.counters = sums
	close(r.refreshed)
	r.refreshed = nil
}

// ReleaseMemory has the process return its free memory to the system, if it has had work since the last time. Like any
// call, it replaces a process that is hung.
func (m *Monitor) ReleaseMemory() {
	for _, p := range m.processes() {
		go func() { _, _ = call(p, link.ReleaseMemory, link.None{}) }()
	}
}

// protocolsOf lists the names under which a service may count.
var protocolsOf = map[guest.Service][]string{
	guest.NativeDHCP: {"dhcp4", "dhcp6", "dns"}, guest.DistributedDHCP: {"dhcp4", "dhcp6"}, guest.Advertising: {"ra"}, guest.Metadata: {"metadata"},
}

var resultName = regexp.MustCompile(`^[a-z0-9_]{1,32}$`)

// addCounters leaves out what could not be a label, and lists nothing twice.
func addCounters(sum, added link.Counters, service guest.Service) link.Counters {
	for _, outcome := range added.Outcomes {
		at := slices.IndexFunc(sum.Outcomes, func(o inspect.Outcome) bool { return o.Service == outcome.Service && o.Result == outcome.Result })
		if at >= 0 {
			sum.Outcomes[at].Count += outcome.Count
		} else if slices.Contains(protocolsOf[service], outcome.Service) && resultName.MatchString(outcome.Result) && len(sum.Outcomes) < maxListed {
			sum.Outcomes = append(sum.Outcomes, outcome)
		}
	}
	for _, overload := range added.Overloads {
		listed := slices.ContainsFunc(sum.Overloads, func(o inspect.Overload) bool { return o.Service == overload.Service && o.ID == overload.ID })
		named := slices.Contains(protocolsOf[service], overload.Service) && (overload.Kind == "network" || overload.Kind == "router")
		if named && !listed && len(sum.Overloads) < maxListed {
			overload.Guest = overload.Guest.WithZone("")
			sum.Overloads = append(sum.Overloads, overload)
		}
	}
	return sum
}

// Counters returns how a service's requests ended, and who has lately met a limit, as of the last Refresh.
func (m *Monitor) Counters(service guest.Service) ([]inspect.Outcome, []inspect.Overload) {
	m.report.mu.Lock()
	defer m.report.mu.Unlock()
	counters := m.report.counters[service]
	return counters.Outcomes, counters.Overloads
}

// Status describes this agent's own process.
func (m *Monitor) Status() inspect.GuestServices {
	m.mu.Lock()
	defer m.mu.Unlock()
	status := inspect.GuestServices{Restarts: m.restarts}
	if m.current.alive() {
		status.PID = m.current.pid
	}
	if m.fault != nil {
		status.Error = m.fault.Error()
	}
	return status
}

// Explain tells whether a DHCP endpoint remembers a request from a MAC, what that got, and what it would get now.
func (m *Monitor) Explain(ctx context.Context, key guest.Key, network neutron.ID, mac neutron.MAC) (heard bool, _ []inspect.Finding) {
	finding := func(ok bool, text string) inspect.Finding {
		printable := strings.Map(func(r rune) rune {
			if !unicode.IsPrint(r) {
				return unicode.ReplacementChar
			}
			return r
		}, text)
		return inspect.Finding{Kind: "network", ID: network, OK: ok, Text: printable}
	}
	e := m.table.lock(key)
	p := e.servedBy
	m.table.unlock(e)
	if !p.alive() {
		return false, []inspect.Finding{finding(false, "no DHCP server runs on "+key.Device+" in "+key.Namespace)}
	}
	ctx, cancel := context.WithTimeout(ctx, refreshTimeout)
	defer cancel()
	explanation, err := link.Explain.Do(ctx, p.conn, link.Client{Key: key, MAC: mac})
	if err != nil {
		return false, []inspect.Finding{finding(false, "the guest-services process does not answer: "+err.Error())}
	}
	var findings []inspect.Finding
	for _, found := range explanation.Findings[:min(len(explanation.Findings), maxListed)] {
		findings = append(findings, finding(found.OK, found.Text))
	}
	return explanation.Heard, findings
}
