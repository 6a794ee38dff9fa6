package monitor

import (
	"context"
	"errors"
	"time"

	"netagent/pkg/guest/link"
	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/spec"
)

const (
	// The timeouts are short, since the agent does nothing before the predecessors have answered or been ended.
	pageTimeout, listTimeout = 3 * time.Second, 15 * time.Second
	// maxInherited bounds the endpoints and descriptors that a predecessor can make the agent hold.
	maxInherited = 1 << 16
)

// Inherit attaches to the processes that earlier agents left, and takes hold of their sockets. They go on serving each
// endpoint until a role claims or stops it. Call it once, before any other method and before a file of Signs is changed.
func (m *Monitor) Inherit() {
	m.predecessors = m.options.Home.connect()
	for _, p := range m.predecessors {
		go m.attend(p)
		p.countInherited(+1) // so that it is not dismissed before the end of its list
		if err := m.inherit(p); err != nil {
			m.options.Logger.Warn("an earlier guest-services process does not hand its sockets over, and is ended", "pid", p.pid, "error", err)
			p.dismissed.Store(true)
			p.kill()
			p.awaitEnd()
		}
		p.countInherited(-1)
	}
	m.table.each(func(e *entry) {
		// Another agent is about to need a foreign namespace's ports, and no sign counts while this one is attached.
		if !e.servedBy.alive() || m.options.Foreign != nil && m.options.Foreign(spec.Namespace(e.key.Namespace)) {
			e.stop(link.Close)
		}
	})
}

func (m *Monitor) inherit(p *process) error {
	var doubled []link.HeldEndpoint
	listing, cancel := context.WithTimeout(context.Background(), listTimeout)
	defer cancel()
	for from, descriptors := 0, 0; max(from, descriptors) < maxInherited; {
		ctx, cancel := context.WithTimeout(listing, pageTimeout)
		held, err := link.Sockets.Do(ctx, p.conn, from)
		cancel()
		if err != nil {
			return err
		}
		sockets, err := socketsOf(held)
		if err != nil {
			return err
		}
		if len(held.Endpoints) == 0 {
			for _, endpoint := range doubled {
				p.stop(endpoint.Key, link.Finish)
			}
			return nil
		}
		for i, endpoint := range held.Endpoints {
			p.countInherited(+1)
			e := m.table.lock(endpoint.Key)
			if e.servedBy == nil {
				e.servedBy, e.sockets = p, sockets[i]
			} else {
				// An agent was killed between the start of an endpoint in one process and its stop in another.
				closeSockets(sockets[i])
				doubled = append(doubled, endpoint)
			}
			m.table.unlock(e)
		}
		from += len(held.Endpoints)
		descriptors += len(held.FDs)
	}
	return errors.New("it lists too many")
}

// socketsOf gives each endpoint its descriptors, or closes them all.
func socketsOf(held link.Held) (sockets [][]socket.Bound, _ error) {
	count := 0
	for _, endpoint := range held.Endpoints {
		count += len(endpoint.Bindings)
	}
	if count != len(held.FDs) {
		link.CloseFDs(held.FDs...)
		return nil, errors.New("its list does not match its descriptors")
	}
	fds := held.FDs
	for _, endpoint := range held.Endpoints {
		var own []socket.Bound
		for _, binding := range endpoint.Bindings {
			own, fds = append(own, socket.Bound{Binding: binding, FD: fds[0]}), fds[1:]
		}
		sockets = append(sockets, own)
	}
	return sockets, nil
}

// StopUnclaimed stops what was inherited and is not wanted. Call it once every role has heard from the server, or when
// another agent needs the ports.
func (m *Monitor) StopUnclaimed() {
	if m.settled.Swap(true) {
		return
	}
	m.table.each(func(e *entry) {
		if e.wanted.Load() == nil {
			e.stop(link.Close)
		} else if e.servedBy.alive() && e.servedBy.isPredecessor {
			// The server had no usable word on it. That must not keep an old build running.
			_ = m.feed(e, nil, false)
		}
	})
}
