package server

import (
	"context"
	"slices"

	"netagent/pkg/guest"
	"netagent/pkg/guest/dhcp"
	"netagent/pkg/guest/dns"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

// network is DHCP on one device and, unless that is a distributed router's, DNS.
type network struct {
	dhcp *dhcp.Server
	dns  *dns.Server
	// told is what DHCP was last told.
	told   dhcp.Endpoint
	agents *agents
	// claims is nil until the network has a dynamic pool.
	claims *claims
}

func (p *protocols) startNetwork(change link.Change, sockets []socket.Bound) (_ service, err error) {
	isDNS := func(bound socket.Bound) bool { return bound.Kind == socket.UDP || bound.Kind == socket.TCP }
	dnsSockets := slices.DeleteFunc(slices.Clone(sockets), func(bound socket.Bound) bool { return !isDNS(bound) })
	key, shared := change.Key, p.dhcp
	if key.Service == guest.DistributedDHCP {
		shared = p.distributed
	}
	n := &network{agents: p.agents}
	n.take(change)
	n.dhcp, err = shared.Start(n.told, slices.DeleteFunc(sockets, isDNS))
	if err != nil {
		socket.Close(dnsSockets...)
		return nil, err
	}
	if len(dnsSockets) == 0 {
		return n, nil
	}
	n.dns, err = p.dns.Start(n.resolver(change), dnsSockets, func(ctx context.Context, spare socket.Spare, count int) ([]int, error) {
		files, err := ask(ctx, p.agents, link.Spares, link.SparesWanted{Key: key, Spare: spare, Count: count})
		return files.FDs, err
	})
	if err != nil {
		n.dhcp.Close()
	}
	return n, err
}

func (n *network) take(change link.Change) {
	n.told = dhcp.Endpoint{Device: change.Device, Network: modelOf(change, n.told.Network), Unconfirmed: change.Unconfirmed}
	if slices.ContainsFunc(n.told.Network.Subnets, func(s model.Subnet) bool { return s.DynamicPool }) {
		if n.claims == nil {
			n.claims = newClaims(n.agents, change.Key)
		}
		n.told.Claimed = n.claims.add
	}
	if change.Service == guest.DistributedDHCP {
		local := map[neutron.MAC]bool{}
		for _, mac := range change.Network.LocalMACs {
			local[mac] = true
		}
		n.told.Gateways = change.Network.Addresses
		n.told.Answers = func(mac neutron.MAC) bool { return local[mac] }
	}
}

func modelOf(change link.Change, before *model.Network) *model.Network {
	given := change.Network
	if !change.Patch {
		whole := given.Network
		whole.Ports = make([]neutron.Port, len(change.Ports))
		for i, port := range change.Ports {
			whole.Ports[i] = *port
		}
		return model.New(whole, given.Own, given.Settings)
	}
	// The DHCP port changes along with its device.
	patched := before
	for _, port := range change.Ports {
		if port.ID != given.Own.ID {
			patched = patched.WithPort(*port)
		}
	}
	for _, id := range change.Removed {
		if id != given.Own.ID {
			patched = patched.WithoutPort(id)
		}
	}
	return patched
}

func (n *network) resolver(change link.Change) dns.Endpoint {
	return dns.Endpoint{Addresses: change.Network.Addresses, Names: n.told.Network}
}

func (n *network) update(change link.Change) error {
	n.take(change)
	n.dhcp.Update(n.told)
	if n.dns != nil {
		n.dns.Update(n.resolver(change))
	}
	return nil
}

// doubt keeps DHCP from telling a guest to give up an address, which Neutron may have given it meanwhile.
func (n *network) doubt() {
	n.told.Unconfirmed = true
	n.dhcp.Update(n.told)
}

func (n *network) stop(ending link.Ending) <-chan struct{} {
	n.dhcp.Close()
	if n.claims != nil {
		n.claims.end()
	}
	if n.dns == nil {
		return nil
	}
	return finishOrClose(n.dns, ending)
}
