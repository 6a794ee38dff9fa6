package rpc

import (
	"cmp"
	"encoding/json"
	"errors"

	"netagent/pkg/neutron"
)

// wirePortObject is a port as the server pushes it.
type wirePortObject struct {
	ID             neutron.ID                       `json:"id"`
	NetworkID      neutron.ID                       `json:"network_id"`
	Name           string                           `json:"name"`
	ProjectID      string                           `json:"project_id"`
	MAC            neutron.MAC                      `json:"mac_address"`
	DeviceID       string                           `json:"device_id"`
	DeviceOwner    string                           `json:"device_owner"`
	RevisionNumber int                              `json:"revision_number"`
	FixedIPs       []wireObject[neutron.FixedIP]    `json:"fixed_ips"`
	Options        []wireObject[neutron.DHCPOption] `json:"dhcp_options"`
	DNS            wireObject[struct {
		Name string `json:"dns_name"`
	}] `json:"dns"`
}

func (w wirePortObject) convert() (*neutron.Port, error) {
	p := &neutron.Port{
		ID: w.ID, NetworkID: w.NetworkID, Name: w.Name, ProjectID: w.ProjectID, MAC: w.MAC,
		DeviceID: w.DeviceID, DeviceOwner: w.DeviceOwner, RevisionNumber: w.RevisionNumber,
	}
	err := cmp.Or(checkIDs(p.ID, p.NetworkID), checkMAC(p.MAC))
	if w.FixedIPs == nil {
		err = errors.New("fixed_ips is missing")
	}
	for _, fixed := range w.FixedIPs {
		err = cmp.Or(err, checkIDs(fixed.Data.SubnetID), checkAddress(fixed.Data.Address))
		p.FixedIPs = append(p.FixedIPs, fixed.Data)
		if name := w.DNS.Data.Name; name != "" {
			p.DNSAssignments = append(p.DNSAssignments, neutron.DNSAssignment{Address: fixed.Data.Address, Hostname: name, FQDN: name})
		}
	}
	for _, option := range w.Options {
		err = cmp.Or(err, checkDHCPOption(option.Data))
		option.Data.IPVersion = cmp.Or(option.Data.IPVersion, 4)
		p.ExtraDHCPOptions = append(p.ExtraDHCPOptions, option.Data)
	}
	return p, err
}

func subscribeToPort(kind objectType) subscription {
	return subscription{kind, func(text json.RawMessage, deleted bool) (neutron.Notice, error) {
		if port, err := decodeObject(kind, text, wirePortObject.convert); err == nil && !deleted {
			return neutron.PortTouched{ID: port.ID, NetworkID: port.NetworkID, Port: port}, nil
		}
		// A fetch makes what it can of an unusable port, and logs the rest.
		return decodeObject(kind, text, func(r resource) (neutron.Notice, error) {
			if deleted {
				return neutron.PortTouched{ID: r.ID}, checkIDs(r.ID)
			}
			return neutron.PortTouched{ID: r.ID, NetworkID: r.NetworkID}, checkIDs(r.ID, r.NetworkID)
		})
	}}
}
