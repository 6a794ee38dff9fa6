package metrics

import (
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/neutron"
)

// Health asks others, and so is for a scrape and never for /healthz or /readyz.
type Health interface {
	Checks() []inspect.Check
	// ActivePeers says of HA routers whether another host is active.
	ActivePeers([]neutron.ID) map[neutron.ID]bool
}

var (
	metadataUp = gauge("metadata_up", "1 if guests get their metadata.")
	upstreamUp = gauge("dns_upstream_up", "1 if a DNS upstream answers.", "server")
	gatewayUp  = gauge("gateway_up", "1 if an external network's gateway answers.", "network", "address", "project")
	peerActive = gauge("router_ha_peer_active", "1 if another host, with whichever agent, answers as the HA router's active one.", "router")

	hostFlows     = gauge("host_conntrack_entries", "Tracked connections in the host's own namespace.")
	hostFlowLimit = gauge("host_conntrack_limit", "The most connections that it can track.")
)

func (s scrape) health(health Health, roles []inspect.RoleStatus) {
	for _, check := range health.Checks() {
		switch check.Kind {
		case inspect.CheckMetadata:
			s.add(metadataUp, oneIf(check.OK))
		case inspect.CheckDNS:
			s.add(upstreamUp, oneIf(check.OK), check.Subject)
		case inspect.CheckGateway:
			s.add(gatewayUp, oneIf(check.OK), string(check.NetworkID), check.Subject, check.ProjectID)
		}
	}
	if usage, _ := conntrack.HostUsage(); usage.Limit > 0 {
		s.add(hostFlows, float64(usage.Entries))
		s.add(hostFlowLimit, float64(usage.Limit))
	}
	var inactive []neutron.ID
	for _, role := range roles {
		for _, resource := range role.Resources {
			if resource.HAState != "" && resource.HAState != string(neutron.HAActive) {
				inactive = append(inactive, resource.ID)
			}
		}
	}
	for router, active := range health.ActivePeers(inactive) {
		s.add(peerActive, oneIf(active), string(router))
	}
}
