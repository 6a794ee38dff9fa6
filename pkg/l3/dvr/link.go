package dvr

import (
	"crypto/sha256"
	"net/netip"
	"slices"

	"netagent/internal/addr"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// numberLink takes the numbers that live traffic depends on from the kernel first, then from the files, and only
// then makes new ones.
func (r *Router) numberLink(router *neutron.Router, agentGateway *neutron.RouterPort) (link *plan.FIPLink, err error) {
	local := plan.LocalFloatingIPs(router, r.node.HostName)
	inUse := r.link
	if inUse == nil {
		inUse, err = r.observeLink(agentGateway.NetworkID, local)
		if err != nil {
			return nil, err
		}
	}
	link = &plan.FIPLink{Port: agentGateway, RFPMAC: inUse.RFPMAC, FPRMAC: inUse.FPRMAC, Priorities: make(map[netip.Addr]uint32, len(local))}
	link.Subnet, err = r.node.linkSubnets.Get(r.id, inUse.Subnet)
	if err != nil {
		return nil, err
	}
	for _, floating := range local {
		link.Priorities[floating.Address], err = r.node.priorities.Get(floating.Address, inUse.Priorities[floating.Address])
		if err != nil {
			return nil, err
		}
	}
	return link, nil
}

// observeLink gives a veth that does not exist yet MACs of its own.
func (r *Router) observeLink(network neutron.ID, local []neutron.FloatingIP) (*plan.FIPLink, error) {
	inUse := &plan.FIPLink{
		RFPMAC: derivedMAC(plan.RFPDevice(r.id)), FPRMAC: derivedMAC(plan.FPRDevice(r.id)),
		Priorities: map[netip.Addr]uint32{},
	}
	routerNS, err := netutil.Observe(plan.RouterNamespace(r.id))
	rfp, exists := routerNS.Link(plan.RFPDevice(r.id))
	if !exists {
		return inUse, namespace.IgnoreMissing(err)
	}
	fprMAC, err := netutil.LinkMAC(plan.FIPNamespace(network), plan.FPRDevice(r.id))
	if fprMAC != [6]byte{} {
		inUse.RFPMAC, inUse.FPRMAC = rfp.MAC, fprMAC
	}
	for _, address := range rfp.Addresses {
		if address.Bits() == 31 && plan.FIPLinkRange.Contains(address.Addr()) {
			inUse.Subnet = address.Masked()
		}
	}
	bySource := map[netip.Prefix]uint32{}
	for _, rule := range routerNS.Rules {
		if rule.Table == plan.FIPTable {
			bySource[rule.Source] = rule.Priority
		}
	}
	for _, floating := range local {
		inUse.Priorities[floating.Address] = bySource[addr.Single(floating.FixedAddress)]
	}
	return inUse, namespace.IgnoreMissing(err)
}

func derivedMAC(device string) [6]byte {
	sum := sha256.Sum256([]byte(device))
	const locallyAdministered = 0x02
	return [6]byte{locallyAdministered, sum[0], sum[1], sum[2], sum[3], sum[4]}
}

// ObserveRoutes reads the router's routes in the namespace of an external network.
func (r *Router) ObserveRoutes(network neutron.ID) ([]spec.Route, error) {
	share, err := r.node.fipNamespace(network).standingShare(plan.FPRDevice(r.id))
	if share == nil {
		return nil, err
	}
	return slices.Clone(share.Routes), nil
}
