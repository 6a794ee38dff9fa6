package rpc

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"netagent/pkg/neutron"
)

type wirePort struct {
	neutron.Port
	TenantID            string                         `json:"tenant_id"`
	ExtraDHCPOptions    lenient[neutron.DHCPOption]    `json:"extra_dhcp_opts"`
	DNSAssignments      lenient[neutron.DNSAssignment] `json:"dns_assignment"`
	AllowedAddressPairs lenient[neutron.AddressPair]   `json:"allowed_address_pairs"`
}

func checkDHCPOption(o neutron.DHCPOption) error {
	if o.Name == "" {
		return errors.New("an option has no name")
	}
	if o.IPVersion != 0 && o.IPVersion != 4 && o.IPVersion != 6 {
		return fmt.Errorf("option %.64q is for IP version %d", o.Name, o.IPVersion)
	}
	return nil
}

func checkMAC(m neutron.MAC) error {
	if m == (neutron.MAC{}) {
		return errors.New("the MAC address is missing")
	}
	return nil
}

func checkDNSAssignment(a neutron.DNSAssignment) error { return checkAddress(a.Address) }

func checkAddressPair(p neutron.AddressPair) error { return checkAddress(p.Prefix.Addr()) }

func (d *decoder) convertPort(wire *wirePort) (neutron.Port, error) {
	p := wire.Port
	err := cmp.Or(checkIDs(p.ID, p.NetworkID), checkMAC(p.MAC))
	for _, fixed := range p.FixedIPs {
		err = cmp.Or(err, checkIDs(fixed.SubnetID), checkAddress(fixed.Address))
	}
	if err != nil {
		return neutron.Port{}, err
	}
	p.ProjectID = cmp.Or(p.ProjectID, wire.TenantID)
	p.ExtraDHCPOptions = wire.ExtraDHCPOptions.keep(d, "port", p.ID, "extra_dhcp_opts", checkDHCPOption)
	p.DNSAssignments = wire.DNSAssignments.keep(d, "port", p.ID, "dns_assignment", checkDNSAssignment)
	p.AllowedAddressPairs = wire.AllowedAddressPairs.keep(d, "port", p.ID, "allowed_address_pairs", checkAddressPair)
	for i := range p.ExtraDHCPOptions {
		p.ExtraDHCPOptions[i].IPVersion = cmp.Or(p.ExtraDHCPOptions[i].IPVersion, 4)
	}
	for i := range p.AllowedAddressPairs {
		p.AllowedAddressPairs[i].MAC = cmp.Or(p.AllowedAddressPairs[i].MAC, p.MAC)
	}
	return p, nil
}

func (d *decoder) port(s stream) (port neutron.Port, err error) {
	var wire wirePort
	err = s.Decode(&wire)
	if err == nil {
		port, err = d.convertPort(&wire)
	}
	if err != nil {
		return neutron.Port{}, within("port "+cmp.Or(string(wire.ID), "without an id"), err)
	}
	return port, nil
}

// ports reads a list of ports, and hands the faults of those that it leaves out to skip.
func (d *decoder) ports(s stream, skip func(error)) ([]neutron.Port, error) {
	ports, shared := []neutron.Port{}, make(sharedStrings)
	err := s.each('[', func() error {
		if port, err := d.port(s); err != nil {
			skip(err)
		} else {
			shared.apply(&port)
			ports = append(ports, port)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	// The agent keeps this slice, so it should have no spare room.
	return slices.Clone(ports), nil
}

// sharedStrings lets the ports of a network share the texts that most of them have in common.
type sharedStrings map[string]string

func (s sharedStrings) apply(p *neutron.Port) {
	for _, text := range []*string{(*string)(&p.NetworkID), &p.ProjectID, &p.DeviceOwner, &p.Status, &p.BindingHost} {
		s.share(text)
	}
	for i := range p.FixedIPs {
		s.share((*string)(&p.FixedIPs[i].SubnetID))
	}
}

func (s sharedStrings) share(text *string) {
	if first, seen := s[*text]; seen {
		*text = first
	} else {
		s[*text] = *text
	}
}
