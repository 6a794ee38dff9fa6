// Package directory finds the router, network or port that an operator has named. It looks at what the roles know, and
// asks the server only for a port that they cannot know.
package directory

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

const (
	// ServerTimeout is how long a command waits for an answer that it can do without.
	ServerTimeout = 800 * time.Millisecond
	// searchTimeout is for a name that only the server can know.
	searchTimeout = 5 * time.Second
	// abandonedTimeout ends a call that no command waits for any more.
	abandonedTimeout = time.Minute
)

// Directory may be used from any goroutine, and holds nothing between calls.
type Directory struct {
	Roles func() []inspect.Role
	Label func(neutron.ID) inspect.Label
	// Server returns nil while the server is known to be out of reach.
	Server func() neutron.DirectoryServer
}

// Snapshot is what the roles know at one moment.
type Snapshot struct {
	directory Directory
	// Routers and Networks are those that the server, or saved state, has described.
	Routers  []*neutron.Router
	Networks map[neutron.ID]inspect.Network
	// Resources have every router and network, also one that is not described.
	Resources map[neutron.ID]inspect.Resource
	// Fetched are the ports that Resolve has had from the server.
	Fetched map[neutron.ID]*neutron.Port
}

// Snapshot reads memory only.
func (d Directory) Snapshot() *Snapshot {
	s := &Snapshot{directory: d, Networks: map[neutron.ID]inspect.Network{}, Resources: map[neutron.ID]inspect.Resource{}}
	s.Fetched = map[neutron.ID]*neutron.Port{}
	for _, role := range d.Roles() {
		for _, resource := range role.Status().Resources {
			s.Resources[resource.ID] = resource
		}
		inventory := role.Inventory()
		s.Routers = append(s.Routers, inventory.Routers...)
		for _, network := range inventory.Networks {
			if _, listed := s.Networks[network.ID]; !listed {
				s.Networks[network.ID] = network
			}
		}
	}
	return s
}

// Label names a router or a network.
func (s *Snapshot) Label(id neutron.ID) inspect.Label { return s.directory.Label(id) }

// Router is nil unless the server has described it.
func (s *Snapshot) Router(id neutron.ID) *neutron.Router {
	if at := slices.IndexFunc(s.Routers, func(router *neutron.Router) bool { return router.ID == id }); at >= 0 {
		return s.Routers[at]
	}
	return nil
}

// Subnets lists each network's subnets, also for a network that only a router is on.
func (s *Snapshot) Subnets() map[neutron.ID][]neutron.Subnet {
	subnets := map[neutron.ID][]neutron.Subnet{}
	for _, router := range s.Routers {
		for _, port := range router.Ports() {
			subnets[port.NetworkID] = slices.Concat(port.Subnets, port.ExtraSubnets)
		}
	}
	for id, network := range s.Networks {
		subnets[id] = slices.Concat(network.Subnets, network.NonLocalSubnets)
	}
	return subnets
}

// Ports lists the ports that the roles know on a network.
func (s *Snapshot) Ports(network neutron.ID) []*neutron.Port {
	if described, known := s.Networks[network]; known {
		return described.ListPorts()
	}
	var ports []*neutron.Port
	for _, router := range s.Routers {
		for _, port := range router.Ports() {
			if port.NetworkID == network {
				ports = append(ports, &port.Port)
			}
		}
	}
	return ports
}

// allPorts lists each port once.
func (s *Snapshot) allPorts() (ports []*neutron.Port) {
	for _, id := range slices.Sorted(maps.Keys(s.Networks)) {
		ports = append(ports, s.Networks[id].ListPorts()...)
	}
	for _, router := range s.Routers {
		for _, port := range router.Ports() {
			if _, listed := s.Networks[port.NetworkID]; !listed {
				ports = append(ports, &port.Port)
			}
		}
	}
	return ports
}

// Guests lists every port that the roles know. It reads memory only.
func (d Directory) Guests() (guests []inspect.Target) {
	for _, port := range d.Snapshot().allPorts() {
		guests = append(guests, inspect.TargetOf(port))
	}
	return guests
}

// SearchPorts asks the server, and waits until ctx ends. The call itself goes on, since a command's hurry is no fault
// of the server's, and must not be counted as one.
func (s *Snapshot) SearchPorts(ctx context.Context, search neutron.PortFilter) ([]neutron.Port, error) {
	server := s.directory.Server()
	if server == nil {
		return nil, errors.New("the server is out of reach")
	}
	var ports []neutron.Port
	done := make(chan error, 1)
	go func() {
		calling, cancel := context.WithTimeout(context.WithoutCancel(ctx), abandonedTimeout)
		defer cancel()
		done <- panics.Catch(func() (err error) {
			ports, err = server.SearchPorts(calling, search)
			return err
		})
	}()
	select {
	case err := <-done:
		return ports, err
	case <-ctx.Done():
		return nil, neutron.ErrTimeout
	}
}

// SubnetOf returns the subnet that holds an address.
func SubnetOf(subnets []neutron.Subnet, address netip.Addr) (neutron.Subnet, bool) {
	for _, subnet := range subnets {
		if subnet.CIDR.Contains(address) {
			return subnet, true
		}
	}
	return neutron.Subnet{}, false
}
