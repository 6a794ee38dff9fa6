package l3

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
)

// The server schedules when it lists a host's routers, and binds a router's ports when it describes the router. So a
// dry run finds the routers by their namespaces and ports, and asks only for those whose ports would stay as they are.

var routerPortOwners = []string{
	neutron.OwnerRouterGateway, neutron.OwnerRouterInterface, neutron.OwnerHAReplicatedInterface,
	neutron.OwnerRouterHAInterface, neutron.OwnerDistributedInterface, neutron.OwnerCentralizedSNAT,
}

// idsPerSurvey bounds one query of the server's database.
const idsPerSurvey = 100

// routerPorts are all of one router's.
type routerPorts []neutron.PortBinding

func (ports routerPorts) ownedBy(owners ...string) routerPorts {
	return slices.DeleteFunc(slices.Clone(ports), func(port neutron.PortBinding) bool { return !slices.Contains(owners, port.DeviceOwner) })
}

func (ports routerPorts) highlyAvailable() bool {
	return len(ports.ownedBy(neutron.OwnerRouterHAInterface)) > 0
}

func (ports routerPorts) distributed() bool {
	return len(ports.ownedBy(neutron.OwnerDistributedInterface, neutron.OwnerCentralizedSNAT)) > 0
}

func (ports routerPorts) sharesSubnetWith(others routerPorts) bool {
	var subnets []neutron.ID
	for _, port := range others.ownedBy(neutron.OwnerDistributedInterface) {
		subnets = append(subnets, port.Subnets...)
	}
	return slices.ContainsFunc(ports.ownedBy(neutron.OwnerDistributedInterface), func(port neutron.PortBinding) bool {
		return slices.ContainsFunc(port.Subnets, func(subnet neutron.ID) bool { return slices.Contains(subnets, subnet) })
	})
}

// survey is the routers that may belong on a host.
type survey struct {
	host  string
	ports map[neutron.ID]routerPorts
	// plugged reports whether a distributed router's interface is on this host, and so has been bound to it.
	plugged func(router, port neutron.ID) bool
}

func interfacePlugged(router, port neutron.ID) bool {
	_, err := namespace.FindDevice(plan.RouterNamespace(router), port.Device("qr-"))
	return err == nil
}

func takeSurvey(ctx context.Context, server neutron.BindingServer, host string, onHost []neutron.ID) (*survey, error) {
	s := &survey{host: host, ports: map[neutron.ID]routerPorts{}, plugged: interfacePlugged}
	boundHere, err := server.PortBindings(ctx, neutron.BindingFilter{DeviceOwners: routerPortOwners, Host: host})
	if err != nil {
		return nil, err
	}
	if err := s.add(ctx, server, append(routersOwning(boundHere), onHost...)); err != nil {
		return nil, err
	}
	// The server adds the distributed routers that share a subnet with those asked for.
	var networks []neutron.ID
	for _, ports := range s.ports {
		for _, port := range ports.ownedBy(neutron.OwnerDistributedInterface) {
			networks = append(networks, port.NetworkID)
		}
	}
	var related routerPorts
	for some := range slices.Chunk(distinct(networks), idsPerSurvey) {
		found, err := server.PortBindings(ctx, neutron.BindingFilter{DeviceOwners: []string{neutron.OwnerDistributedInterface}, NetworkIDs: some})
		if err != nil {
			return nil, err
		}
		related = append(related, found...)
	}
	known := slices.Concat(slices.Collect(maps.Values(s.ports))...).ownedBy(neutron.OwnerDistributedInterface)
	related = slices.DeleteFunc(related, func(port neutron.PortBinding) bool {
		_, surveyed := s.ports[neutron.ID(port.DeviceID)]
		return surveyed || !known.sharesSubnetWith(routerPorts{port})
	})
	return s, s.add(ctx, server, routersOwning(related))
}

func distinct(ids []neutron.ID) []neutron.ID {
	return slices.Compact(slices.Sorted(slices.Values(ids)))
}

func routersOwning(ports []neutron.PortBinding) (routers []neutron.ID) {
	for _, port := range ports {
		if id, err := neutron.ParseID(port.DeviceID); err == nil {
			routers = append(routers, id)
		}
	}
	return routers
}

func (s *survey) add(ctx context.Context, server neutron.BindingServer, routers []neutron.ID) error {
	for some := range slices.Chunk(distinct(routers), idsPerSurvey) {
		ports, err := server.PortBindings(ctx, neutron.BindingFilter{DeviceOwners: routerPortOwners, DeviceIDs: some})
		if err != nil {
			return err
		}
		for _, id := range some {
			s.ports[id] = slices.DeleteFunc(slices.Clone(ports), func(port neutron.PortBinding) bool { return port.DeviceID != string(id) })
		}
	}
	return nil
}

// movedTo returns the host that has a router of which there is only one, or nothing if that may be this host.
func (s *survey) movedTo(router neutron.ID) string {
	ports := s.ports[router]
	if len(ports) == 0 || ports.highlyAvailable() || ports.distributed() ||
		slices.ContainsFunc(ports, func(port neutron.PortBinding) bool { return port.Host == "" || strings.EqualFold(port.Host, s.host) }) {
		return ""
	}
	return ports[0].Host
}

// risks says, of each router that must not be asked for, what the server could bind.
func (s *survey) risks() map[neutron.ID]string {
	own := map[neutron.ID]string{}
	for router := range s.ports {
		if port, found := s.portToBind(router); found {
			own[router] = fmt.Sprintf("asking for it could make the server bind its port %s", port)
		}
	}
	all := maps.Clone(own)
	for _, risky := range slices.Sorted(maps.Keys(own)) {
		for router, ports := range s.ports {
			if all[router] == "" && s.ports[risky].distributed() && ports.sharesSubnetWith(s.ports[risky]) {
				all[router] = fmt.Sprintf("asking for it could make the server bind a port of router %s, on a subnet that they share", risky)
			}
		}
	}
	return all
}

func (s *survey) portToBind(router neutron.ID) (neutron.ID, bool) {
	ports := s.ports[router]
	ha, distributed := ports.highlyAvailable(), ports.distributed()
	hasOwnHAPort := slices.ContainsFunc(ports.ownedBy(neutron.OwnerRouterHAInterface), func(port neutron.PortBinding) bool { return port.Host == s.host })
	for _, port := range ports {
		var stays bool
		switch {
		case port.DeviceOwner == neutron.OwnerDistributedInterface:
			stays = s.plugged(router, port.ID)
		case port.DeviceOwner == neutron.OwnerRouterHAInterface && port.Host == "":
			stays = hasOwnHAPort
		case port.DeviceOwner == neutron.OwnerRouterHAInterface:
			stays = port.Bound || !strings.EqualFold(port.Host, s.host)
		case ha:
			stays = port.Host != ""
		case distributed:
			stays = port.Bound
		default:
			stays = port.Bound && port.Host == s.host
		}
		if !stays {
			return port.ID, true
		}
	}
	return "", false
}
