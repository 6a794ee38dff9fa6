package l3

import "context"

// life is one run of the agent.
type life struct{}

func (a *Agent) begin(ctx context.Context) {
	a.loadDrained()
	a.restore(ctx)
}

func (a *Agent) end() {}
