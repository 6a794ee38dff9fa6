package neutron

// LogEvent says which of a firewall's verdicts are logged.
type LogEvent string

// The events. A reject is a drop.
const (
	LogAccept LogEvent = "ACCEPT"
	LogDrop   LogEvent = "DROP"
	LogAll    LogEvent = "ALL"
)

// FirewallLog is an enabled log of the resource type firewall_group.
type FirewallLog struct {
	ID ID
	// Name and ProjectID are free text.
	Name, ProjectID string
	Event           LogEvent
	// PortID limits the log to one port, or else GroupID to one group. With neither, it covers its project's groups.
	PortID, GroupID ID
}

// FirewallLogsChanged tells every host that a firewall log was made, changed or deleted. The change is committed.
type FirewallLogsChanged struct{ isNotice }
