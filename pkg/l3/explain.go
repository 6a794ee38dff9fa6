package l3

import "netagent/pkg/l3/ext"

// Routers lists those that the server has described, with their plans, for package explain to follow a packet through.
func (a *Agent) Routers() []ext.Router { return lentRouters{a.fetcher}.All() }

// Tunnels lists those of a router that this host runs.
func (a *Agent) Tunnels(router ext.Router) (tunnels []ext.Tunnel) {
	for _, tunneler := range ext.Each[ext.Tunneler](a.node.Extensions) {
		tunnels = append(tunnels, tunneler.Tunnels(router)...)
	}
	return tunnels
}
