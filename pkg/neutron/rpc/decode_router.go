package rpc

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"netagent/pkg/neutron"
)

// wireRouter is a router of sync_routers, where a key is absent rather than empty.
type wireRouter struct {
	ID             neutron.ID             `json:"id"`
	Name           string                 `json:"name"`
	ProjectID      string                 `json:"project_id"`
	Distributed    bool                   `json:"distributed"`
	HA             bool                   `json:"ha"`
	VRID           int                    `json:"ha_vr_id"`
	HAState        neutron.HAState        `json:"_ha_state"`
	EnableSNAT     *bool                  `json:"enable_snat"`
	EnableNDPProxy bool                   `json:"enable_ndp_proxy"`
	Routes         lenient[neutron.Route] `json:"routes"`
	Gateway        struct {
		QoSPolicyID neutron.ID `json:"qos_policy_id"`
	} `json:"external_gateway_info"`
	GatewayPortHost string `json:"gw_port_host"`

	GatewayPort       json.RawMessage   `json:"gw_port"`
	HAInterface       json.RawMessage   `json:"_ha_interface"`
	Interfaces        []json.RawMessage `json:"_interfaces"`
	SNATInterfaces    []json.RawMessage `json:"_snat_router_interfaces"`
	AgentGatewayPorts []json.RawMessage `json:"_floatingip_agent_interfaces"`

	FloatingIPs       []neutron.FloatingIP `json:"_floatingips"`
	PortForwardingIPs []wireForwardingIP   `json:"_pf_floatingips"`
}

type wireForwardingIP struct {
	neutron.FloatingIP
	Forwardings json.RawMessage `json:"port_forwardings"`
}

func (w wireForwardingIP) forwardings() (all neutron.ListedForwardings, known bool) {
	var listed []wirePortForwarding
	if json.Unmarshal(w.Forwardings, &listed) != nil || len(listed) == 0 {
		return all, false
	}
	for _, wire := range listed {
		wire.FloatingIPID, wire.FloatingAddress = w.ID, w.Address
		if forwarding, err := wire.convert(); err == nil {
			all.Described = append(all.Described, forwarding)
		} else {
			all.Others = append(all.Others, wire.ID)
		}
	}
	return all, checkIDs(all.Others...) == nil
}

type wireRouterPort struct {
	wirePort
	AdminStateUp  *bool                 `json:"admin_state_up"`
	MTU           int                   `json:"mtu"`
	Subnets       []wireSubnet          `json:"subnets"`
	ExtraSubnets  []wireSubnet          `json:"extra_subnets"`
	AddressScopes neutron.AddressScopes `json:"address_scopes"`
}

// routers decodes the answer to a request for the routers asked. A router without an id could be any of those that
// are missing, so all of them are invalid then: to be missing is to be deleted.
func (d *decoder) routers(text json.RawMessage, asked []neutron.ID) (neutron.Batch[neutron.Router], error) {
	var batch neutron.Batch[neutron.Router]
	items, err := decodeList[json.RawMessage](text)
	if err != nil {
		return batch, err
	}
	var nameless error
	answered := make(map[neutron.ID]bool)
	for _, item := range items {
		router, err := d.router(item)
		if err != nil {
			router.ID = idOf(item)
		}
		switch {
		case err == nil:
			batch.Items = append(batch.Items, router)
		case router.ID != "":
			reject(&batch, router.ID, err)
		default:
			nameless = within("a router that cannot be named", err)
			d.skip(nameless)
		}
		answered[router.ID] = true
	}
	for _, id := range asked {
		if nameless != nil && !answered[id] {
			reject(&batch, id, nameless)
		}
	}
	return batch, nil
}

