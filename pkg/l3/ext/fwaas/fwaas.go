// Package fwaas filters routers' ports by FWaaS v2 firewall groups. Guard and Taps are pure; the extension around them
// keeps the groups, ends the flows that they forbid, and reports their statuses.
package fwaas

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

const (
	// pollInterval is the longest that a change of admin state goes unnoticed: the server sends no notice of it.
	pollInterval = 30 * time.Second
	// castTrust is how long a cast outranks listings that disagree. The server casts before it commits, and may roll back.
	castTrust = 20 * time.Second
)

// Settings are those of [fwaas].
type Settings struct{ Enabled bool }

// Server is what the extension asks of Neutron.
type Server interface {
	// FirewallGroups lists at least those that have a port of this host's routers, and gives them away.
	FirewallGroups(ctx context.Context) ([]*neutron.FirewallGroup, error)
	SetFirewallGroupStatus(ctx context.Context, group neutron.ID, status neutron.FirewallStatus) error
	FirewallGroupDeleted(ctx context.Context, group neutron.ID) error
}

// extension keeps the groups apart from the routers' objects. The server lists them only all at once, and a change
// to one needs no new answer for any router.
type extension struct {
	server  Server
	role    ext.Role
	reports *reconcile.Outbox[neutron.ID, neutron.FirewallStatus]

	pollInterval, castTrust time.Duration
	pollNow                 chan struct{}
	// listing holds a token during the call, so that answers come in order. listedAt belongs to its holder.
	listing  chan struct{}
	listedAt time.Time

	// mu comes before the role's locks.
	mu     sync.Mutex
	groups map[neutron.ID]*entry
	// listedPorts has, by router, the ports that a listing has covered. Forgetting any only costs a call.
	listedPorts map[neutron.ID][]neutron.ID
	enforced    map[neutron.ID]enforcement
}

// New returns the extension. Unless it is enabled, it does nothing.
func (s Settings) New(server Server) ext.Extension {
	if !s.Enabled {
		return disabled{}
	}
	return &extension{
		server: server, pollInterval: pollInterval, castTrust: castTrust,
		pollNow: make(chan struct{}, 1), listing: make(chan struct{}, 1),
		groups: map[neutron.ID]*entry{}, listedPorts: map[neutron.ID][]neutron.ID{}, enforced: map[neutron.ID]enforcement{},
	}
}

type disabled struct{}

func (disabled) Fetch(context.Context, []*neutron.Router, map[neutron.ID]ext.Objects) error {
	return nil
}

func (disabled) AddTo(*plan.Router, *neutron.Router, ext.Objects) {}

func (e *extension) Attach(role ext.Role) {
	e.role = role
	e.reports = reconcile.NewOutbox(reconcile.Sender[neutron.ID, neutron.FirewallStatus]{
		Send: e.send, Workers: 2, BatchMax: 1,
		Fault: &retry.Fault{Log: role.Logger, Begins: "a firewall group's status was not reported, and will be retried"},
	})
}

// Fetch lets no port into a plan before a listing that is younger than the port's arrival here.
func (e *extension) Fetch(ctx context.Context, routers []*neutron.Router, _ map[neutron.ID]ext.Objects) error {
	if !slices.ContainsFunc(routers, e.hasUnlistedPort) {
		return nil
	}
	if err := e.list(ctx); err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, router := range routers {
		var ports []neutron.ID
		for _, port := range router.Interfaces {
			ports = append(ports, port.ID)
		}
		e.listedPorts[router.ID] = ports
	}
	return nil
}

func (e *extension) hasUnlistedPort(router *neutron.Router) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.ContainsFunc(router.Interfaces, func(port neutron.RouterPort) bool {
		return !slices.Contains(e.listedPorts[router.ID], port.ID)
	})
}

// list returns once a listing has been taken in that began after the call. Callers that wait together share one.
func (e *extension) list(ctx context.Context) error {
	wantedAt := time.Now()
	select {
	case e.listing <- struct{}{}:
		defer func() { <-e.listing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if e.listedAt.After(wantedAt) {
		return nil
	}
	askedAt := time.Now()
	groups, err := e.server.FirewallGroups(ctx)
	if err != nil {
		return fmt.Errorf("list firewall groups: %w", err)
	}
	e.listedAt = askedAt
	e.takeListing(groups, askedAt)
	return nil
}

func (e *extension) AddTo(to *plan.Router, router *neutron.Router, _ ext.Objects) {
	Guard(to, router, e.groupsOf(router))
}

func (e *extension) Notify(notice neutron.Notice) {
	switch notice := notice.(type) {
	case neutron.ResyncNeeded:
		wait.Signal(e.pollNow)
	case neutron.FirewallGroupChanged:
		if notice.Group == nil {
			wait.Signal(e.pollNow)
		} else {
			e.takeCast(notice)
		}
	}
}

func (e *extension) Run(ctx context.Context) {
	reconcile.Tasks{"firewall groups' reports": e.reports.Run, "the poll of firewall groups": e.poll}.Run(ctx)
}

// poll begins with the first resync.
func (e *extension) poll(ctx context.Context) {
	fault := retry.Fault{
		Log:    e.role.Logger,
		Begins: "firewall groups stay as they are until the server lists them", Ends: "the server lists firewall groups again",
	}
	var due <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.pollNow:
		case <-due:
		}
		fault.Note(e.list(ctx))
		due = time.After(e.pollInterval)
	}
}
