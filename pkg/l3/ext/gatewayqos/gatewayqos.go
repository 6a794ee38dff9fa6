// Package gatewayqos limits the bandwidth of a router's own IPv4 addresses on the external network.
package gatewayqos

import (
	"context"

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
		if router.GatewayPort != nil {
			users[router.GatewayQoSPolicyID] = append(users[router.GatewayQoSPolicyID], into[router.ID])
		}
	}
	return qos.Fetch(ctx, e.server, users)
}

func (extension) AddTo(to *plan.Router, router *neutron.Router, objects ext.Objects) {
	policy, limited := objects[router.GatewayQoSPolicyID].(neutron.QoSPolicy)
	if to.GatewayNS == nil || !limited {
		return
	}
	for _, fixed := range router.GatewayPort.FixedIPs {
		if fixed.Address.Is4() {
			qos.Limit(to.GatewayNS.Link(to.GatewayDevice), fixed.Address, policy)
		}
	}
}
