package neutron

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
)

// networks fails as a whole over a network without an id, since leaving that out would have it deleted.
func (d *decoder) networks(text json.RawMessage) (Batch[Network], error) {
	var batch Batch[Network]
	s := newStream(text)
	err := s.each('[', func() error {
		network, err := d.network(s)
		switch {
		case err == nil:
			batch.Items = append(batch.Items, network)
		case network.ID != "":
			batch.reject(network.ID, err)
		default:
			return within("a network that cannot be named", err)
		}
		return nil
	})
	if err != nil {
		return Batch[Network]{}, err
	}
	return batch, nil
}

// network returns at least the id with an error, if that is readable.
func (d *decoder) network(s stream) (Network, error) {
	var (
		n               Network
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
		err = cmp.Or(err, segment.check())
	}
	if err != nil {
		return Network{ID: n.ID}, err
	}
	n.ProjectID, n.AdminStateUp = cmp.Or(n.ProjectID, tenant), *up
	subnets := slices.Concat(n.Subnets, n.NonLocalSubnets)
	n.Ports = slices.DeleteFunc(n.Ports, func(port Port) bool {
		err := port.checkAgainst(n.ID, subnets)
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

func (s Segment) check() error {
	if s.SegmentationID < 0 {
		return fmt.Errorf("the segmentation id %d is negative", s.SegmentationID)
	}
	return within("segments", checkIDs(s.ID))
}

// checkAgainst lets an unknown subnet pass: the server reads a network's subnets and ports at different moments.
func (p *Port) checkAgainst(network ID, subnets []Subnet) error {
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

func findSubnet(subnets []Subnet, id ID) *Subnet {
	for i := range subnets {
		if subnets[i].ID == id {
			return &subnets[i]
		}
	}
	return nil
}

type wireSubnet struct {
	Subnet
	DNSNameservers lenient[nameserver] `json:"dns_nameservers"`
	HostRoutes     lenient[Route]      `json:"host_routes"`
}

type nameserver struct{ netip.Addr }

func (n nameserver) check() error { return checkAddress(n.Addr) }

func (r Route) check() error {
	return cmp.Or(checkAddress(r.Destination.Addr()), checkFamily(r.NextHop, r.Destination))
}

func masked(routes []Route) []Route {
	for i := range routes {
		routes[i].Destination = routes[i].Destination.Masked()
	}
	return routes
}

func (m IPv6Mode) check() error {
	if !slices.Contains([]IPv6Mode{"", SLAAC, DHCPv6Stateless, DHCPv6Stateful}, m) {
		return fmt.Errorf("unknown IPv6 mode %.64q", m)
	}
	return nil
}

func (d *decoder) subnets(wires []wireSubnet) ([]Subnet, error) {
	subnets := make([]Subnet, 0, len(wires))
	for _, wire := range wires {
		s := wire.Subnet
		err := cmp.Or(checkIDs(s.ID), checkAddress(s.CIDR.Addr()), s.IPv6RAMode.check(), s.IPv6AddressMode.check())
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
		for _, server := range wire.DNSNameservers.keep(d, "subnet", s.ID, "dns_nameservers") {
			if fits("dns_nameservers", server.Addr) {
				s.DNSNameservers = append(s.DNSNameservers, server.Addr)
			}
		}
		for _, route := range masked(wire.HostRoutes.keep(d, "subnet", s.ID, "host_routes")) {
			if fits("host_routes", route.NextHop) {
				s.HostRoutes = append(s.HostRoutes, route)
			}
		}
		subnets = append(subnets, s)
	}
	return subnets, nil
}
