package stockagents

import (
	"context"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/internal/wait"
)

// pollInterval is short, since nobody follows the server between a stock agent's end and our start.
const pollInterval = 100 * time.Millisecond

// Await returns when no stock agent of the roles runs on this host, or when ctx ends. It calls found with
// each one that it waits for. Their queues would not show them if our host name were wrong.
func Await(ctx context.Context, roles []config.Role, found func(Agent)) {
	for ctx.Err() == nil {
		agents := Find(roles...)
		if len(agents) == 0 {
			return
		}
		found(agents[0])
		for agents[0].Runs() && ctx.Err() == nil {
			wait.For(ctx, pollInterval)
		}
	}
}
