// Package fipqos limits the bandwidth of floating IPs.
package fipqos

import (
	"context"
	"slices"

	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/internal/qos"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

type extension struct{ server qos.Server }

// New returns the extension.
func New(server qos.Server) ext.Extension { return extension{server} }

func (e extension) Fetch(ctx context.Context, routers []*neutron.Router, into map[neutron.ID]ext.Objects) error {
	users := map[neutron.ID][]ext.Objects{}
	for _, router := range routers {
		limited := router.FloatingIPsThat(func(floating *neutron.FloatingIP) bool { return floating.QoSPolicyID != "" })
		for _, floating := range slices.Concat(limited, router.PortForwardingIPs) {
			users[floating.QoSPolicyID] = append(users[floating.QoSPolicyID], into[router.ID])
		}
	}
	return qos.Fetch(ctx, e.server, users)
}

func (extension) AddTo(to *plan.Router, _ *neutron.Router, objects ext.Objects) {
	for _, floating := range to.FloatingIPs {
		policy, limited := objects[floating.QoSPolicyID].(neutron.QoSPolicy)
		if !limited {
			continue
		}
		if to.FIPShare != nil && slices.Contains(to.FIPShare.FloatingIPs, floating.Address) {
			qos.Limit(to.RouterNS.Link(to.RFPDevice), floating.Address, policy)
		} else {
			qos.Limit(to.GatewayNS.Link(to.GatewayDevice), floating.Address, policy)
		}
	}
}
