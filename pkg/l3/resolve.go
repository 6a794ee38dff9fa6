package l3

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"slices"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// resolve does the stateful work that a plan needs. Numbers that live traffic depends on come from the kernel
// first, then from the files, and only then are new.
func (a *Agent) resolve(r *router, fetched *answer) (resolved plan.Resolved, err error) {
	if resolved.ScopeMarks, err = r.resolveScopeMarks(fetched.router); err != nil {
		return resolved, fmt.Errorf("read the scope marks: %w", err)
	}
	if before := a.view(r).planned; before != nil {
		resolved.InUse = before.Egress
	} else {
		if resolved.InUse, err = observeEgress(fetched); err != nil {
			return resolved, fmt.Errorf("read the SNAT address and the default routes: %w", err)
		}
		if err := a.adoptHolders(r, fetched.router); err != nil {
			return resolved, fmt.Errorf("read the neighbour entries: %w", err)
		}
	}
	if fetched.router.Distributed {
		resolved.Neighbours = a.neighboursOf(r)
	}
	if fetched.externalPort != nil {
		if resolved.FIPLink, err = a.resolveUplink(r, fetched); err != nil {
			return resolved, fmt.Errorf("number the link to the external network: %w", err)
		}
	}
	r.uplink = resolved.FIPLink
	return resolved, nil
}

// observeEgress reads what the agent before chose, where there is a choice.
func observeEgress(fetched *answer) (inUse plan.Egress, err error) {
	router := fetched.router
	var routes []spec.Route
	if plan.OffersChoice(router.GatewayPort) {
		for _, namespace := range []spec.Namespace{plan.RouterNamespace(router.ID), plan.SNATNamespace(router.ID)} {
			address, addressErr := netutil.SNATAddress(namespace, plan.ChainPrefix)
			observed, observeErr := netutil.Observe(namespace)
			if err := errors.Join(addressErr, unlessMissing(observeErr)); err != nil {
				return inUse, err
			}
			inUse.SNATAddress = cmp.Or(inUse.SNATAddress, address)
			routes = append(routes, observed.Routes...)
		}
	}
	if plan.OffersChoice(fetched.externalPort) {
		observed, err := netutil.Observe(plan.FIPNamespace(fetched.externalPort.NetworkID))
		if err = unlessMissing(err); err != nil {
			return inUse, err
		}
		if share := plan.SharesInKernel(observed)[plan.FPRDevice(router.ID)]; share != nil {
			routes = append(routes, share.Routes...)
		}
	}
	inUse.DefaultRoutes = slices.DeleteFunc(routes, func(route spec.Route) bool { return route.Destination.Bits() != 0 })
	return inUse, nil
}

func (r *router) resolveScopeMarks(router *neutron.Router) (map[neutron.ID]uint32, error) {
	scopes := plan.Scopes(router)
	if len(scopes) == 0 {
		return nil, nil
	}
	marks := r.scopeMarks
	assign := func(scope neutron.ID, mark uint32) {
		if scope != "" && marks[scope] == 0 && mark > plan.NoScopeMark && !slices.Contains(slices.Collect(maps.Values(marks)), mark) {
			marks[scope] = mark
		}
	}
	if marks == nil {
		marks = map[neutron.ID]uint32{}
		for _, namespace := range []spec.Namespace{plan.RouterNamespace(r.id), plan.SNATNamespace(r.id)} {
			ipv4, ipv6, err := netutil.ScopeMarks(namespace, plan.ChainPrefix)
			if err != nil {
				return nil, err
			}
			for device, port := range plan.ScopedPorts(router) {
				assign(port.AddressScopes.IPv4, ipv4[device])
				assign(port.AddressScopes.IPv6, ipv6[device])
			}
		}
	}
	// A scope that left keeps its mark, which its connections may still carry.
	for _, scope := range scopes {
		for mark := plan.NoScopeMark; marks[scope] == 0; mark += plan.ScopeMarkStep {
			if mark == 0 {
				return nil, errors.New("the router has run out of marks")
			}
			assign(scope, mark)
		}
	}
	r.scopeMarks = marks
	return marks, nil
}

