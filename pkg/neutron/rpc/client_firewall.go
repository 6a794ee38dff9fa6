package rpc

import (
	"context"
	"encoding/json"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

const (
	firewallPluginTopic = "q-firewall-plugin"
	firewallAgentTopic  = "firewall_agent"
)

// FirewallGroups lists the whole cloud's, since the call is made as an administrator.
func (c L3Client) FirewallGroups(ctx context.Context) ([]*neutron.FirewallGroup, error) {
	const method = "get_firewall_groups_for_project"
	result, err := c.call(ctx, firewallPluginTopic, method, "1.0", arguments{"host": c.host})
	if err != nil {
		return nil, err
	}
	groups, err := decodeFirewallGroups(result)
	return groups, badAnswer(method, err)
}

// SetFirewallGroupStatus does nothing to a group that is gone.
func (c L3Client) SetFirewallGroupStatus(ctx context.Context, group neutron.ID, status neutron.FirewallStatus) error {
	return c.tell(ctx, firewallPluginTopic, "set_firewall_group_status", "1.0", arguments{"fwg_id": group, "status": status, "host": c.host})
}

// FirewallGroupDeleted lets a server before 2023.2 delete a group that is PENDING_DELETE.
func (c L3Client) FirewallGroupDeleted(ctx context.Context, group neutron.ID) error {
	return c.tell(ctx, firewallPluginTopic, "firewall_group_deleted", "1.0", arguments{"fwg_id": group, "host": c.host})
}

// firewallEndpoint gives a notice also for a cast that cannot be read, since some group has changed all the same.
func firewallEndpoint(notify func(neutron.Notice)) rpcclient.Endpoint {
	cast := func(deleted bool) rpcclient.Handler {
		return func(text json.RawMessage) (any, error) {
			notice, err := decodeFirewallCast(text, deleted)
			notify(notice)
			return nil, err
		}
	}
	return rpcclient.Endpoint{Version: "1.0", Methods: map[string]rpcclient.Handler{
		"create_firewall_group": cast(false), "update_firewall_group": cast(false), "delete_firewall_group": cast(true),
	}}
}
