package strongswan

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"netagent/internal/retry"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// redial is the pause between two tries to raise a tunnel. charon itself repeats an unanswered request for 165 s.
var redial = retry.Backoff{First: time.Second, Max: 30 * time.Second}

// Tunnel is how a connection fares.
type Tunnel struct {
	Status neutron.VPNStatus
	// Detail has the algorithms of one that is active, and otherwise the reason.
	Detail string
}

// Result is what a pass over charon did and found.
type Result struct {
	Changes []spec.Change
	Tunnels map[neutron.ID]Tunnel
	// Again, if it is set, is how soon another pass is due.
	Again time.Duration
}

// attempts are those to raise one child.
type attempts struct {
	count int
	next  time.Time
	// wasUp ends them, unless the connection asks for restarts or the router is HA. After that, traffic raises the tunnel.
	wasUp bool
}

func (sa ikeSA) connecting() bool { return sa.State == "CREATED" || sa.State == "CONNECTING" }

func (sa ikeSA) unanswered() bool {
	return sa.Initiator && sa.connecting() && strings.Trim(sa.ResponderSPI, "0") == ""
}

func (sa ikeSA) negotiating() bool {
	makesChild := func(task string) bool { return task == "CHILD_CREATE" || task == "QUICK_MODE" }
	return sa.Initiator && sa.connecting() || slices.ContainsFunc(slices.Concat(sa.Queued, sa.Active), makesChild)
}

func (c childSA) algorithms() string {
	cipher := strings.Trim(c.Cipher+"-"+c.KeySize, "-")
	return strings.Join(strings.Fields(c.Protocol+" "+cipher+" "+c.Auth), " ")
}

// look notes each connection's status, and returns the names of the children that carry.
func (r *Result) look(wanted configuration, associations []named[ikeSA]) (up map[string]bool) {
	up = map[string]bool{}
	for _, association := range associations {
		for _, child := range association.item.Children {
			if id, _ := connectionOf(child.Name); child.carries() {
				up[child.Name] = true
				r.Tunnels[id] = cmp.Or(r.Tunnels[id], Tunnel{neutron.VPNActive, child.algorithms()})
			}
		}
	}
	for id, connection := range wanted.connections {
		reason := "no tunnel is established; if the peer is up, compare keys, ids, policies and subnets with it"
		silent := func(a named[ikeSA]) bool { return a.item.unanswered() && a.item.joins(connection) }
		switch {
		case !connection.PeerAddress.IsValid():
			reason = "the peer's name is not resolved yet"
		case connection.ResponseOnly:
			reason = "it waits for the peer to begin"
		case slices.ContainsFunc(associations, silent):
			reason = "the peer does not answer"
		}
		r.Tunnels[id] = cmp.Or(r.Tunnels[id], Tunnel{neutron.VPNDown, reason})
	}
	return up
}

// raise begins the negotiations that are due, and waits for none.
func (d *Daemon) raise(result *Result, wanted configuration, associations []named[ikeSA], up map[string]bool) error {
	maps.DeleteFunc(d.attempts, func(child string, _ attempts) bool { return !wanted.hasChild(child) })
	var steps []step
	tell := func(command string, which selector) {
		which.Timeout = noWait
		steps = append(steps, step{make: func() error { return d.session.tell(command, which) }})
	}
	now := time.Now()
	for name, peer := range wanted.peers {
		negotiating := slices.ContainsFunc(associations, func(a named[ikeSA]) bool { return a.name == name && a.item.negotiating() })
		allUp, justUp := true, false
		for _, child := range peer.children() {
			id, _ := connectionOf(child)
			connection, tried := wanted.connections[id], d.attempts[child]
			if up[child] || up[string(id)] {
				justUp = justUp || tried.count > 0
				d.attempts[child] = attempts{wasUp: true, next: tried.next}
				continue
			}
			allUp = false
			if connection.ResponseOnly || connection.PeerAddress.IsUnspecified() || tried.wasUp && !restarts(connection) && !d.HA {
				continue
			}
			if !now.Before(tried.next) {
				if !negotiating {
					tell("initiate", selector{IKE: name, Child: child})
				}
				tried.count++
				tried.next = now.Add(redial.After(tried.count))
				d.attempts[child] = tried
			}
			result.Again = min(cmp.Or(result.Again, redial.Max), tried.next.Sub(now))
		}
		// The peer was quicker. A late answer to our own request would replace its SA, and cost packets.
		for _, a := range associations {
			if allUp && justUp && a.name == name && a.item.unanswered() {
				tell("terminate", selector{IKEID: a.item.ID, Force: true})
			}
		}
	}
	return new(Result).take(steps)
}
