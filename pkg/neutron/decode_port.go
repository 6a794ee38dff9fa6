package neutron

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

type wirePort struct {
	Port
	TenantID            string                 `json:"tenant_id"`
	ExtraDHCPOptions    lenient[DHCPOption]    `json:"extra_dhcp_opts"`
	DNSAssignments      lenient[DNSAssignment] `json:"dns_assignment"`
	AllowedAddressPairs lenient[AddressPair]   `json:"allowed_address_pairs"`
}

func (o DHCPOption) check() error {
	if o.Name == "" {
		return errors.New("an option has no name")
	}
	if o.IPVersion != 0 && o.IPVersion != 4 && o.IPVersion != 6 {
		return fmt.Errorf("option %.64q is for IP version %d", o.Name, o.IPVersion)
	}
	return nil
}

func (m MAC) check() error {
	if m == (MAC{}) {
		return errors.New("the MAC address is missing")
	}
	return nil
}

func (a DNSAssignment) check() error { return checkAddress(a.Address) }

func (p AddressPair) check() error { return checkAddress(p.Prefix.Addr()) }

// UnmarshalJSON implements json.Unmarshaler.
func (p *AddressPair) UnmarshalJSON(text []byte) error {
	var wire struct {
		Address string `json:"ip_address"`
		MAC     MAC    `json:"mac_address"`
	}
	if err := json.Unmarshal(text, &wire); err != nil {
		return err
	}
	*p = AddressPair{MAC: wire.MAC}
	if wire.Address == "" || strings.Contains(wire.Address, "/") {
		return p.Prefix.UnmarshalText([]byte(wire.Address))
	}
	address, err := netip.ParseAddr(wire.Address)
	p.Prefix = netip.PrefixFrom(address, address.BitLen())
	return cmp.Or(err, checkAddress(address))
}

func (d *decoder) convertPort(wire *wirePort) (Port, error) {
	p := wire.Port
	err := cmp.Or(checkIDs(p.ID, p.NetworkID), p.MAC.check())
	for _, fixed := range p.FixedIPs {
		err = cmp.Or(err, checkIDs(fixed.SubnetID), checkAddress(fixed.Address))
	}
	if err != nil {
		return Port{}, err
	}
	p.ProjectID = cmp.Or(p.ProjectID, wire.TenantID)
	p.ExtraDHCPOptions = wire.ExtraDHCPOptions.keep(d, "port", p.ID, "extra_dhcp_opts")
	p.DNSAssignments = wire.DNSAssignments.keep(d, "port", p.ID, "dns_assignment")
	p.AllowedAddressPairs = wire.AllowedAddressPairs.keep(d, "port", p.ID, "allowed_address_pairs")
	for i := range p.ExtraDHCPOptions {
		p.ExtraDHCPOptions[i].IPVersion = cmp.Or(p.ExtraDHCPOptions[i].IPVersion, 4)
	}
	for i := range p.AllowedAddressPairs {
		p.AllowedAddressPairs[i].MAC = cmp.Or(p.AllowedAddressPairs[i].MAC, p.MAC)
	}
	return p, nil
}

func (d *decoder) port(s stream) (port Port, err error) {
	var wire wirePort
	if err = s.Decode(&wire); err == nil {
		port, err = d.convertPort(&wire)
	}
	if err != nil {
		return Port{}, within("port "+cmp.Or(string(wire.ID), "without an id"), err)
	}
	return port, nil
}

// ports reads a list of ports, and hands the faults of those that it leaves out to skip.
func (d *decoder) ports(s stream, skip func(error)) ([]Port, error) {
	ports, shared := []Port{}, make(sharedStrings)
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

func (s sharedStrings) apply(p *Port) {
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
