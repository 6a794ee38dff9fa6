package explain

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"netagent/internal/panics"
	"netagent/pkg/directory"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// run is one explanation under way.
type run struct {
	Explainer
	// asking ends when the server has had its time.
	ctx, asking context.Context
	known       *directory.Snapshot
	kernel      kernel
	// outside stands for somewhere outside, unless it is invalid.
	outside netip.Addr
	// guestAnswers is set once the guest has been heard at its address.
	guestAnswers atomic.Bool

	routersOnce sync.Once
	routers     []*router
}

// report gathers findings in the order of the packet's way, while the slow checks run side by side. It is for one
// goroutine.
type report struct {
	*run
	slots []*slot
	// subject, if set, is what the conclusion calls the thing that was asked about.
	subject string
	// success ends the sentence "... is healthy: ", and beyond is what cannot be seen from any host of ours.
	success string
	beyond  []string
}

// slot has its findings once done is closed.
type slot struct {
	findings []inspect.Finding
	done     chan struct{}
	// late stands for the findings if they do not come in time.
	late inspect.Finding
}

func (r *report) add(finding inspect.Finding) {
	r.slots = append(r.slots, &slot{findings: []inspect.Finding{finding}})
}

// findings waits for the checks, and lists none twice.
func (r *report) findings() (all []inspect.Finding) {
	for _, s := range r.slots {
		for _, finding := range s.await(r.ctx) {
			if !slices.ContainsFunc(all, func(earlier inspect.Finding) bool { return earlier.Text == finding.Text && earlier.ID == finding.ID }) {
				all = append(all, finding)
			}
		}
	}
	return all
}

func (s *slot) await(ctx context.Context) []inspect.Finding {
	if s.done == nil {
		return s.findings
	}
	select {
	case <-s.done:
	case <-ctx.Done():
	}
	select {
	case <-s.done:
		return s.findings
	default:
		return []inspect.Finding{s.late}
	}
}

// topic adds findings about one resource and hop to a report.
type topic struct {
	*report
	kind string
	id   neutron.ID
	hop  inspect.Hop
}

func (r *report) about(kind string, id neutron.ID, hop inspect.Hop) topic {
	return topic{r, kind, id, hop}
}

func (t topic) at(hop inspect.Hop) topic { return t.about(t.kind, t.id, hop) }

func (t topic) finding(format string, values ...any) inspect.Finding {
	return inspect.Finding{Kind: t.kind, ID: t.id, Hop: t.hop, OK: true, Text: fmt.Sprintf(format, values...)}
}

func (t topic) ok(format string, values ...any) { t.add(t.finding(format, values...)) }

func (t topic) problem(cause, advice, format string, values ...any) {
	finding := t.finding(format, values...)
	finding.OK, finding.Cause, finding.Advice = false, cause, advice
	t.add(finding)
}

// unchecked takes advice that may be empty.
func (t topic) unchecked(advice, format string, values ...any) {
	finding := t.finding(format, values...)
	finding.Unchecked, finding.Advice = true, advice
	t.add(finding)
}

// elsewhere is for a hop on another host. If the host's name is empty, listing is the command that shows it.
func (t topic) elsewhere(host, listing, what string) {
	finding := t.finding("%s on another host", what)
	finding.Unchecked, finding.Advice = true, "find it with `"+listing+"`, and run this there"
	if host != "" && host != t.HostName {
		finding.Host = inspect.Text(host)
		finding.Text, finding.Advice = what+" on "+finding.Host, "run this on "+finding.Host
	}
	t.add(finding)
}

// later runs a slow check beside the others, and keeps its place among the findings.
func (t topic) later(what string, check func(topic)) {
	s := &slot{done: make(chan struct{}), late: t.finding("%s took too long", what)}
	s.late.Unchecked, s.late.Advice = true, "see `netagent status`"
	t.slots = append(t.slots, s)
	t.report = &report{run: t.run}
	go func() {
		defer close(s.done)
		if panics.Log(what, func() { check(t) }) {
			t.unchecked("see netagent's log", "%s failed", what)
		}
		s.findings = t.findings()
	}()
}

// besideTheWay are the hops that a packet does not pass, or whose working a later hop proves.
var besideTheWay = map[inspect.Hop]string{
	inspect.HopPort: "the port's status", inspect.HopLease: "the lease", inspect.HopDNS: "DNS", inspect.HopMetadata: "metadata",
}

func (r *report) conclude(subject string) inspect.Explanation {
	findings := r.findings()
	for _, fault := range r.AgentFaults() {
		fault.Hop, fault.Cause, fault.Advice = inspect.HopAgent, "agent", "see `netagent status`"
		findings = append(findings, fault)
	}
	var left []string
	for i, finding := range findings {
		findings[i].Name = cmp.Or(finding.Name, r.known.Label(finding.ID).Name)
		if name := besideTheWay[finding.Hop]; finding.Unchecked && name != "" && !slices.Contains(left, name) {
			left = append(left, name)
		}
	}
	explanation := inspect.Explanation{Known: true, Findings: findings}
	gap := first(findings, func(f inspect.Finding) bool { return f.Unchecked && besideTheWay[f.Hop] == "" })
	if next := first(findings, func(f inspect.Finding) bool { return f.Host != "" && besideTheWay[f.Hop] == "" }); next != nil {
		explanation.NextHost = next.Host
		gap = next
	}
	switch cause := r.firstCause(findings); {
	case cause != nil:
		explanation.Verdict, explanation.Cause = inspect.Trouble, cause.Cause
		opening := "The first cause: "
		if cause.Hop == inspect.HopAgent {
			opening = "No hop that was checked has a fault, but "
		}
		explanation.Conclusion = sentence(opening+cause.Text, cause.Advice)
	case gap != nil:
		explanation.Verdict = inspect.Incomplete
		explanation.Conclusion = sentence("No fault was found here, but "+gap.Text, gap.Advice)
	default:
		explanation.Verdict = inspect.Healthy
		explanation.Conclusion = sentence(cmp.Or(r.subject, subject)+" is healthy: "+r.success, notChecked(append(left, r.beyond...)))
	}
	return explanation
}

// firstCause puts the lease last for a guest that has its address all the same.
func (r *report) firstCause(findings []inspect.Finding) *inspect.Finding {
	return cmp.Or(
		first(findings, func(f inspect.Finding) bool { return !f.OK && (f.Hop != inspect.HopLease || !r.guestAnswers.Load()) }),
		first(findings, func(f inspect.Finding) bool { return !f.OK }))
}

func first(findings []inspect.Finding, fits func(inspect.Finding) bool) *inspect.Finding {
	if at := slices.IndexFunc(findings, fits); at >= 0 {
		return &findings[at]
	}
	return nil
}

func sentence(statement, rest string) string {
	if rest != "" {
		statement += "; " + rest
	}
	return strings.ToUpper(statement[:1]) + statement[1:] + "."
}

func notChecked(things []string) string {
	if len(things) == 0 {
		return ""
	}
	return "not checked: " + list(things)
}

// list joins words as a sentence does.
func list(words []string) string {
	if last := len(words) - 1; last > 0 {
		return strings.Join(words[:last], ", ") + " and " + words[last]
	}
	return strings.Join(words, "")
}

func listOf[T any](items []T) string {
	words := make([]string, len(items))
	for i, item := range items {
		words[i] = fmt.Sprint(item)
	}
	return list(words)
}
