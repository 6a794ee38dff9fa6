package vpnaas

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"strings"

	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/vpnaas/strongswan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Services lists the connections whose tunnels this host runs.
func (e *extension) Services(router ext.Router) (services []inspect.Service) {
	site := e.find(router.ID)
	if site == nil {
		return nil
	}
	site.mu.Lock()
	tunnels := site.tunnels
	site.mu.Unlock()
	for _, c := range vpnIn(router.Objects).connections(router.Router) {
		if tunnel, known := tunnels[c.ID]; known {
			services = append(services, describe(c, tunnel))
		}
	}
	return services
}

func describe(c connection, tunnel strongswan.Tunnel) inspect.Service {
	service := inspect.Service{
		Kind: "ipsec_site_connection", ID: c.ID, Name: c.Name, Status: string(tunnel.Status),
		Summary: fmt.Sprintf("%s to %s", listed(c.LocalCIDRs), listed(c.PeerCIDRs)),
	}
	if c.Fault == "" {
		service.Summary += fmt.Sprintf(" at %s, IKEv%d", cmp.Or(c.PeerName, c.PeerAddress.String()), c.IKE.Version)
	}
	if tunnel.Status == neutron.VPNActive || tunnel.Status == neutron.VPNDown && !c.AdminStateUp {
		service.Summary += ", " + tunnel.Detail
	} else {
		service.Fault = tunnel.Detail
	}
	return service
}

func listed(subnets []netip.Prefix) string {
	const shown = 4
	var words []string
	for _, subnet := range subnets[:min(len(subnets), shown)] {
		words = append(words, subnet.String())
	}
	if len(subnets) > shown {
		words = append(words, fmt.Sprintf("and %d more", len(subnets)-shown))
	}
	return strings.Join(words, " ")
}

// Diff has a session of its own, and so does not wait for an apply.
func (e *extension) Diff(ctx context.Context, router ext.Router) ([]spec.Change, error) {
	vpn := vpnIn(router.Objects)
	if vpn == nil {
		return nil, nil
	}
	var wanted []neutron.SiteConnection
	if runsTunnels(router) {
		names := newNames(nil, nil)
		if site := e.find(router.ID); site != nil {
			names = site.names
		}
		wanted, _ = names.known(vpn.connections(router.Router))
	}
	if len(wanted) == 0 && !e.HasTrace(router.ID) {
		return nil, nil
	}
	ns := cmp.Or(router.Plan.GatewayNS, router.Plan.RouterNS).Namespace
	return e.NewDaemon(e.role.Store, router.ID, nil).Diff(ctx, ns, wanted)
}
