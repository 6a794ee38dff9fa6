package l3

import (
	"context"
	"sync"

	"netagent/internal/wait"
)

// life is one run of the agent.
type life struct {
	// mu is held through the start, the exit, and each Drain and Undrain.
	mu sync.Mutex
	// running ends when the agent is told to exit, and no work begins after that. Work that has begun runs under
	// graced, as do the watches that it starts. Both are set before the first pass.
	running, graced context.Context
	endGrace        context.CancelFunc
	noPeer          noPeerSet
}

func (a *Agent) begin(ctx context.Context) {
	a.life.mu.Lock()
	defer a.life.mu.Unlock()
	a.life.running = ctx
	a.life.graced, a.life.endGrace = wait.WithGrace(ctx)
	a.loadDrained()
	a.restore(a.life.graced)
}

// end comes after the last pass, and waits for the hand-overs that have begun. Adverts go on until it returns.
func (a *Agent) end() {
	a.life.mu.Lock()
	defer a.life.mu.Unlock()
	defer a.life.endGrace()
	views := a.views()
	for _, v := range views {
		if err := a.save(v.router); err != nil {
			a.log.Warn("the router will wait for the server after the next start", "router", v.id, "error", err)
		}
	}
	for _, v := range views {
		if v.daemons != nil {
			v.daemons.Close()
		}
	}
}
