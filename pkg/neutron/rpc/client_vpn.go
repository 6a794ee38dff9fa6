package rpc

import (
	"context"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

const (
	vpnDriverTopic = "ipsec_driver"
	vpnAgentTopic  = "ipsec_agent"
)

// VPNServices lists the services that have a connection, of the routers that are scheduled to a host.
func (c L3Client) VPNServices(ctx context.Context, host string) ([]neutron.VPNService, error) {
	const method = "get_vpn_services_on_host"
	result, err := c.call(ctx, vpnDriverTopic, method, "1.0", arguments{"host": host})
	if err != nil {
		return nil, inconclusive(err)
	}
	services, err := c.vpnServices(result)
	return services, badAnswer(method, err)
}

// SetVPNStatuses reports services and their connections. The server passes over those that are gone.
func (c L3Client) SetVPNStatuses(ctx context.Context, reports []neutron.VPNReport) error {
	type status struct {
		Status      neutron.VPNStatus `json:"status"`
		EndsPending bool              `json:"updated_pending_status"`
	}
	type service struct {
		ID neutron.ID `json:"id"`
		status
		Connections map[neutron.ID]status `json:"ipsec_site_connections"`
	}
	services := []service{}
	for _, report := range reports {
		connections := map[neutron.ID]status{}
		for _, connection := range report.Connections {
			connections[connection.ID] = status{connection.Status, connection.EndsPending}
		}
		services = append(services, service{report.Service.ID, status{report.Service.Status, report.Service.EndsPending}, connections})
	}
	return c.tell(ctx, vpnDriverTopic, "update_status", "1.0", arguments{"status": services})
}

func vpnEndpoint(notify func(neutron.Notice)) rpcclient.Endpoint {
	return rpcclient.Endpoint{Version: "1.0", Methods: map[string]rpcclient.Handler{
		"vpnservice_updated": method(notify, func(args struct{ Router resource }) (neutron.Notice, error) {
			return neutron.VPNChanged{RouterID: args.Router.ID}, nil
		}),
	}}
}
