package strongswan

import (
	"slices"
	"time"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// While an HA router's hosts do not hear each other, both negotiate, and the peer silently keeps only the later SAs. The
// host that stays active may hold the others. Its dead peer detection then asks in vain, and charon would go on for 165 s.
const (
	stallLimit    = 12 * time.Second
	stallInterval = 4 * time.Second
)

// stallSteps end the IKE SAs whose request has had no answer for stallLimit, where this end can negotiate anew.
func (d *Daemon) stallSteps(wanted configuration, associations []named[ikeSA], now time.Time) (steps []step) {
	waiting := map[string]time.Time{}
	for _, association := range associations {
		sa := association.item
		var children []string
		for _, child := range sa.Children {
			children = append(children, child.Name)
		}
		onlyResponds := slices.ContainsFunc(ids(children), func(id neutron.ID) bool { return wanted.connections[id].ResponseOnly })
		if !d.HA || len(children) == 0 || len(sa.Active) == 0 || onlyResponds {
			continue
		}
		since, known := d.waiting[sa.ID]
		if !known {
			since = now
		}
		waiting[sa.ID] = since
		if now.Sub(since) >= stallLimit {
			end := func() error { return d.session.tell("terminate", selector{IKEID: sa.ID, Force: true, Timeout: noWait}) }
			steps = append(steps, step{Change: spec.Removed(spec.KindTunnel, "unanswered IKE SA with "+sa.RemoteHost), make: end})
		}
	}
	d.waiting = waiting
	return steps
}
