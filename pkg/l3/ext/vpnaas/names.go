package vpnaas

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/neutron"
)

const (
	// nameLifetime is how long an answer is used before the name is looked up again.
	nameLifetime  = time.Minute
	lookUpTimeout = 20 * time.Second
)

type lookUpFunc func(ctx context.Context, network, name string) ([]netip.Addr, error)

// names resolves one router's peers by the host's resolver, in the background. charon would ask from the router's
// namespace, and hold up its other tunnels meanwhile.
type names struct {
	lookUp lookUpFunc
	// changed is called from another goroutine when an answer differs from the last.
	changed func()

	mu      sync.Mutex
	answers map[question]answer
}

type question struct{ network, name string }

type answer struct {
	// address stays while the resolver fails.
	address netip.Addr
	err     error
	askedAt time.Time
}

func newNames(lookUp lookUpFunc, changed func()) *names {
	return &names{lookUp: lookUp, changed: changed, answers: map[question]answer{}}
}

func questionOf(c connection) question {
	if c.LocalAddress.Is4() {
		return question{"ip4", c.PeerName}
	}
	return question{"ip6", c.PeerName}
}

// resolve is known, and asks for what is missing or old.
func (n *names) resolve(connections []connection) ([]neutron.SiteConnection, map[neutron.ID]error) {
	needed := map[question]bool{}
	for _, c := range connections {
		if c.enabled() && c.PeerName != "" {
			needed[questionOf(c)] = true
		}
	}
	n.mu.Lock()
	maps.DeleteFunc(n.answers, func(q question, _ answer) bool { return !needed[q] })
	for q := range needed {
		if last := n.answers[q]; time.Since(last.askedAt) >= nameLifetime {
			last.askedAt = time.Now()
			n.answers[q] = last
			go panics.Log("the look-up of a VPN peer", func() { n.ask(q) })
		}
	}
	n.mu.Unlock()
	return n.known(connections)
}

// known returns the enabled connections with their peers' addresses, and why some have none. One whose name does not
// exist is left out. One whose name has got no answer has no address, and so keeps the tunnel that it may have.
func (n *names) known(connections []connection) (wanted []neutron.SiteConnection, unresolved map[neutron.ID]error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	unresolved = map[neutron.ID]error{}
	for _, c := range connections {
		if !c.enabled() {
			continue
		}
		if c.PeerName != "" {
			last := n.answers[questionOf(c)]
			c.PeerAddress = last.address
			if last.err != nil && !last.address.IsValid() {
				unresolved[c.ID] = fmt.Errorf("the peer's name does not resolve: %w", last.err)
			}
			if isUnknownName(last.err) {
				continue
			}
		}
		wanted = append(wanted, c.SiteConnection)
	}
	return wanted, unresolved
}

func isUnknownName(err error) bool {
	failure, ok := errors.AsType[*net.DNSError](err)
	return ok && failure.IsNotFound
}

func (n *names) ask(q question) {
	ctx, cancel := context.WithTimeout(context.Background(), lookUpTimeout)
	defer cancel()
	addresses, err := n.lookUp(ctx, q.network, q.name)
	for i := range addresses {
		addresses[i] = addresses[i].Unmap().WithZone("")
	}

	n.mu.Lock()
	last, needed := n.answers[q]
	next := answer{last.address, err, last.askedAt}
	if isUnknownName(err) {
		next.address = netip.Addr{}
	} else if len(addresses) > 0 && !slices.Contains(addresses, last.address) {
		next.address = slices.MinFunc(addresses, netip.Addr.Compare)
	}
	if needed {
		n.answers[q] = next
	}
	n.mu.Unlock()
	if needed && (next.address != last.address || (err == nil) != (last.err == nil) || isUnknownName(err) != isUnknownName(last.err)) {
		n.changed()
	}
}
