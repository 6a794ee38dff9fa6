package daemon

import (
	"context"
	"fmt"
	"sync"
	"time"

	"netagent/cmd/netagent/internal/stockagents"
	"netagent/internal/panics"
	"netagent/internal/wait"
)

// closeTimeout is how long the parts get to close, once the roles have ended.
const closeTimeout = 120 * time.Millisecond

// part runs until its context ends. One that fails or panics ends the daemon.
type part func(context.Context) error

// startParts returns a channel that is closed when all have returned.
func startParts(ctx context.Context, parts []part, fail context.CancelCauseFunc) <-chan struct{} {
	var group sync.WaitGroup
	for _, run := range parts {
		group.Go(func() {
			if err := panics.Catch(func() error { return run(ctx) }); err != nil {
				fail(err)
			}
		})
	}
	ended := make(chan struct{})
	go func() {
		group.Wait()
		close(ended)
	}()
	return ended
}

func awaitEnd(timeout time.Duration, groups ...<-chan struct{}) (inTime bool) {
	deadline := time.After(timeout)
	for _, ended := range groups {
		select {
		case <-ended:
		case <-deadline:
			return false
		}
	}
	return true
}

// runParts ends the roles first, since a change that one has begun needs the other parts.
func (d *daemon) runParts(ctx context.Context) error {
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	outliving, closeParts := context.WithCancel(context.WithoutCancel(ctx))
	defer closeParts()

	ended := []<-chan struct{}{startParts(running, d.monitors, fail)}
	d.awaitStockAgents(running)
	if running.Err() == nil {
		ended = append(ended, startParts(outliving, d.parts, fail))
		rolesEnded := startParts(running, d.roleLoops, fail)
		<-running.Done()
		d.claim.AnnounceExit()
		if !awaitEnd(wait.ExitGrace+closeTimeout, rolesEnded) {
			d.log.Warn("a change was still under way; the next start completes it", "waited", wait.ExitGrace)
		}
	}
	closeParts()
	awaitEnd(closeTimeout, ended...)
	if ctx.Err() == nil {
		d.log.Error("stopped; forwarding goes on", "error", context.Cause(running))
		return context.Cause(running)
	}
	d.log.Info("stopped; forwarding goes on")
	return nil
}

// awaitStockAgents waits for the stock agents whose namespaces the roles would take.
func (d *daemon) awaitStockAgents(ctx context.Context) {
	defer d.waitingFor.Store(nil)
	stockagents.Await(ctx, d.Config.NamespaceRoles(), func(agent stockagents.Agent) {
		d.log.Warn("another agent runs on this host; netagent changes nothing until it is stopped", "agent", agent.String())
		d.waitingFor.Store(&agent)
		d.guests.StopUnclaimed() // it needs the ports
	})
}

func (d *daemon) stockFault() error {
	if agent := d.waitingFor.Load(); agent != nil {
		return fmt.Errorf("another agent runs on this host, %s; netagent changes nothing until it is stopped", agent)
	}
	return nil
}