func (a *Agent) resolveUplink(r *router, fetched *answer) (uplink *plan.FIPLink, err error) {
	uplink = &plan.FIPLink{Port: fetched.externalPort, Priorities: map[netip.Addr]uint32{}}
	local := plan.LocalFloatingIPs(fetched.router, a.options.HostName)
	var inUse plan.FIPLink
	if r.uplink != nil {
		inUse = *r.uplink
	} else if inUse, err = observeUplink(r.id, fetched.externalPort.NetworkID, local); err != nil {
		return nil, err
	}
	uplink.RFPMAC, uplink.FPRMAC = inUse.RFPMAC, inUse.FPRMAC
	if uplink.Subnet, err = a.uplinks.Get(r.id, inUse.Subnet); err != nil {
		return nil, err
	}
	for _, floating := range local {
		if uplink.Priorities[floating.Address], err = a.priorities.Get(floating.Address, inUse.Priorities[floating.Address]); err != nil {
			return nil, err
		}
	}
	return uplink, nil
}

// observeUplink gives a veth that does not exist yet MACs of its own.
func observeUplink(router, network neutron.ID, local []neutron.FloatingIP) (plan.FIPLink, error) {
	inUse := plan.FIPLink{
		RFPMAC: derivedMAC(plan.RFPDevice(router)), FPRMAC: derivedMAC(plan.FPRDevice(router)),
		Priorities: map[netip.Addr]uint32{},
	}
	inner, err := netutil.Observe(plan.RouterNamespace(router))
	near, exists := observedLink(inner, plan.RFPDevice(router))
	if !exists {
		return inUse, unlessMissing(err)
	}
	outer, err := netutil.Observe(plan.FIPNamespace(network))
	if far, exists := observedLink(outer, plan.FPRDevice(router)); exists {
		inUse.RFPMAC, inUse.FPRMAC = near.MAC, far.MAC
	}
	for _, address := range near.Addresses {
		if address.Bits() == 31 && plan.FIPLinkRange.Contains(address.Addr()) {
			inUse.Subnet = address.Masked()
		}
	}
	bySource := map[netip.Prefix]uint32{}
	for _, rule := range inner.Rules {
		if rule.Table == plan.FIPTable {
			bySource[rule.Source] = rule.Priority
		}
	}
	for _, floating := range local {
		inUse.Priorities[floating.Address] = bySource[plan.Single(floating.FixedAddress)]
	}
	return inUse, unlessMissing(err)
}

func derivedMAC(device string) [6]byte {
	sum := sha256.Sum256([]byte(device))
	const locallyAdministered = 0x02
	return [6]byte{locallyAdministered, sum[0], sum[1], sum[2], sum[3], sum[4]}
}

func observedLink(observed netutil.Observed, name string) (netutil.ObservedLink, bool) {
	for _, link := range observed.Links {
		if link.Name == name {
			return link, true
		}
	}
	return netutil.ObservedLink{}, false
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// saveAllocations writes the files that a stock agent would need after a hand-back. It releases only what no router
// may claim, so nothing while one is still unplanned.
func (a *Agent) saveAllocations() error {
	routers, floatingIPs, unplanned := a.allocationsInUse()
	return errors.Join(
		a.uplinks.Keep(func(id neutron.ID) bool { return unplanned || routers[id] }),
		a.priorities.Keep(func(address netip.Addr) bool { return unplanned || floatingIPs[address] }))
}

func (a *Agent) allocationsInUse() (routers map[neutron.ID]bool, floatingIPs map[netip.Addr]bool, unplanned bool) {
	routers, floatingIPs = map[neutron.ID]bool{}, map[netip.Addr]bool{}
	a.mutex.Lock()
	defer a.mutex.Unlock()
	for id, r := range a.routers {
		unplanned = unplanned || r.answer == nil
		if r.wanted() != nil && r.answer.externalPort != nil {
			routers[id] = true
			for _, floating := range r.wanted().FloatingIPs {
				floatingIPs[floating.Address] = true
			}
		}
	}
	return routers, floatingIPs, unplanned
}
