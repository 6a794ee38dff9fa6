package conntrack

import (
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

// Screen ends the flows that a filter forbids, and returns how many there were.
//
// A TCP connection is given the mark instead, and the filter must drop what has it. Without its entry, the kernel
// would take the server's next segment for a new flow in the other direction, which the filter may allow. The mark
// goes from a connection that is no longer forbidden.
//
// A flow that a helper has let in, such as FTP's data, shares the fate of the one that announced it.
func Screen(ns spec.Namespace, mark spec.Mark, forbids func(Flow) bool) (ended int, err error) {
	const masterTuple = 14 // CTA_TUPLE_MASTER
	err = withTable(ns, func(t *table) {
		settle := func(e entry, flow Flow, forbidden bool) {
			switch marked := e.number(nl.CTA_MARK)&mark.Mask == mark.Value; {
			case forbidden == marked:
			case !forbidden:
				t.setMark(e, spec.Mark{Mask: mark.Mask})
			case flow.Protocol == unix.IPPROTO_TCP && flow.Answered:
				t.setMark(e, mark)
				ended++
			default:
				t.delete(e)
				ended++
			}
		}
		var related []entry
		forbiddenTuples := map[string]bool{}
		t.walk(func(e entry) {
			if e.attribute(masterTuple) != nil {
				related = append(related, entry{e.family, slices.Clone(e.attributes)})
				return
			}
			flow := e.flow()
			forbidden := forbids(flow)
			if forbidden {
				forbiddenTuples[string(e.attribute(nl.CTA_TUPLE_ORIG))] = true
			}
			settle(e, flow, forbidden)
		})
		for _, e := range related {
			settle(e, e.flow(), forbiddenTuples[string(e.attribute(masterTuple))])
		}
	})
	return ended, err
}
