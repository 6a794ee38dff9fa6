package foreign

import (
	"fmt"
	"strings"

	"github.com/google/shlex"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/netutil/trace"
)

// iptablesRules are one back end's.
type iptablesRules struct {
	program string
	// prefix is that of the plan's chains, if they are in this back end.
	prefix string
	tables map[spec.Table]map[string]*iptablesChain
	// unreadable are the tables that nft has changed beyond what iptables can show.
	unreadable map[spec.Table]bool
}

type iptablesChain struct {
	policy string
	rules  []string
}

func parseIptables(program, saved string) iptablesRules {
	parsed := iptablesRules{program: program, tables: map[spec.Table]map[string]*iptablesChain{}, unreadable: map[spec.Table]bool{}}
	table := map[string]*iptablesChain{}
	for line := range strings.Lines(saved) {
		line = strings.TrimSpace(line)
		first, rest, _ := strings.Cut(line, " ")
		second, rest, _ := strings.Cut(rest, " ")
		switch {
		case strings.HasPrefix(line, "# Table `") && strings.Contains(line, "incompatible"):
			name, _, _ := strings.Cut(rest[1:], "'")
			parsed.unreadable[spec.Table(name)] = true
		case strings.HasPrefix(first, "*"):
			table = map[string]*iptablesChain{}
			parsed.tables[spec.Table(first[1:])] = table
		case strings.HasPrefix(first, ":"):
			table[first[1:]] = &iptablesChain{policy: second}
		case first == "-A" && table[second] != nil:
			table[second].rules = append(table[second].rules, rest)
		}
	}
	return parsed
}

// iptablesJudgement is that of one table at one hook.
type iptablesJudgement struct {
	judgement
	iptablesRules
	crossing trace.Crossing
}

func (r iptablesRules) judge(crossing trace.Crossing) []Objection {
	if r.unreadable[crossing.Table] {
		return []Objection{{Rule: fmt.Sprintf("the table %s, which nft has changed so that %s cannot list it", crossing.Table, r.program), Effect: "drop"}}
	}
	chain := r.tables[crossing.Table][string(crossing.Hook)]
	if chain == nil || crossing.Table == spec.NAT && crossing.Before.State() != spec.StateNew {
		return nil
	}
	j := &iptablesJudgement{judgement: judgement{packet: crossing.Before}, iptablesRules: r, crossing: crossing}
	if !j.run(string(crossing.Hook), yes, 0) && chain.policy == "DROP" {
		j.object(fmt.Sprintf("%s -t %s -P %s DROP", r.program, crossing.Table, crossing.Hook), "drop", yes)
	}
	return j.objections
}

// run reports whether the packet's way through the table has surely ended. entered says whether it has come this far.
func (j *iptablesJudgement) run(name string, entered truth, depth int) (ended bool) {
	if depth > maxDepth {
		return false
	}
	table := j.tables[j.crossing.Table]
	for _, text := range table[name].rules {
		conditions, target := splitRule(text)
		met := min(entered, meets(conditions, j.packet))
		switch {
		case met == no:
		case j.prefix != "" && strings.HasPrefix(target.name, j.prefix+"-"):
			// The plan's chains were traced, and their marks count from here on.
			j.packet.Mark, j.packet.ConnMark = j.crossing.After.Mark, j.crossing.After.ConnMark
			ended = target.name == j.prefix+"-"+j.crossing.EndedIn && j.leaves(met)
		case target.name == "RETURN":
			if j.leaves(met) {
				return false
			}
		case table[target.name] != nil:
			ended = j.run(target.name, met, depth+1)
			if !ended && target.noReturn && j.leaves(met) {
				return false
			}
		default:
			ended = j.act(fmt.Sprintf("%s -t %s -A %s %s", j.program, j.crossing.Table, name, text), target, met)
		}
		if ended {
			return true
		}
	}
	return false
}

func (j *iptablesJudgement) act(rule string, target iptablesTarget, met truth) (ended bool) {
	switch target.name {
	case "", "LOG", "NFLOG", "TRACE", "AUDIT", "TCPMSS", "CHECKSUM", "CLASSIFY", "DSCP", "TOS", "SET", "TEE":
		return false
	case "ACCEPT":
		before, after := j.crossing.Before, j.crossing.After
		if j.prefix != "" && (before.Source != after.Source || before.Destination != after.Destination) {
			j.object(rule, "keep NAT from", met)
		}
		return j.leaves(met)
	case "DROP", "REJECT":
		j.object(rule, strings.ToLower(target.name), met)
	case "SNAT", "DNAT", "MASQUERADE", "REDIRECT", "NETMAP":
		j.object(rule, "translate", met)
	default:
		// A mark, a queue or an exemption from tracking stops nothing by itself, and can upset what follows.
		j.object(rule, "divert", maybe)
		return false
	}
	return met == yes
}

type iptablesTarget struct {
	name     string
	noReturn bool
}

// splitRule takes a rule that cannot be read for one of unknown conditions and an unknown target.
func splitRule(text string) (conditions []string, target iptablesTarget) {
	words, err := shlex.Split(text)
	if err != nil {
		return []string{"--unreadable"}, iptablesTarget{name: "?"}
	}
	for i := 0; i+1 < len(words); i++ {
		switch words[i] {
		case "--comment":
			i++
		case "-j", "-g":
			return words[:i], iptablesTarget{name: words[i+1], noReturn: words[i] == "-g"}
		}
	}
	return words, iptablesTarget{}
}
