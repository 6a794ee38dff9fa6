package fwaas

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"netagent/internal/queue"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/neutron"
)

// report is where a group's status stands between this host and the server.
type report struct {
	// believed is the server's status. It is empty after a cast.
	believed neutron.FirewallStatus
	// told is this host's last report, and toldAt is when the server took it.
	told   neutron.FirewallStatus
	toldAt time.Time
	// owed is set from a change that concerns this host until its report, which is due even if no port is left here.
	owed     bool
	deleting bool
}

// settle reports a group's status, once every router here has its latest version. The caller holds mu.
func (e *extension) settle(known *entry, routers []ext.Router) {
	group := known.group
	holders := routersWith(group, routers)
	if len(holders) == 0 && !known.owed {
		return
	}
	failed, ready := e.progress(group, holders)
	if !ready {
		return
	}
	status := statusOf(group, failed)
	if known.deleting && !failed {
		status = neutron.FirewallPendingDelete
	}
	carries := func(router ext.Router) bool { return !e.enforced[router.ID].bystander }
	switch {
	case status == known.believed && !known.deleting:
	case known.believed == neutron.FirewallError && known.told == status:
		// The error is another host's.
	case len(holders) > 0 && !slices.ContainsFunc(holders, carries) && !known.believed.Pending() && known.told != neutron.FirewallError:
		// A status is a promise about packets. A bystander speaks only if nobody else has, or to take its error back.
	default:
		known.believed, known.told = status, status
		e.reports.Put(group.ID, status, queue.Live)
	}
	known.owed = false
}

// progress is ready once the routers that have the group's ports have tried this version, and all others have tried
// to remove it.
func (e *extension) progress(group *neutron.FirewallGroup, holders []ext.Router) (failed, ready bool) {
	for _, router := range holders {
		if e.enforced[router.ID].groups[group.ID] != group {
			return false, false
		}
	}
	for router, last := range e.enforced {
		if last.groups[group.ID] == nil {
			continue
		}
		if last.fault == nil && !slices.ContainsFunc(holders, func(holder ext.Router) bool { return holder.ID == router }) {
			return false, false
		}
		failed = failed || last.fault != nil
	}
	return failed, true
}

func statusOf(group *neutron.FirewallGroup, failed bool) neutron.FirewallStatus {
	switch {
	case failed:
		return neutron.FirewallError
	case len(group.Ports) == 0:
		return neutron.FirewallInactive
	case group.Fault != "":
		return neutron.FirewallError
	case !group.AdminStateUp:
		return neutron.FirewallDown
	}
	return neutron.FirewallActive
}

// send takes PENDING_DELETE for the word that a group is off this host.
func (e *extension) send(ctx context.Context, batch map[neutron.ID]neutron.FirewallStatus) (err error) {
	for id, status := range batch {
		if status == neutron.FirewallPendingDelete {
			err = e.server.FirewallGroupDeleted(ctx, id)
		} else {
			err = e.server.SetFirewallGroupStatus(ctx, id, status)
		}
		if err != nil {
			return err
		}
		e.noteTold(id)
	}
	return nil
}

func (e *extension) noteTold(group neutron.ID) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if known := e.groups[group]; known != nil {
		known.toldAt = time.Now()
	}
}

// Services describes the groups as the router's last apply left them.
func (e *extension) Services(router ext.Router) (services []inspect.Service) {
	last := e.enforcementOf(router.ID)
	for _, group := range last.groups {
		service := inspect.Service{
			Kind: "firewall_group", ID: group.ID, Name: group.Name,
			Status: string(statusOf(group, last.fault != nil)), Summary: summary(group, router.Router),
		}
		if last.fault != nil {
			service.Fault = strings.ReplaceAll(last.fault.Error(), "\n", ": ")
		} else if group.Fault != "" {
			service.Fault = "its ports forward nothing, since it cannot be read: " + group.Fault
		}
		services = append(services, service)
	}
	slices.SortFunc(services, func(a, b inspect.Service) int { return strings.Compare(string(a.ID), string(b.ID)) })
	return services
}

func summary(group *neutron.FirewallGroup, router *neutron.Router) string {
	var addresses []string
	for _, port := range portsOf(router, group) {
		for _, fixed := range port.FixedIPs {
			addresses = append(addresses, fixed.Address.String())
		}
	}
	what := fmt.Sprintf("%d ingress and %d egress rules", len(group.Ingress), len(group.Egress))
	if isClosed(group) {
		what = "nothing passes"
	}
	return what + " at " + strings.Join(addresses, ", ")
}
