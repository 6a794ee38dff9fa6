package vpnaas

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
)

// firstListingTimeout is how long a router that is new here waits for the listing.
const firstListingTimeout = 30 * time.Second

// objectID is that of a router's one routerVPN.
const objectID neutron.ID = "vpnaas"

// routerVPN is all of a router's VPN services, which may be none. It never changes.
type routerVPN struct{ services []neutron.VPNService }

func (*routerVPN) ObjectID() neutron.ID { return objectID }

// vpnIn is nil while the server has not told.
func vpnIn(objects ext.Objects) *routerVPN {
	vpn, _ := objects[objectID].(*routerVPN)
	return vpn
}

// catalog keeps routers' VPN services. The server lists them by host, and one tenant's broken row fails the whole
// listing. So it is asked for apart from the routers, which go on changing with the services that they had.
type catalog struct {
	server Server
	role   ext.Role
	// unchanged hears of a router's services when only their statuses can be new.
	unchanged func(neutron.ID, []neutron.VPNService)
	due       chan struct{}
	// asking is full during a listing, so that a late answer never replaces a newer one.
	asking chan struct{}
	fault  retry.Fault

	mu      sync.Mutex
	entries map[neutron.ID]*entry
	// failures has each host whose last listing failed.
	failures map[string]error
	// answered is set once the server has shown that it has VPNs at all.
	answered bool
}

type entry struct {
	// hosts are those whose listings may have the router, this host first. listed has the answers so far.
	hosts  []string
	listed map[string][]neutron.VPNService
	vpn    *routerVPN
	// fetched is set once the role has the router, and so must be told of news.
	fetched bool
}

func newCatalog(server Server, role ext.Role, unchanged func(neutron.ID, []neutron.VPNService)) *catalog {
	return &catalog{
		server: server, role: role, unchanged: unchanged, due: make(chan struct{}, 1), asking: make(chan struct{}, 1),
		fault: retry.Fault{
			Log: role.Logger, Begins: "VPNs stay as they are until the server lists them", Ends: "the server lists VPNs again",
		},
		entries: map[neutron.ID]*entry{}, failures: map[string]error{},
	}
}

// hostsFor adds the SNAT host where traffic can leave from here without passing it. The server lists the router's VPN
// for that host only.
func (c *catalog) hostsFor(router *neutron.Router) []string {
	own, central := c.role.HostName, router.GatewayPortHost
	if !router.Distributed || router.GatewayPort == nil || central == "" || central == own {
		return []string{own}
	}
	leavesDirectly := func(port neutron.RouterPort) bool {
		scope := port.AddressScopes.IPv4
		return scope != "" && scope == router.GatewayPort.AddressScopes.IPv4 ||
			slices.ContainsFunc(port.FixedIPs, func(fixed neutron.FixedIP) bool { return fixed.Address.Is6() })
	}
	if len(plan.LocalFloatingIPs(router, own)) > 0 || slices.ContainsFunc(router.Interfaces, leavesDirectly) {
		return []string{own, central}
	}
	return []string{own}
}

// enter returns the hosts that have yet to be asked about a router. The caller holds mu.
func (c *catalog) enter(router *neutron.Router) (unasked []string) {
	hosts, old := c.hostsFor(router), c.entries[router.ID]
	if old == nil {
		old = &entry{}
	}
	if !slices.Equal(old.hosts, hosts) {
		c.entries[router.ID] = &entry{hosts: hosts, listed: map[string][]neutron.VPNService{}, vpn: old.vpn, fetched: old.fetched}
	}
	return slices.DeleteFunc(slices.Clone(hosts), func(host string) bool {
		_, asked := c.entries[router.ID].listed[host]
		return asked
	})
}

// fetch asks the server only about routers that are new here, or have a new way out. While it is silent they fail, and
// so send nothing in clear text. If it refuses, which may last, only those fail that have had a VPN here.
func (c *catalog) fetch(ctx context.Context, routers []*neutron.Router, into map[neutron.ID]ext.Objects, hadVPN func(neutron.ID) bool) error {
	unasked := map[string]bool{}
	c.mu.Lock()
	for _, router := range routers {
		for _, host := range c.enter(router) {
			unasked[host] = c.failures[host] == nil
		}
	}
	c.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, firstListingTimeout)
	defer cancel()
	for host, answers := range unasked {
		if answers && c.ask(ctx, host) != nil {
			wait.Signal(c.due)
		}
	}

	var unknown []neutron.ID
	var awaited bool
	c.mu.Lock()
	for _, router := range routers {
		for _, host := range c.enter(router) {
			awaited = awaited || c.answered && rpc.IsOutage(c.failures[host])
		}
		entry := c.entries[router.ID]
		entry.fetched = true
		if entry.vpn != nil {
			into[router.ID][objectID] = entry.vpn
		} else {
			unknown = append(unknown, router.ID)
		}
	}
	failure := errors.Join(slices.Collect(maps.Values(c.failures))...)
	c.mu.Unlock()
	if awaited || slices.ContainsFunc(unknown, hadVPN) {
		// Not wrapped: as an outage, it would fail the other routers too.
		return errors.New("the server does not list its VPN services: " + fmt.Sprint(failure))
	}
	return nil
}

