package rpc

import (
	"context"
	"fmt"

	"netagent/pkg/neutron"
)

var logType = objectType{"Log", "1.0"}

// firewallLogResource tells the firewall's logs from those of security groups.
const firewallLogResource = "firewall_group"

type wireLog struct {
	ID           neutron.ID       `json:"id"`
	Name         string           `json:"name"`
	ProjectID    string           `json:"project_id"`
	ResourceType string           `json:"resource_type"`
	ResourceID   neutron.ID       `json:"resource_id"`
	TargetID     neutron.ID       `json:"target_id"`
	Event        neutron.LogEvent `json:"event"`
}

func (w wireLog) convert() (neutron.FirewallLog, error) {
	if w.Event != neutron.LogAccept && w.Event != neutron.LogDrop && w.Event != neutron.LogAll {
		return neutron.FirewallLog{}, fmt.Errorf("unknown event %.32q", w.Event)
	}
	return neutron.FirewallLog{
		ID: w.ID, Name: w.Name, ProjectID: w.ProjectID, Event: w.Event, PortID: w.TargetID, GroupID: w.ResourceID,
	}, checkIDs(w.ID)
}

// FirewallLogs returns all of the cloud's. The log plugin's own call costs several queries for each port, and leaves
// out a port that is not ACTIVE yet and a log that an administrator made for another project's group.
func (c L3Client) FirewallLogs(ctx context.Context) ([]neutron.FirewallLog, error) {
	return pullWhere(ctx, c, logType, arguments{"resource_type": firewallLogResource, "enabled": true}, wireLog.convert)
}

func firewallLogSubscription() subscription {
	return subscribe(logType, func(log wireLog, _ bool) (neutron.Notice, error) {
		if log.ResourceType != firewallLogResource {
			return nil, nil
		}
		return neutron.FirewallLogsChanged{}, nil
	})
}
