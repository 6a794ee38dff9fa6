package server

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/internal/wait"
	"netagent/pkg/guest"
	"netagent/pkg/guest/link"
	"netagent/pkg/neutron"
)

const (
	claimInterval = 100 * time.Millisecond
	// maxStrangers wait at once. Machines with a lease have room of their own, so no flood of MACs hides a renewal.
	maxStrangers, maxKnownClaims = 32, 16 << 10
)

// claims passes what one network's clients ask on to the agent, which alone makes leases. It works only while any wait.
type claims struct {
	agents *agents
	key    guest.Key
	life   context.Context
	end    context.CancelFunc

	mu               sync.Mutex
	known, strangers map[claimKey]guest.Claim
	telling          bool
}

type claimKey struct {
	mac  neutron.MAC
	kind guest.ClaimKind
}

func newClaims(agents *agents, key guest.Key) *claims {
	c := &claims{agents: agents, key: key, known: map[claimKey]guest.Claim{}, strangers: map[claimKey]guest.Claim{}}
	c.life, c.end = context.WithCancel(context.Background())
	return c
}

func (c *claims) add(claim guest.Claim, known bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	waiting, room := c.strangers, maxStrangers
	if known {
		waiting, room = c.known, maxKnownClaims
	}
	if len(waiting) < room {
		waiting[claimKey{claim.MAC, claim.Kind}] = claim
	}
	if !c.telling {
		c.telling = true
		go panics.Restart(c.life, "telling of DHCP clients", c.tell)
	}
}

func (c *claims) tell() {
	for batch := c.take(); len(batch) > 0 && c.life.Err() == nil; batch = c.take() {
		_, _ = ask(c.life, c.agents, link.Claimed, link.Claims{Key: c.key, Claims: batch})
		wait.For(c.life, claimInterval)
	}
}

func (c *claims) take() (batch []guest.Claim) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, waiting := range []map[claimKey]guest.Claim{c.strangers, c.known} {
		for key, claim := range waiting {
			if len(batch) == guest.MaxClaims {
				break
			}
			batch = append(batch, claim)
			delete(waiting, key)
		}
	}
	slices.SortFunc(batch, func(a, b guest.Claim) int { return cmp.Compare(a.Kind, b.Kind) })
	c.telling = len(batch) > 0
	return batch
}