// confirm mends what an apply can have missed while its router left this host and came back.
func (c *catalog) confirm(router *neutron.Router, applied *routerVPN) {
	c.mu.Lock()
	if c.entries[router.ID] == nil {
		c.enter(router)
		wait.Signal(c.due)
	}
	entry := c.entries[router.ID]
	entry.fetched = true
	if entry.vpn != nil && entry.vpn != applied {
		c.role.Routers.Push(router.ID, objectID, entry.vpn)
	}
	c.mu.Unlock()
}

func (c *catalog) has(router neutron.ID) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.entries[router] != nil
}

func (c *catalog) forget(router neutron.ID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.entries, router)
}

// follow lists after each notice. It also polls while there is a VPN here, or another host's may concern this one.
func (c *catalog) follow(ctx context.Context, interval time.Duration) {
	backoff := retry.Default()
	for pause := interval; ; {
		prompted := pause != interval
		select {
		case <-ctx.Done():
			return
		case <-c.due:
			prompted = true
		case <-time.After(pause):
		}
		var err error
		for _, host := range c.hostsToAsk(prompted) {
			err = errors.Join(err, c.ask(ctx, host))
		}
		c.fault.Note(err)
		if err != nil {
			pause = min(backoff.Next(), interval-1)
		} else {
			pause = interval
			backoff.Reset()
		}
	}
}

// hostsToAsk begins with this host.
func (c *catalog) hostsToAsk(prompted bool) (hosts []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	own := false
	for _, entry := range c.entries {
		listed, asked := entry.listed[c.role.HostName]
		own = own || prompted || !asked || len(listed) > 0
		hosts = append(hosts, entry.hosts[1:]...)
	}
	slices.Sort(hosts)
	hosts = slices.Compact(hosts)
	if own {
		hosts = slices.Insert(hosts, 0, c.role.HostName)
	}
	maps.DeleteFunc(c.failures, func(host string, _ error) bool { return !slices.Contains(hosts, host) })
	return hosts
}

// ask updates the routers that were known before the question.
func (c *catalog) ask(ctx context.Context, host string) error {
	select {
	case c.asking <- struct{}{}:
		defer func() { <-c.asking }()
	case <-ctx.Done():
		return ctx.Err()
	}
	c.mu.Lock()
	concerned := maps.Clone(c.entries)
	c.mu.Unlock()

	services, err := c.server.VPNServices(ctx, host)
	byRouter := map[neutron.ID][]neutron.VPNService{}
	for _, service := range services {
		if host != c.role.HostName {
			// Only their subnets are needed here.
			for i := range service.Connections {
				service.Connections[i].Key = neutron.PreSharedKey{}
			}
		}
		byRouter[service.RouterID] = append(byRouter[service.RouterID], service)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.failures[host] = err
		return fmt.Errorf("list the VPN services of %s: %w", host, err)
	}
	c.answered = true
	delete(c.failures, host)
	for router, entry := range concerned {
		if c.entries[router] == entry && slices.Contains(entry.hosts, host) {
			entry.listed[host] = byRouter[router]
			c.settle(router, entry)
		}
	}
	return nil
}

// settle holds mu through the push, which returns at once, so that two pushes cannot cross.
func (c *catalog) settle(router neutron.ID, entry *entry) {
	services := entry.listed[c.role.HostName]
	if len(services) == 0 {
		if len(entry.listed) < len(entry.hosts) {
			return
		}
		services = entry.listed[entry.hosts[len(entry.hosts)-1]]
	}
	if entry.vpn != nil && reflect.DeepEqual(settingsOf(entry.vpn.services), settingsOf(services)) {
		c.unchanged(router, services)
		return
	}
	entry.vpn = &routerVPN{services}
	if entry.fetched {
		c.role.Routers.Push(router, objectID, entry.vpn)
	}
}

// settingsOf leaves out the statuses that agents report.
func settingsOf(services []neutron.VPNService) []neutron.VPNService {
	keepPending := func(status *neutron.VPNStatus) {
		if !status.Pending() {
			*status = ""
		}
	}
	services = slices.Clone(services)
	for i := range services {
		keepPending(&services[i].Status)
		services[i].Connections = slices.Clone(services[i].Connections)
		for j := range services[i].Connections {
			keepPending(&services[i].Connections[j].Status)
		}
	}
	return services
}
