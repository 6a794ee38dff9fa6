package rpc

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"netagent/pkg/neutron"
)

// networks fails as a whole over a network without an id, since leaving that out would have it deleted.
func (d *decoder) networks(text json.RawMessage) (neutron.Batch[neutron.Network], error) {
	var batch neutron.Batch[neutron.Network]
	s := newStream(text)
	err := s.each('[', func() error {
		network, err := d.network(s)
		switch {
		case err == nil:
			batch.Items = append(batch.Items, network)
		case network.ID != "":
			reject(&batch, network.ID, err)
		default:
			return within("a network that cannot be named", err)
		}
		return nil
	})
	if err != nil {
		return neutron.Batch[neutron.Network]{}, err
	}
	return batch, nil
}

// network returns at least the id with an error, if that is readable.
func (d *decoder) network(s stream) (neutron.Network, error) {
	var (
		n               neutron.Network
		tenant          string
		up              *bool
		local, nonLocal []wireSubnet
		fault           error
		portFaults      []error
	)
	fields := map[string]any{
		"id": &n.ID, "project_id": &n.ProjectID, "tenant_id": &tenant, "admin_state_up": &up, "mtu": &n.MTU,
		"subnets": &local, "non_local_subnets": &nonLocal, "segments": &n.Segments,
	}
	err := s.each('{', func() error {
		token, err := s.Token()
		if err != nil {
			return err
		}
		key, _ := token.(string)
		if key == "ports" {
			n.Ports, err = d.ports(s, func(err error) { portFaults = append(portFaults, err) })
		} else if field, wanted := fields[key]; wanted {
			err = s.Decode(field)
		} else {
			err = s.Decode(new(json.RawMessage))
		}
		fault = cmp.Or(fault, within(key, err))
		return nil
	})
	err = cmp.Or(err, fault, checkIDs(n.ID), checkMTU(n.MTU))
	if err == nil && (up == nil || local == nil || n.Ports == nil) {
		err = errors.New("admin_state_up, subnets or ports is missing")
	}
	if err == nil {
		n.Subnets, err = d.subnets(local)
	}
	if err == nil && len(nonLocal) > 0 {
		n.NonLocalSubnets, err = d.subnets(nonLocal)
	}
	for _, segment := range n.Segments {
		err = cmp.Or(err, checkSegment(segment))
	}
	if err != nil {
		return neutron.Network{ID: n.ID}, err
	}
	n.ProjectID, n.AdminStateUp = cmp.Or(n.ProjectID, tenant), *up
	subnets := slices.Concat(n.Subnets, n.NonLocalSubnets)
	n.Ports = slices.DeleteFunc(n.Ports, func(port neutron.Port) bool {
		err := checkPort(&port, n.ID, subnets)
		if err != nil {
			portFaults = append(portFaults, within("port "+string(port.ID), err))
		}
		return err != nil
	})
	for _, fault := range portFaults {
		d.skip(within("network "+string(n.ID), fault))
	}
	return n, nil
}

func checkSegment(s neutron.Segment) error {
	if s.SegmentationID < 0 {
		return fmt.Errorf("the segmentation id %d is negative", s.SegmentationID)
	}
	return within("segments", checkIDs(s.ID))
}

// checkPort lets an unknown subnet pass: the server reads a network's subnets and ports at different moments.
func checkPort(p *neutron.Port, network neutron.ID, subnets []neutron.Subnet) error {
	if p.NetworkID != network {
		return fmt.Errorf("it belongs to network %s", p.NetworkID)
	}
	for _, fixed := range p.FixedIPs {
		if subnet := findSubnet(subnets, fixed.SubnetID); subnet != nil {
			if err := checkFamily(fixed.Address, subnet.CIDR); err != nil {
				return err
			}
		}
	}
	return nil
}

func findSubnet(subnets []neutron.Subnet, id neutron.ID) *neutron.Subnet {
	for i := range subnets {
		if subnets[i].ID == id {
			return &subnets[i]
		}
	}
	return nil
}

type wireSubnet struct {
	neutron.Subnet
	DNSNameservers lenient[netip.Addr]    `json:"dns_nameservers"`
	HostRoutes     lenient[neutron.Route] `json:"host_routes"`
}

func checkRoute(r neutron.Route) error {
	return cmp.Or(checkAddress(r.Destination.Addr()), checkFamily(r.NextHop, r.Destination))
}

func masked(routes []neutron.Route) []neutron.Route {
	for i := range routes {
		routes[i].Destination = routes[i].Destination.Masked()
	}
	return routes
}

func checkIPv6Mode(m neutron.IPv6Mode) error {
	if !slices.Contains([]neutron.IPv6Mode{"", neutron.SLAAC, neutron.DHCPv6Stateless, neutron.DHCPv6Stateful}, m) {
		return fmt.Errorf("unknown IPv6 mode %.64q", m)
	}
	return nil
}

func (d *decoder) subnets(wires []wireSubnet) ([]neutron.Subnet, error) {
	subnets := make([]neutron.Subnet, 0, len(wires))
	for _, wire := range wires {
		s := wire.Subnet
		err := cmp.Or(checkIDs(s.ID), checkAddress(s.CIDR.Addr()), checkIPv6Mode(s.IPv6RAMode), checkIPv6Mode(s.IPv6AddressMode))
		if err == nil && s.GatewayIP.IsValid() {
			err = checkFamily(s.GatewayIP, s.CIDR)
		}
		if err != nil {
			return nil, within("subnet "+string(s.ID), err)
		}
		s.CIDR = s.CIDR.Masked()
		fits := func(field string, address netip.Addr) bool {
			err := checkFamily(address, s.CIDR)
			if err != nil {
				d.skip(fmt.Errorf("subnet %s: %s: %w", s.ID, field, err))
			}
			return err == nil
		}
		for _, server := range wire.DNSNameservers.keep(d, "subnet", s.ID, "dns_nameservers", checkAddress) {
			if fits("dns_nameservers", server) {
				s.DNSNameservers = append(s.DNSNameservers, server)
			}
		}
		for _, route := range masked(wire.HostRoutes.keep(d, "subnet", s.ID, "host_routes", checkRoute)) {
			if fits("host_routes", route.NextHop) {
				s.HostRoutes = append(s.HostRoutes, route)
			}
		}
		subnets = append(subnets, s)
	}
	return subnets, nil
}
