// Package portforwarding forwards ports of a floating IP to machines inside.
package portforwarding

import (
	"context"

	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Server is what the extension asks of Neutron.
type Server interface {
	PortForwardings(ctx context.Context, floatingIPs []neutron.ID) ([]neutron.PortForwarding, error)
}

type extension struct{ server Server }

// New returns the extension.
func New(server Server) ext.Extension { return extension{server} }

func (e extension) Fetch(ctx context.Context, routers []*neutron.Router, into map[neutron.ID]ext.Objects) error {
	owners := map[neutron.ID]ext.Objects{}
	for _, router := range routers {
		for _, floating := range router.PortForwardingIPs {
			owners[floating.ID] = into[router.ID]
		}
	}
	return ext.Pull(ctx, e.server.PortForwardings, owners, func(forwarding neutron.PortForwarding) neutron.ID { return forwarding.FloatingIPID })
}

func (extension) AddTo(to *plan.Router, router *neutron.Router, objects ext.Objects) {
	forwardings := map[neutron.ID][]neutron.PortForwarding{}
	for _, forwarding := range ext.OfType[neutron.PortForwarding](objects) {
		forwardings[forwarding.FloatingIPID] = append(forwardings[forwarding.FloatingIPID], forwarding)
		to.SendToSNATHost(forwarding.InternalAddress)
	}
	if to.GatewayNS == nil || len(router.PortForwardingIPs) == 0 {
		return
	}
	const chain = "fip-pf"
	gateway := plan.Link(to.GatewayNS, to.GatewayDevice)
	rules := &to.GatewayNS.Firewall.IPv4
	*rules = append(*rules, plan.Jump(spec.NAT, "PREROUTING", chain))
	for _, floating := range router.PortForwardingIPs {
		if len(forwardings[floating.ID]) == 0 {
			continue
		}
		gateway.Addresses = append(gateway.Addresses, plan.Single(floating.Address))
		to.FloatingIPs = append(to.FloatingIPs, floating)
		for _, f := range forwardings[floating.ID] {
			own := "pf-" + string(f.ID[:8])
			match := spec.Match{Destination: plan.Single(floating.Address), Protocol: f.Protocol, Ports: spec.Ports(f.ExternalPorts)}
			*rules = append(*rules, plan.Jump(spec.NAT, chain, own),
				plan.Rule(spec.NAT, own, match, spec.DNAT{To: f.InternalAddress, Ports: spec.Ports(f.InternalPorts)}))
		}
	}
}
