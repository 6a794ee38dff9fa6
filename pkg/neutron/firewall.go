package neutron

import (
	"net/netip"
	"strings"
)

// FirewallGroup is a pair of FWaaS v2 policies on some ports. What no rule allows is denied.
type FirewallGroup struct {
	ID           ID
	Name         string
	ProjectID    string
	AdminStateUp bool
	Status       FirewallStatus
	// Ports are sorted, and may be machines' as well as routers'.
	Ports []ID
	// Ingress is for what goes to the ports' subnets, and Egress for what comes from them. They have the enabled
	// rules, in order.
	Ingress, Egress []FirewallRule
	// Fault says why the group could not be read. It then has no rules, and its ports must forward nothing.
	Fault string
}

// FirewallRule applies to the flows that meet every field that is set. Addresses are fixed ones, not floating.
type FirewallRule struct {
	ID     ID
	Action FirewallAction
	IPv6   bool
	// Protocol is an IP protocol number.
	Protocol                      uint8
	Source, Destination           netip.Prefix
	SourcePorts, DestinationPorts PortRange
}

// FirewallAction is what a rule does.
type FirewallAction string

// The actions. FirewallReject tells the sender, and FirewallDeny does not.
const (
	FirewallAllow  FirewallAction = "allow"
	FirewallDeny   FirewallAction = "deny"
	FirewallReject FirewallAction = "reject"
)

// FirewallStatus is a group's status.
type FirewallStatus string

// The statuses that an agent reports, and the one pending status that it must tell from the others.
const (
	FirewallActive        FirewallStatus = "ACTIVE"
	FirewallDown          FirewallStatus = "DOWN"
	FirewallInactive      FirewallStatus = "INACTIVE"
	FirewallError         FirewallStatus = "ERROR"
	FirewallPendingDelete FirewallStatus = "PENDING_DELETE"
)

// Pending reports whether the server waits for an agent's report.
func (s FirewallStatus) Pending() bool {
	return s == "CREATED" || strings.HasPrefix(string(s), "PENDING_")
}

// FirewallGroupChanged tells every host of a group's new state, before the server has committed it.
type FirewallGroupChanged struct {
	isNotice
	// Group is nil if the notice does not tell which group or which ports it is about.
	Group *FirewallGroup
	// RemovedPorts have left the group with this change.
	RemovedPorts []ID
}
