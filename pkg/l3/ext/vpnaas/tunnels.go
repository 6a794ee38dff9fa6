package vpnaas

import "netagent/pkg/l3/ext"

var _ ext.Tunneler = (*extension)(nil)

// Tunnels lists the connections that Services does, with their subnets.
func (e *extension) Tunnels(router ext.Router) (tunnels []ext.Tunnel) {
	for _, service := range e.Services(router) {
		for _, c := range vpnIn(router.Objects).connections(router.Router) {
			if c.ID == service.ID {
				tunnels = append(tunnels, ext.Tunnel{Service: service, Local: c.LocalCIDRs, Peer: c.PeerCIDRs})
			}
		}
	}
	return tunnels
}
