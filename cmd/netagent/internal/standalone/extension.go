package standalone

import (
	"context"
	"slices"

	"netagent/internal/addr"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/fipqos"
	"netagent/pkg/l3/ext/fwaas"
	"netagent/pkg/l3/ext/gatewayqos"
	"netagent/pkg/l3/ext/portforwarding"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// Extensions enforces the file's port forwardings, QoS policies and firewall groups. No setting turns one off, so a
// firewall that is written down is never missing.
func Extensions() (ext.Set, error) {
	const name = "topology"
	entry := ext.Named(name, func(struct{}) ext.Extension {
		return extension{fwaas.Settings{Enabled: true}.New(nil).(enforcer)}
	})
	return ext.List{entry}.Enable([]string{name}, struct{}{})
}

// enforcer is the part of the firewall's extension that ends forbidden flows and tells operators. It asks no server.
type enforcer interface {
	ext.Attacher
	ext.Applier
	ext.Closer
	ext.Inspector
}

// extension takes all objects from the router's own description. So a plan never joins one version's way in with
// another's firewall.
type extension struct{ enforcer }

// guard makes a firewall group a router's object.
type guard struct{ *neutron.FirewallGroup }

func (g guard) ObjectID() neutron.ID { return g.ID }

func (extension) Fetch(_ context.Context, routers []*neutron.Router, into map[neutron.ID]ext.Objects) error {
	for _, router := range routers {
		for _, object := range router.Objects {
			into[router.ID][object.ObjectID()] = object
		}
	}
	return nil
}

func (extension) AddTo(to *plan.Router, router *neutron.Router, objects ext.Objects) {
	if len(objects) == 0 {
		return
	}
	portforwarding.New(nil).AddTo(to, router, objects)
	dropOwnFloatingIP(to, router)
	fipqos.New(nil).AddTo(to, router, objects)
	gatewayqos.New(nil).AddTo(to, router, objects)
	var groups []*neutron.FirewallGroup
	for _, g := range ext.OfType[guard](objects) {
		groups = append(groups, g.FirewallGroup)
	}
	fwaas.Guard(to, router, groups)
}

// dropOwnFloatingIP leaves only the rules of the forwardings from the gateway's address, which the router has already.
func dropOwnFloatingIP(to *plan.Router, router *neutron.Router) {
	at := slices.IndexFunc(to.FloatingIPs, func(floating neutron.FloatingIP) bool { return floating.ID == router.GatewayPort.ID })
	if at < 0 {
		return
	}
	gateway := to.GatewayNS.Link(to.GatewayDevice)
	for i, address := range slices.Backward(gateway.Addresses) {
		if address == addr.Single(to.FloatingIPs[at].Address) {
			gateway.Addresses = slices.Delete(gateway.Addresses, i, i+1)
			break
		}
	}
	to.FloatingIPs = slices.Delete(slices.Clone(to.FloatingIPs), at, at+1)
}
