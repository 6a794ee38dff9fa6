package standalone

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	"netagent/pkg/netutil/bridges"
	"netagent/pkg/neutron"
)

// maxMoves bounds the search for a free address, on a LAN where something answers for all of them.
const maxMoves = 64

// heldAddress is one that another machine has.
type heldAddress struct {
	network neutron.ID
	address netip.Addr
}

// claim is an address that a topology takes on a network which it shares with others.
type claim struct {
	bridges.Claim
	network neutron.ID
	chosen  bool
}

// buildAroundHeld chooses no address that another machine holds. One that the file names is left unused instead.
func (s *Server) buildAroundHeld(text []byte, around surroundings) (*topology, *Error) {
	built, fault := build(text, around)
	if fault != nil || s.options.Claims == nil {
		return built, fault
	}
	around.include = includeFrom(built.included)
	around.held = map[heldAddress]bool{}
	for moves := 0; ; moves++ {
		claims := built.claims(around.former)
		asked := make([]bridges.Claim, len(claims))
		for i, c := range claims {
			asked[i] = c.Claim
		}
		verdicts := s.options.Claims.Vet(context.Background(), asked)
		refused := map[heldAddress]bool{}
		movable := false
		for _, c := range claims {
			if verdict := verdicts[c.Claim]; verdict != bridges.Free {
				refused[heldAddress{c.network, c.Address}] = true
			}
			if verdicts[c.Claim] == bridges.Held && c.chosen {
				around.held[heldAddress{c.network, c.Address}] = true
				movable = true
			}
		}
		if movable && moves < maxMoves {
			// The only fault that it can have is a pool with no address left.
			if next, fault := build(text, around); fault == nil {
				built = next
				continue
			}
		}
		s.options.Claims.Retain(slices.DeleteFunc(asked, func(c bridges.Claim) bool { return c.Guest != [6]byte{} && verdicts[c] != bridges.Held }))
		built.withhold(refused)
		return built, nil
	}
}

// claims lists the addresses that routers and DHCP are to take on external networks, and those that are chosen there
// for guests for the first time.
func (t *topology) claims(former choices) (claims []claim) {
	inUse := map[heldAddress]bool{}
	for _, r := range t.routers {
		for _, p := range r.Ports() {
			for _, fixed := range p.FixedIPs {
				inUse[heldAddress{p.NetworkID, fixed.Address}] = true
			}
		}
		for _, floating := range slices.Concat(r.FloatingIPs, r.PortForwardingIPs) {
			inUse[heldAddress{r.GatewayPort.NetworkID, floating.Address}] = true
		}
	}
	recorded := map[netip.Addr]bool{}
	for address := range maps.Values(former) {
		recorded[address] = true
	}
	for _, network := range t.wiring {
		if !network.Host.External || network.Host.Uplink != nil {
			continue
		}
		for _, p := range network.Ports {
			for i, address := range p.Addresses {
				c := claim{bridges.Claim{Bridge: network.Bridge, Named: network.Host.Named, Address: address}, network.ID, slices.Contains(p.chosen, i)}
				switch p.Owner {
				case neutron.OwnerDHCP:
					if t.networks[network.ID].AdminStateUp {
						claims = append(claims, c)
					}
				case neutron.OwnerRouterGateway, neutron.OwnerRouterInterface, neutron.OwnerFloatingIP:
					if inUse[heldAddress{network.ID, address}] {
						claims = append(claims, c)
					}
				default:
					c.Guest = p.MAC
					if c.chosen && !recorded[address] {
						claims = append(claims, c)
					}
				}
			}
		}
	}
	return claims
}

// withhold takes addresses from the routers and the DHCP ports, with all that depends on them.
func (t *topology) withhold(refused map[heldAddress]bool) {
	if len(refused) == 0 {
		return
	}
	on := func(network neutron.ID) func(neutron.FixedIP) bool {
		return func(fixed neutron.FixedIP) bool { return refused[heldAddress{network, fixed.Address}] }
	}
	for _, r := range t.routers {
		r.Interfaces = slices.DeleteFunc(r.Interfaces, func(p neutron.RouterPort) bool { return slices.ContainsFunc(p.FixedIPs, on(p.NetworkID)) })
		gateway := r.GatewayPort
		if gateway == nil {
			continue
		}
		gateway.FixedIPs = slices.DeleteFunc(gateway.FixedIPs, on(gateway.NetworkID))
		gateway.Subnets = slices.DeleteFunc(gateway.Subnets, func(s neutron.Subnet) bool {
			return !slices.ContainsFunc(gateway.FixedIPs, func(fixed neutron.FixedIP) bool { return fixed.SubnetID == s.ID })
		})
		hasIPv4 := slices.ContainsFunc(gateway.FixedIPs, func(fixed neutron.FixedIP) bool { return fixed.Address.Is4() })
		unusable := func(floating neutron.FloatingIP) bool {
			return !hasIPv4 || refused[heldAddress{gateway.NetworkID, floating.Address}]
		}
		r.FloatingIPs = slices.DeleteFunc(r.FloatingIPs, unusable)
		r.PortForwardingIPs = slices.DeleteFunc(r.PortForwardingIPs, unusable)
		if len(gateway.FixedIPs) == 0 {
			r.GatewayPort = nil
		}
	}
	for id, network := range t.networks {
		at := slices.IndexFunc(network.Ports, isDHCPPort)
		if at < 0 {
			continue
		}
		dhcp := &network.Ports[at]
		for i, s := range network.Subnets {
			if slices.ContainsFunc(dhcp.FixedIPs, func(fixed neutron.FixedIP) bool { return fixed.SubnetID == s.ID && on(id)(fixed) }) {
				network.Subnets[i].EnableDHCP = false
			}
		}
		dhcp.FixedIPs = slices.DeleteFunc(slices.Clone(dhcp.FixedIPs), on(id))
	}
}
