package vpnaas

import (
	"fmt"
	"net/netip"
	"slices"

	"netagent/pkg/l3/ext/vpnaas/strongswan"
	"netagent/pkg/neutron"
)

// maxPairs bounds one connection's rules, and with IKEv1 its SAs.
const maxPairs = 1000

// connection is a site connection whose AdminStateUp and Fault also tell of its service and its router.
type connection struct{ neutron.SiteConnection }

// pair is a local subnet and a peer's. An invalid local one stands for every source.
type pair struct{ local, peer netip.Prefix }

func (v *routerVPN) connections(router *neutron.Router) (all []connection) {
	if v == nil {
		return nil
	}
	for _, service := range v.services {
		for _, c := range service.Connections {
			c.AdminStateUp = c.AdminStateUp && service.AdminStateUp
			if c.Fault == "" {
				c.Fault = faultOf(c, router)
			}
			all = append(all, connection{c})
		}
	}
	return all
}

func faultOf(c neutron.SiteConnection, router *neutron.Router) string {
	isLocal := func(fixed neutron.FixedIP) bool { return fixed.Address == c.LocalAddress }
	switch err := strongswan.Check(c); {
	case err != nil:
		return err.Error()
	case len(c.LocalCIDRs)*len(c.PeerCIDRs) > maxPairs:
		return fmt.Sprintf("it joins more than %d pairs of subnets", maxPairs)
	case router.GatewayPort == nil || !slices.ContainsFunc(router.GatewayPort.FixedIPs, isLocal):
		return fmt.Sprintf("the router's gateway does not have the service's address %s", c.LocalAddress)
	}
	return ""
}

func (c connection) enabled() bool { return c.AdminStateUp && c.Fault == "" }

// pairs covers the peer's subnets also if the local ones are unreadable or too many.
func (c connection) pairs() (pairs []pair) {
	for _, peer := range c.PeerCIDRs {
		if len(c.LocalCIDRs) == 0 || len(c.LocalCIDRs)*len(c.PeerCIDRs) > maxPairs {
			pairs = append(pairs, pair{peer: peer})
			continue
		}
		for _, local := range c.LocalCIDRs {
			if local.Addr().Is4() == peer.Addr().Is4() {
				pairs = append(pairs, pair{local, peer})
			}
		}
	}
	return pairs
}

func (p pair) joins(local, peer netip.Addr) bool {
	return (!p.local.IsValid() || p.local.Contains(local)) && p.peer.Contains(peer)
}
