//go:build e2e

package soak

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/floatingips"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/portforwarding"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/mtu"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/networks"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/subnets"

	"netagent/test/internal/kit"
)

// tenants changes a small cloud at random. It tracks enough to choose only operations that Neutron accepts, so that a
// seed always gives the same run. The lab's end deletes what is left.
type tenants struct {
	t        *testing.T
	random   *rand.Rand
	external string
	serial   int

	networks []*network
	routers  []*router
	ports    []*port
	floating []*floatingIP
}

type network struct {
	id, subnet, subnet6 string
	number              int
	dhcp                bool
	router              *router
}

type router struct {
	id           string
	gateway, up  bool
	routeThrough *network
}

type port struct {
	id, address string
	network     *network
}

type floatingIP struct {
	id string
	// It leads to a port either whole or, with a rule, by port forwarding.
	port *port
	rule string
}

const (
	maxNetworks = 5
	maxRouters  = 3
	maxPorts    = 12
	maxFloating = 6
)

type operation struct {
	name   string
	weight int
	run    func() error
}

func (c *tenants) usedByFloating(uses func(*port) bool) bool {
	return slices.ContainsFunc(c.floating, func(f *floatingIP) bool { return f.port != nil && uses(f.port) })
}

// step does one of the operations that are possible now, and names it.
func (c *tenants) step() string {
	possible := slices.Concat(c.networkOperations(), c.routerOperations(), c.portOperations(), c.floatingOperations())
	var lots []operation
	for _, each := range possible {
		lots = append(lots, slices.Repeat([]operation{each}, each.weight)...)
	}
	chosen := lots[c.random.IntN(len(lots))]
	c.serial++
	if err := chosen.run(); err != nil {
		c.t.Fatalf("operation %d, %s: %v", c.serial, chosen.name, err)
	}
	return chosen.name
}

// pick returns a random one of the items that fit, or nil.
func pick[T any](random *rand.Rand, items []*T, fits func(*T) bool) *T {
	fitting := slices.DeleteFunc(slices.Clone(items), func(item *T) bool { return !fits(item) })
	if len(fitting) == 0 {
		return nil
	}
	return fitting[random.IntN(len(fitting))]
}

func every[T any](*T) bool { return true }

func without[T comparable](items []T, gone T) []T {
	return slices.DeleteFunc(items, func(item T) bool { return item == gone })
}

func when(possible bool, weight int) int {
	if possible {
		return weight
	}
	return 0
}

func (c *tenants) networkOperations() []operation {
	ctx := c.t.Context()
	some := pick(c.random, c.networks, every)
	unused := pick(c.random, c.networks, func(n *network) bool {
		return n.router == nil && !slices.ContainsFunc(c.ports, func(p *port) bool { return p.network == n })
	})
	return []operation{
		{"create network", when(len(c.networks) < maxNetworks, 4), c.createNetwork},
		{"delete network", when(unused != nil, 2), func() error {
			c.networks = without(c.networks, unused)
			return networks.Delete(ctx, kit.API, unused.id).Err
		}},
		{"change MTU", when(some != nil, 1), func() error {
			options := mtu.UpdateOptsExt{UpdateOptsBuilder: networks.UpdateOpts{}, MTU: 1300 + c.random.IntN(200)}
			return networks.Update(ctx, kit.API, some.id, options).Err
		}},
		{"switch DHCP", when(some != nil, 1), func() error {
			some.dhcp = !some.dhcp
			return subnets.Update(ctx, kit.API, some.subnet, subnets.UpdateOpts{EnableDHCP: &some.dhcp}).Err
		}},
	}
}

