package daemon

import (
	"context"
	"fmt"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/stockagents"
	"netagent/internal/wait"
)

// stockInterval is short, since nobody follows the server between a stock agent's end and our start.
const stockInterval = 100 * time.Millisecond

// awaitStockAgents returns when no stock agent of the roles runs on this host, or when ctx ends. It calls found with
// each one that it waits for. Their queues would not show them if our host name were wrong.
func awaitStockAgents(ctx context.Context, roles []config.Role, found func(stockagents.Agent)) {
	for ctx.Err() == nil {
		agents := stockagents.Find(roles...)
		if len(agents) == 0 {
			return
		}
		found(agents[0])
		for agents[0].Runs() && ctx.Err() == nil {
			wait.For(ctx, stockInterval)
		}
	}
}

// awaitTurn waits for the stock agents whose namespaces the roles would take.
func (d *daemon) awaitTurn(ctx context.Context) {
	defer d.waitingFor.Store(nil)
	awaitStockAgents(ctx, d.namespaceRoles(), func(agent stockagents.Agent) {
		d.log.Warn("another agent runs on this host; netagent changes nothing until it is stopped", "agent", agent.String())
		d.waitingFor.Store(&agent)
	})
}

func (d *daemon) stockTrouble() error {
	if agent := d.waitingFor.Load(); agent != nil {
		return fmt.Errorf("another agent runs on this host, %s; netagent changes nothing until it is stopped", agent)
	}
	return nil
}
