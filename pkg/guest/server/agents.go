package server

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"netagent/pkg/guest/link"
)

// tellTimeout is for news, which must not hold up the work that has found it.
const tellTimeout = 2 * time.Second

// agents are those that are attached. There are two only while the end of the older has not been noticed.
type agents struct {
	mu       sync.Mutex
	attached []*link.Conn
	// arrived, unless nil, is closed when the next one attaches.
	arrived chan struct{}
}

func (a *agents) attach(conn *link.Conn) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if conn.Lost() || slices.Contains(a.attached, conn) {
		return
	}
	a.attached = append(a.attached, conn)
	if a.arrived != nil {
		close(a.arrived)
		a.arrived = nil
	}
}

func (a *agents) detach(conn *link.Conn) (wasAttached bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	wasAttached = slices.Contains(a.attached, conn)
	a.attached = slices.DeleteFunc(a.attached, func(other *link.Conn) bool { return other == conn })
	return wasAttached
}

func (a *agents) present() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.attached) > 0
}

// newest returns an agent, or else a channel that is closed when one attaches.
func (a *agents) newest() (*link.Conn, <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, conn := range slices.Backward(a.attached) {
		if !conn.Lost() {
			return conn, nil
		}
	}
	if a.arrived == nil {
		a.arrived = make(chan struct{})
	}
	return nil, a.arrived
}

// ask waits for an agent, and asks the next one if that one ends before it has answered.
func ask[Question, Answer any](ctx context.Context, a *agents, call link.Call[Question, Answer], question Question) (none Answer, _ error) {
	for {
		conn, arrived := a.newest()
		if conn != nil {
			if answer, err := call.Do(ctx, conn, question); !errors.Is(err, link.ErrClosed) {
				return answer, err
			}
			continue
		}
		select {
		case <-arrived:
		case <-ctx.Done():
			return none, context.Cause(ctx)
		}
	}
}

// tell drops news while no agent is attached: the next agent's own process finds it again.
func tell[Question, Answer any](ctx context.Context, a *agents, call link.Call[Question, Answer], news Question) (answer Answer) {
	if conn, _ := a.newest(); conn != nil {
		ctx, cancel := context.WithTimeout(ctx, tellTimeout)
		defer cancel()
		answer, _ = call.Do(ctx, conn, news)
	}
	return answer
}