func (c *tenants) createNetwork() error {
	made, err := networks.Create(c.t.Context(), kit.API, networks.CreateOpts{ProjectID: kit.Project}).Extract()
	if err != nil {
		return err
	}
	n := &network{id: made.ID, dhcp: true}
	for slices.ContainsFunc(c.networks, func(other *network) bool { return other.number == n.number }) {
		n.number++
	}
	c.networks = append(c.networks, n)
	adder := kit.Network{ID: n.id}
	n.subnet = adder.AddSubnet(c.t, subnets.CreateOpts{CIDR: fmt.Sprintf("10.100.%d.0/24", n.number)}).ID
	if c.random.IntN(3) == 0 {
		mode := []string{"slaac", "dhcpv6-stateful", "dhcpv6-stateless"}[c.random.IntN(3)]
		n.subnet6 = adder.AddSubnet(c.t, subnets.CreateOpts{
			CIDR: fmt.Sprintf("2001:db8:100:%d::/64", n.number), IPv6RAMode: mode, IPv6AddressMode: mode,
		}).ID
	}
	return nil
}

func (c *tenants) routerOperations() []operation {
	ctx := c.t.Context()
	some := pick(c.random, c.routers, every)
	empty := pick(c.random, c.routers, func(r *router) bool {
		return !slices.ContainsFunc(c.networks, func(n *network) bool { return n.router == r })
	})
	plain := pick(c.random, c.routers, func(r *router) bool {
		return !c.usedByFloating(func(p *port) bool { return p.network.router == r })
	})
	loose := pick(c.random, c.networks, func(n *network) bool { return n.router == nil })
	attached := pick(c.random, c.networks, func(n *network) bool { return n.router != nil })
	detachable := pick(c.random, c.networks, func(n *network) bool {
		return n.router != nil && n.router.routeThrough != n && !c.usedByFloating(func(p *port) bool { return p.network == n })
	})
	down := pick(c.random, c.routers, func(r *router) bool { return !r.up })
	setState := func(r *router, up bool) error {
		r.up = up
		return routers.Update(ctx, kit.API, r.id, routers.UpdateOpts{AdminStateUp: &up}).Err
	}
	return []operation{
		{"create router", when(len(c.routers) < maxRouters, 4), func() error {
			options := routers.CreateOpts{ProjectID: kit.Project, GatewayInfo: &routers.GatewayInfo{NetworkID: c.external}}
			made, err := routers.Create(ctx, kit.API, options).Extract()
			if err == nil {
				c.routers = append(c.routers, &router{id: made.ID, gateway: true, up: true})
			}
			return err
		}},
		{"delete router", when(empty != nil, 2), func() error {
			c.routers = without(c.routers, empty)
			return routers.Delete(ctx, kit.API, empty.id).Err
		}},
		{"switch gateway", when(plain != nil, 1), func() error {
			gateway := routers.GatewayInfo{}
			plain.gateway = !plain.gateway
			if plain.gateway {
				gateway.NetworkID = c.external
			}
			return routers.Update(ctx, kit.API, plain.id, routers.UpdateOpts{GatewayInfo: &gateway}).Err
		}},
		{"disable router", when(some != nil && down == nil, 1), func() error { return setState(some, false) }},
		{"enable router", when(down != nil, 4), func() error { return setState(down, true) }},
		{"attach network", when(some != nil && loose != nil, 5), func() error {
			loose.router = some
			return loose.eachSubnet(func(id string) error {
				return routers.AddInterface(ctx, kit.API, some.id, routers.AddInterfaceOpts{SubnetID: id}).Err
			})
		}},
		{"detach network", when(detachable != nil, 2), func() error {
			from := detachable.router
			detachable.router = nil
			return detachable.eachSubnet(func(id string) error {
				return routers.RemoveInterface(ctx, kit.API, from.id, routers.RemoveInterfaceOpts{SubnetID: id}).Err
			})
		}},
		{"switch extra route", when(attached != nil, 1), func() error {
			r, routes := attached.router, []routers.Route{}
			if r.routeThrough != nil {
				r.routeThrough = nil
			} else {
				r.routeThrough = attached
				routes = append(routes, routers.Route{DestinationCIDR: "192.0.2.0/24", NextHop: fmt.Sprintf("10.100.%d.9", attached.number)})
			}
			return routers.Update(ctx, kit.API, r.id, routers.UpdateOpts{Routes: &routes}).Err
		}},
	}
}

