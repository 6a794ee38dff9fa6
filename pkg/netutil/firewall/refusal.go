package firewall

import (
	"context"
	"fmt"
	"slices"
	"time"

	"netagent/pkg/netutil/namespace"
)

// refusalLifetime is how long a refused rule is not offered again: its module may have been installed since.
const refusalLifetime = 10 * time.Minute

// refusals are the rules that the kernel would not take, by family and text.
type refusals map[string]refusal

type refusal struct {
	cause error
	until time.Time
}

func refusalKey(ipv6 bool, rule renderedRule) string { return iptablesName(ipv6) + " " + rule.String() }

func (p *pass) withoutRefused(ipv6 bool, rules []renderedRule) []renderedRule {
	if len(p.refusals) == 0 {
		return rules
	}
	return slices.DeleteFunc(rules, func(rule renderedRule) bool {
		refused, found := p.refusals[refusalKey(ipv6, rule)]
		if found {
			p.leaveOut(rule.planned, fmt.Errorf("%s is refused: %w", refusalKey(ipv6, rule), refused.cause))
		}
		return found
	})
}

// findRefused bisects the rules in scratch namespaces, since iptables-legacy does not tell which line it disliked.
func (p *pass) findRefused(ctx context.Context, ipv6 bool, rules []renderedRule) {
	var frame, candidates []renderedRule
	for _, rule := range rules {
		if isolates(rule.planned) {
			frame = append(frame, rule)
		} else {
			candidates = append(candidates, rule)
		}
	}
	try := func(some []renderedRule) error {
		edit := editRuleset(p.prefix, ipv6, nil, layOut(p.prefix, ipv6, slices.Concat(frame, some)))
		return p.tools.restore(ctx, namespace.DoInScratch, ipv6, edit.script)
	}
	var bisect func(some []renderedRule)
	bisect = func(some []renderedRule) {
		switch err := try(some); {
		case err == nil || ctx.Err() != nil:
		case len(some) > 1:
			bisect(some[:len(some)/2])
			bisect(some[len(some)/2:])
		case try(nil) == nil && try(some) != nil: // A passing fault must not be blamed on the rule.
			p.refusals[refusalKey(ipv6, some[0])] = refusal{err, time.Now().Add(refusalLifetime)}
		}
	}
	if len(candidates) > 0 && try(nil) == nil {
		bisect(candidates)
	}
}
