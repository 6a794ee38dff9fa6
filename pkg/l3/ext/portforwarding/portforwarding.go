// Package portforwarding forwards ports of a floating IP to machines inside.
package portforwarding

import (
	"context"
	"slices"

	"netagent/internal/addr"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Server is what the extension asks of Neutron.
type Server interface {
	PortForwardings(ctx context.Context, floatingIPs []neutron.ID) ([]neutron.PortForwarding, error)
	PortForwardingsByID(ctx context.Context, ids []neutron.ID) ([]neutron.PortForwarding, error)
}

// mostOwnChains forwardings get a chain each, as under the stock agent. Every new flow would enter each of those, so more
// share one chain, which is written as a tree.
const mostOwnChains = 32

type extension struct{ server Server }

// New returns the extension.
func New(server Server) ext.Extension { return extension{server} }

func (e extension) Fetch(ctx context.Context, routers []*neutron.Router, into map[neutron.ID]ext.Objects) error {
	unlisted, undescribed := map[neutron.ID]ext.Objects{}, map[neutron.ID]ext.Objects{}
	for _, router := range routers {
		for _, floating := range router.PortForwardingIPs {
			listed, known := router.PortForwardings[floating.ID]
			if !known {
				unlisted[floating.ID] = into[router.ID]
			}
			for _, forwarding := range listed.Described {
				into[router.ID][forwarding.ID] = forwarding
			}
			for _, id := range listed.Others {
				undescribed[id] = into[router.ID]
			}
		}
	}
	if err := ext.Pull(ctx, e.server.PortForwardingsByID, undescribed, neutron.PortForwarding.ObjectID); err != nil {
		return err
	}
	return ext.Pull(ctx, e.server.PortForwardings, unlisted, func(forwarding neutron.PortForwarding) neutron.ID { return forwarding.FloatingIPID })
}

func (extension) AddTo(to *plan.Router, router *neutron.Router, objects ext.Objects) {
	forwardings := map[neutron.ID][]neutron.PortForwarding{}
	all := ext.OfType[neutron.PortForwarding](objects)
	for _, forwarding := range all {
		forwardings[forwarding.FloatingIPID] = append(forwardings[forwarding.FloatingIPID], forwarding)
		to.SendToSNATHost(forwarding.InternalAddress)
	}
	if to.GatewayNS == nil || len(router.PortForwardingIPs) == 0 {
		return
	}
	const chain = "fip-pf"
	gateway := to.GatewayNS.Link(to.GatewayDevice)
	rules := &to.GatewayNS.Firewall.IPv4
	*rules = append(slices.Grow(*rules, 1+len(all)), plan.Jump(spec.NAT, "PREROUTING", chain))
	for _, floating := range router.PortForwardingIPs {
		if len(forwardings[floating.ID]) == 0 {
			continue
		}
		gateway.Addresses = append(gateway.Addresses, addr.Single(floating.Address))
		to.FloatingIPs = append(to.FloatingIPs, floating)
		for _, f := range forwardings[floating.ID] {
			in := chain
			if len(all) <= mostOwnChains {
				in = "pf-" + string(f.ID[:8])
				*rules = append(*rules, plan.Jump(spec.NAT, chain, in))
			}
			match := spec.Match{Destination: addr.Single(floating.Address), Protocol: f.Protocol, Ports: spec.Ports(f.ExternalPorts)}
			*rules = append(*rules, plan.Rule(spec.NAT, in, match, spec.DNAT{To: f.InternalAddress, Ports: spec.Ports(f.InternalPorts)}))
		}
	}
}