func (n *network) eachSubnet(do func(id string) error) error {
	if err := do(n.subnet); err != nil || n.subnet6 == "" {
		return err
	}
	return do(n.subnet6)
}

func (c *tenants) portOperations() []operation {
	home := pick(c.random, c.networks, every)
	unused := pick(c.random, c.ports, func(p *port) bool { return !c.usedByFloating(func(used *port) bool { return used == p }) })
	return []operation{
		{"create port", when(home != nil && len(c.ports) < maxPorts, 4), func() error {
			made, err := ports.Create(c.t.Context(), kit.API, kit.PortOptions(home.id, kit.Hosts()[0])).Extract()
			if err != nil {
				return err
			}
			first := slices.IndexFunc(made.FixedIPs, func(fixed ports.IP) bool { return fixed.SubnetID == home.subnet })
			c.ports = append(c.ports, &port{made.ID, made.FixedIPs[first].IPAddress, home})
			return nil
		}},
		{"delete port", when(unused != nil, 4), func() error {
			c.ports = without(c.ports, unused)
			return ports.Delete(c.t.Context(), kit.API, unused.id).Err
		}},
	}
}

func (c *tenants) floatingOperations() []operation {
	ctx := c.t.Context()
	target := pick(c.random, c.ports, func(p *port) bool {
		return p.network.router != nil && p.network.router.gateway && !c.usedByFloating(func(used *port) bool { return used == p })
	})
	whole := pick(c.random, c.floating, func(f *floatingIP) bool { return f.rule == "" })
	idle := pick(c.random, c.floating, func(f *floatingIP) bool { return f.port == nil })
	busy := pick(c.random, c.floating, func(f *floatingIP) bool { return f.port != nil })
	return []operation{
		{"create floating IP", when(target != nil && len(c.floating) < maxFloating, 8), func() error {
			options := floatingips.CreateOpts{ProjectID: kit.Project, FloatingNetworkID: c.external, PortID: target.id}
			made, err := floatingips.Create(ctx, kit.API, options).Extract()
			if err == nil {
				c.floating = append(c.floating, &floatingIP{id: made.ID, port: target})
			}
			return err
		}},
		{"delete floating IP", when(whole != nil, 2), func() error {
			c.floating = without(c.floating, whole)
			return floatingips.Delete(ctx, kit.API, whole.id).Err
		}},
		{"move floating IP", when(whole != nil && target != nil, 3), func() error {
			whole.port = target
			return floatingips.Update(ctx, kit.API, whole.id, floatingips.UpdateOpts{PortID: &target.id}).Err
		}},
		{"forward a port", when(idle != nil && target != nil, 6), func() error {
			rule, err := portforwarding.Create(ctx, kit.API, idle.id, portforwarding.CreateOpts{
				InternalPortID: target.id, InternalIPAddress: target.address, Protocol: "tcp", InternalPort: 22, ExternalPort: 2222,
			}).Extract()
			if err == nil {
				idle.port, idle.rule = target, rule.ID
			}
			return err
		}},
		{"release floating IP", when(busy != nil, 3), func() error {
			rule := busy.rule
			busy.port, busy.rule = nil, ""
			if rule != "" {
				return portforwarding.Delete(ctx, kit.API, busy.id, rule).Err
			}
			return floatingips.Update(ctx, kit.API, busy.id, floatingips.UpdateOpts{PortID: new("")}).Err
		}},
	}
}

// namespaces returns those that the host must have for these tenants.
func (c *tenants) namespaces() (names []string) {
	for _, r := range c.routers {
		if r.up {
			names = append(names, "qrouter-"+r.id)
		}
	}
	for _, n := range c.networks {
		if n.dhcp || n.subnet6 != "" {
			names = append(names, "qdhcp-"+n.id)
		}
	}
	return names
}
