package fwaas

import (
	"cmp"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/wait"
	"netagent/pkg/l3/ext"
	"netagent/pkg/neutron"
)

// entry is what is known of a group. There is one for each of the cloud's groups that has ports, since any router
// may come here.
type entry struct {
	// group is to be enforced. It is replaced only by one that differs, so the pointer names a version.
	group *neutron.FirewallGroup
	// castAt is when the group was cast, until a listing confirms or overrules that.
	castAt time.Time
	report
}

// groupsOf lists those that have a port of the router, in a fixed order.
func (e *extension) groupsOf(router *neutron.Router) (groups []*neutron.FirewallGroup) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, known := range e.groups {
		if len(portsOf(router, known.group)) > 0 {
			groups = append(groups, known.group)
		}
	}
	slices.SortFunc(groups, func(a, b *neutron.FirewallGroup) int { return cmp.Compare(a.ID, b.ID) })
	return groups
}

func (e *extension) takeCast(notice neutron.FirewallGroupChanged) {
	e.mu.Lock()
	defer e.mu.Unlock()
	routers := e.role.Routers.All()
	known := e.replace(notice.Group, routers)
	known.castAt = time.Now()
	left := &neutron.FirewallGroup{Ports: slices.Sorted(slices.Values(notice.RemovedPorts))}
	known.owed = known.owed || len(routersWith(left, routers)) > 0
	// The server is about to wait for a report, and one about the state before would release it too soon.
	known.believed, known.told = "", ""
	e.reports.Forget(notice.Group.ID)
	e.settle(known, routers)
}

func (e *extension) takeListing(groups []*neutron.FirewallGroup, askedAt time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	routers := e.role.Routers.All()
	listed := make(map[neutron.ID]*neutron.FirewallGroup, len(groups))
	for _, group := range groups {
		listed[group.ID] = group
	}
	for id, known := range e.groups {
		switch {
		case e.castOutranks(known, listed[id], askedAt):
			delete(listed, id)
		case listed[id] == nil:
			e.replace(&neutron.FirewallGroup{ID: id}, routers)
			e.reports.Forget(id)
			delete(e.groups, id)
		}
	}
	for id, group := range listed {
		known := e.replace(group, routers)
		known.castAt = time.Time{}
		if _, unsent := e.reports.Unsent(id); !unsent && askedAt.After(known.toldAt) {
			known.believed = group.Status
		}
		// The host that had the last port may have been away, and the API takes no change while the group is pending.
		empty := len(known.group.Ports) == 0
		known.owed = known.owed || empty && known.believed.Pending()
		e.settle(known, routers)
		if empty && !known.owed {
			delete(e.groups, id)
		}
	}
}

// castOutranks takes nil for a group that is not listed. It has the server asked again when the cast's time is up.
func (e *extension) castOutranks(known *entry, listed *neutron.FirewallGroup, askedAt time.Time) bool {
	trustEnds := known.castAt.Add(e.castTrust)
	// The admin state is left out, since it changes without a cast.
	confirmed := listed != nil && askedAt.After(known.castAt) && samePolicies(known.group, toEnforce(listed))
	if confirmed || !askedAt.Before(trustEnds) {
		return false
	}
	panics.AfterFunc(time.Until(trustEnds), "the check of a firewall group's cast", func() { wait.Signal(e.pollNow) })
	return true
}

// replace takes a group as the server describes it, and has the routers applied for which that changes anything.
func (e *extension) replace(described *neutron.FirewallGroup, routers []ext.Router) *entry {
	group := toEnforce(described)
	known := e.groups[group.ID]
	if known == nil {
		known = &entry{group: &neutron.FirewallGroup{ID: group.ID}}
		e.groups[group.ID] = known
	}
	before := known.group
	known.deleting = described.Status == neutron.FirewallPendingDelete
	if samePolicies(before, group) && before.AdminStateUp == group.AdminStateUp && before.Name == group.Name {
		return known
	}
	known.group = group
	for _, router := range slices.Concat(routersWith(before, routers), routersWith(described, routers)) {
		known.owed = true
		e.role.Routers.Apply(router.ID)
	}
	return known
}

// toEnforce takes the ports from a group that is being deleted.
func toEnforce(described *neutron.FirewallGroup) *neutron.FirewallGroup {
	if described.Status == neutron.FirewallPendingDelete {
		return &neutron.FirewallGroup{ID: described.ID}
	}
	return described
}

func samePolicies(a, b *neutron.FirewallGroup) bool {
	return slices.Equal(a.Ports, b.Ports) && slices.Equal(a.Ingress, b.Ingress) && slices.Equal(a.Egress, b.Egress) && a.Fault == b.Fault
}

func routersWith(group *neutron.FirewallGroup, routers []ext.Router) (with []ext.Router) {
	for _, router := range routers {
		if len(portsOf(router.Router, group)) > 0 {
			with = append(with, router)
		}
	}
	return with
}