func (d *decoder) router(text json.RawMessage) (neutron.Router, error) {
	var wire wireRouter
	if err := json.Unmarshal(text, &wire); err != nil {
		return neutron.Router{}, err
	}
	r := neutron.Router{
		ID: wire.ID, Name: wire.Name, ProjectID: wire.ProjectID, Distributed: wire.Distributed, HA: wire.HA, VRID: wire.VRID, HAState: wire.HAState,
		EnableSNAT: wire.EnableSNAT == nil || *wire.EnableSNAT, EnableNDPProxy: wire.EnableNDPProxy,
		GatewayPortHost: wire.GatewayPortHost, GatewayQoSPolicyID: wire.Gateway.QoSPolicyID,
		Routes: masked(wire.Routes.keep(d, "router", wire.ID, "routes", checkRoute)),
	}
	fault := checkIDs(r.ID)
	one := func(field string, text json.RawMessage) *neutron.RouterPort {
		port, err := d.routerPort(text)
		fault = cmp.Or(fault, within(field, err))
		return port
	}
	all := func(field string, texts []json.RawMessage) (ports []neutron.RouterPort) {
		for _, text := range texts {
			if port := one(field, text); port != nil {
				ports = append(ports, *port)
			}
		}
		slices.SortFunc(ports, func(a, b neutron.RouterPort) int { return cmp.Compare(a.ID, b.ID) })
		return ports
	}
	r.GatewayPort, r.HAInterface = one("gw_port", wire.GatewayPort), one("_ha_interface", wire.HAInterface)
	r.Interfaces = all("_interfaces", wire.Interfaces)
	r.SNATInterfaces = all("_snat_router_interfaces", wire.SNATInterfaces)
	r.AgentGatewayPorts = all("_floatingip_agent_interfaces", wire.AgentGatewayPorts)

	// The server's order changes between answers, and would have the rules written again.
	slices.SortFunc(wire.FloatingIPs, func(a, b neutron.FloatingIP) int { return cmp.Compare(a.ID, b.ID) })
	slices.SortFunc(wire.PortForwardingIPs, func(a, b wireForwardingIP) int { return cmp.Compare(a.ID, b.ID) })
	r.FloatingIPs = wire.FloatingIPs
	for _, floating := range wire.PortForwardingIPs {
		r.PortForwardingIPs = append(r.PortForwardingIPs, floating.FloatingIP)
		if forwardings, known := floating.forwardings(); known {
			if r.PortForwardings == nil {
				r.PortForwardings = map[neutron.ID]neutron.ListedForwardings{}
			}
			r.PortForwardings[floating.ID] = forwardings
		}
	}
	for _, floating := range slices.Concat(r.FloatingIPs, r.PortForwardingIPs) {
		fault = cmp.Or(fault, checkFloatingIP(floating))
	}
	for _, floating := range r.FloatingIPs {
		if floating.FixedAddress.IsValid() {
			fault = cmp.Or(fault, within("floating IP "+string(floating.ID), checkIPv4(floating.FixedAddress)))
		}
	}

	// A host that only holds the local part of a distributed HA router gets no HA interface, and needs no VRID.
	if r.VRID < 0 || r.VRID > 255 || r.VRID == 0 && r.HAInterface != nil {
		fault = cmp.Or(fault, fmt.Errorf("the VRID %d is not from 1 to 255", r.VRID))
	}
	if !slices.Contains([]neutron.HAState{"", neutron.HAActive, neutron.HAStandby}, r.HAState) {
		r.HAState = neutron.HAUnknown
	}
	return r, fault
}

func checkFloatingIP(f neutron.FloatingIP) error {
	return within("floating IP "+string(f.ID), cmp.Or(checkIDs(f.ID), checkIPv4(f.Address)))
}

// routerPort returns nil for no port, which the server writes as null, {} or [].
func (d *decoder) routerPort(text json.RawMessage) (*neutron.RouterPort, error) {
	if isNull(text) || string(text) == "{}" || string(text) == "[]" {
		return nil, nil
	}
	var wire wireRouterPort
	if err := json.Unmarshal(text, &wire); err != nil {
		return nil, within("port "+string(idOf(text)), err)
	}
	p := &neutron.RouterPort{
		AdminStateUp: wire.AdminStateUp == nil || *wire.AdminStateUp, MTU: wire.MTU, AddressScopes: wire.AddressScopes,
	}
	var portFault, subnetFault, extraFault error
	p.Port, portFault = d.convertPort(&wire.wirePort)
	p.Subnets, subnetFault = d.subnets(wire.Subnets)
	p.ExtraSubnets, extraFault = d.subnets(wire.ExtraSubnets)
	if err := cmp.Or(portFault, subnetFault, extraFault, checkMTU(p.MTU), completePrefixes(p)); err != nil {
		return nil, within("port "+string(wire.ID), err)
	}
	return p, nil
}

// completePrefixes makes sure that each address has its subnet, and that subnet's prefix length.
func completePrefixes(p *neutron.RouterPort) error {
	for i := range p.FixedIPs {
		fixed := &p.FixedIPs[i]
		subnet := findSubnet(p.Subnets, fixed.SubnetID)
		if subnet == nil {
			return fmt.Errorf("the subnet of %s is missing", fixed.Address)
		}
		if err := checkFamily(fixed.Address, subnet.CIDR); err != nil {
			return err
		}
		fixed.PrefixLen = cmp.Or(fixed.PrefixLen, subnet.CIDR.Bits())
		if fixed.PrefixLen < 1 || fixed.PrefixLen > fixed.Address.BitLen() {
			return fmt.Errorf("%s has the prefix length %d", fixed.Address, fixed.PrefixLen)
		}
	}
	return nil
}
