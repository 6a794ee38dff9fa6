// Package foreign judges a traced packet by the rules that no plan has: others' iptables rules and policies, in either
// back end, and nftables tables. Where it does not understand a rule that could stop the packet, it says so.
package foreign

import (
	"context"
	"errors"
	"slices"

	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/netutil/trace"
)

// maxDepth is the kernel's limit on jumps.
const maxDepth = 16

// Objection is a rule or a policy that takes a packet off its planned way.
type Objection struct {
	// Rule names it in the words of the program that lists it.
	Rule string
	// Effect is a verb, such as "drop" or "translate".
	Effect string
	// Sure is false if the packet meets the rule only under conditions that cannot be judged here.
	Sure bool
}

// Rules are one family's in one namespace.
type Rules struct {
	iptables []iptablesRules
	nftables []*nftChain
}

// Read passes over the chains under a plan's prefix, which may be empty.
func Read(ctx context.Context, ns spec.Namespace, prefix string, ipv6 bool) (*Rules, error) {
	listings, listErr := firewall.Listings(ctx, ns, ipv6)
	chains, nftErr := readBaseChains(ns, ipv6)
	rules := &Rules{nftables: chains}
	for _, listing := range listings {
		parsed := parseIptables(listing.Program, listing.Saved)
		if listing.Ours {
			parsed.prefix = prefix
		}
		rules.iptables = append(rules.iptables, parsed)
	}
	return rules, errors.Join(listErr, nftErr)
}

// Judge lists the objections in the order of the hooks, up to the first that is sure.
func (r *Rules) Judge(walk trace.Walk) (objections []Objection) {
	for _, hook := range []trace.Hook{trace.Prerouting, trace.Input, trace.Forward, trace.Postrouting} {
		crossings := slices.DeleteFunc(slices.Clone(walk.Crossings), func(c trace.Crossing) bool { return c.Hook != hook })
		for _, crossing := range crossings {
			for _, rules := range r.iptables {
				objections = append(objections, rules.judge(crossing)...)
			}
		}
		for _, chain := range r.nftables {
			if chain.hook == hook && len(crossings) > 0 {
				objections = append(objections, chain.judge(crossings)...)
			}
		}
	}
	if at := slices.IndexFunc(objections, func(o Objection) bool { return o.Sure }); at >= 0 {
		return objections[:at+1]
	}
	return objections
}

// truth is whether a packet meets a condition.
type truth int

const (
	no truth = iota
	maybe
	yes
)

func truthOf(holds bool) truth {
	if holds {
		return yes
	}
	return no
}

func (t truth) not() truth { return yes - t }

// judgement gathers the objections of one base chain.
type judgement struct {
	packet     trace.Packet
	objections []Objection
	// mayHaveLeft is set once a rule may have accepted the packet, or sent it back, so that nothing after is sure.
	mayHaveLeft bool
}

func (j *judgement) object(rule, effect string, met truth) {
	j.objections = append(j.objections, Objection{Rule: rule, Effect: effect, Sure: met == yes && !j.mayHaveLeft})
}

// leaves reports whether the packet surely leaves the chain at a rule that lets it.
func (j *judgement) leaves(met truth) bool {
	j.mayHaveLeft = j.mayHaveLeft || met == maybe
	return met == yes
}
