package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"slices"

	"netagent/pkg/neutron"
)

const (
	// addressesPerCall bounds the ports in one answer.
	addressesPerCall = 1024
	// minPagedBits bounds the calls for one subnet, to 1,024.
	minPagedBits = 12
)

var (
	networkType = objectType{"Network", "1.1"}
	subnetType  = objectType{"Subnet", "1.1"}
)

// serviceOwners own the ports that are asked for by their owner, since their addresses may follow no rule.
var serviceOwners = []string{
	neutron.OwnerDHCP, neutron.OwnerDistributed,
	neutron.OwnerRouterInterface, neutron.OwnerHAReplicatedInterface, neutron.OwnerDistributedInterface,
}

type wireNetworkObject struct {
	ID           neutron.ID                    `json:"id"`
	ProjectID    string                        `json:"project_id"`
	AdminStateUp *bool                         `json:"admin_state_up"`
	MTU          int                           `json:"mtu"`
	Segments     []wireObject[neutron.Segment] `json:"segments"`
}

type wireSubnetObject struct {
	neutron.Subnet
	DNSNameservers []wireObject[wireNameserver] `json:"dns_nameservers"`
	HostRoutes     []wireObject[neutron.Route]  `json:"host_routes"`
}

type wireNameserver struct {
	Address netip.Addr `json:"address"`
	Order   int        `json:"order"`
}

func (w wireSubnetObject) plain() wireSubnet {
	subnet := wireSubnet{Subnet: w.Subnet}
	slices.SortStableFunc(w.DNSNameservers, func(a, b wireObject[wireNameserver]) int { return cmp.Compare(a.Data.Order, b.Data.Order) })
	for _, server := range w.DNSNameservers {
		subnet.DNSNameservers.items = append(subnet.DNSNameservers.items, server.Data.Address)
	}
	for _, route := range w.HostRoutes {
		subnet.HostRoutes.items = append(subnet.HostRoutes.items, route.Data)
	}
	return subnet
}

func (c dhcpClient) NetworkInPieces(ctx context.Context, id neutron.ID) (neutron.Network, error) {
	network, err := c.networkWithoutPorts(ctx, id)
	if err != nil {
		return neutron.Network{}, err
	}
	subnets := slices.Concat(network.Subnets, network.NonLocalSubnets)
	ports := map[neutron.ID]neutron.Port{}
	take := func(filters arguments) error {
		filters["network_id"] = []neutron.ID{id}
		result, err := c.call(ctx, pluginTopic, "get_ports", "1.0", arguments{"filters": filters})
		if err != nil {
			return inconclusive(err)
		}
		page, err := c.ports(newStream(result), c.skip)
		for _, port := range page {
			if err := checkPort(&port, id, subnets); err != nil {
				c.skip(within("port "+string(port.ID), err))
			} else {
				ports[port.ID] = port
			}
		}
		return badAnswer("get_ports", err)
	}
	for _, subnet := range subnets {
		for page := range pagesOf(subnet) {
			if err := take(arguments{"fixed_ips": page}); err != nil {
				return neutron.Network{}, err
			}
		}
	}
	if err := take(arguments{"device_owner": serviceOwners}); err != nil {
		return neutron.Network{}, err
	}
	network.Ports = slices.AppendSeq(make([]neutron.Port, 0, len(ports)), maps.Values(ports))
	return network, nil
}

// pagesOf yields fixed_ips filters that together find a subnet's guests. get_ports takes no limit and no marker.
func pagesOf(subnet neutron.Subnet) iter.Seq[arguments] {
	return func(yield func(arguments) bool) {
		switch {
		case subnet.CIDR.Addr().Is4() && subnet.CIDR.Bits() >= minPagedBits:
			for next := subnet.CIDR.Addr(); subnet.CIDR.Contains(next); {
				var page []netip.Addr
				for ; len(page) < addressesPerCall && subnet.CIDR.Contains(next); next = next.Next() {
					page = append(page, next)
				}
				if !yield(arguments{"ip_address": page}) {
					return
				}
			}
		case subnet.AutoAddressed():
			// An address has its MAC's second half after ff:fe.
			for digit := range 16 {
				if !yield(arguments{"subnet_id": []neutron.ID{subnet.ID}, "ip_address_substr": []string{fmt.Sprintf("ff:fe%x", digit)}}) {
					return
				}
			}
		default:
			yield(arguments{"subnet_id": []neutron.ID{subnet.ID}})
		}
	}
}

// networkWithoutPorts makes of the server's objects what get_network_info does.
func (c dhcpClient) networkWithoutPorts(ctx context.Context, id neutron.ID) (network neutron.Network, _ error) {
	// The subnets come first, so that a network that is deleted meanwhile does not seem to have lost only those.
	subnets, err := pullAll[wireSubnetObject](ctx, c.caller, subnetType, arguments{"network_id": id})
	if err != nil {
		return network, err
	}
	found, err := pullAll[wireNetworkObject](ctx, c.caller, networkType, arguments{"id": id})
	if err != nil {
		return network, err
	} else if len(found) == 0 {
		return network, fmt.Errorf("network %s: %w", id, neutron.ErrNotFound)
	}
	network, err = c.networkOfObjects(found[0], subnets, c.host)
	if err == nil && network.ID != id {
		err = errors.New("it holds another network")
	}
	return network, badAnswer("bulk_pull", err)
}

func (d *decoder) networkOfObjects(wire wireNetworkObject, subnets []wireSubnetObject, host string) (n neutron.Network, err error) {
	if wire.AdminStateUp == nil {
		return n, errors.New("admin_state_up is missing")
	}
	n = neutron.Network{ID: wire.ID, ProjectID: wire.ProjectID, AdminStateUp: *wire.AdminStateUp, MTU: wire.MTU}
	err = checkMTU(n.MTU)
	routed := slices.ContainsFunc(subnets, func(s wireSubnetObject) bool { return s.SegmentID != "" })
	reached := map[neutron.ID]bool{}
	if routed {
		for _, segment := range wire.Segments {
			err = cmp.Or(err, checkSegment(segment.Data))
			n.Segments = append(n.Segments, segment.Data)
			reached[segment.Data.ID] = slices.Contains(segment.Data.Hosts, host)
		}
	}
	slices.SortFunc(subnets, func(a, b wireSubnetObject) int { return cmp.Compare(a.ID, b.ID) })
	var local, nonLocal []wireSubnet
	for _, subnet := range subnets {
		if !routed || reached[subnet.SegmentID] {
			local = append(local, subnet.plain())
		} else if subnet.SegmentID != "" {
			nonLocal = append(nonLocal, subnet.plain())
		}
	}
	if err == nil {
		n.Subnets, err = d.subnets(local)
	}
	if err == nil && len(nonLocal) > 0 {
		n.NonLocalSubnets, err = d.subnets(nonLocal)
	}
	return n, err
}

// pullAll skips no object, unlike pullWhere.
func pullAll[W any](ctx context.Context, c caller, kind objectType, filter arguments) (all []W, _ error) {
	result, err := c.bulkPull(ctx, kind, filter)
	if err != nil {
		return nil, inconclusive(err)
	}
	objects, err := decodeList[wireObject[W]](result)
	for _, object := range objects {
		if object.Name != kind.name {
			err = fmt.Errorf("an object of type %.64q", object.Name)
		}
		all = append(all, object.Data)
	}
	return all, badAnswer("bulk_pull", err)
}
