package neutron

import "net/netip"

// Notice is news from the server: a value such as [RoutersChanged] or [PortChanged]. An agent ignores those that are
// not for its role, and those that it does not know.
type Notice interface{ notice() }

type isNotice struct{}

func (isNotice) notice() {}

// ResyncNeeded tells an agent that the server knows it, and that it may have missed news. It follows the first
// accepted state report, the first after each reconnect, a revival, an outage of the server and a change of the
// agent's admin state. An agent builds and deletes nothing before its first one.
type ResyncNeeded struct {
	isNotice
	Reason string
}

// RoutersChanged names routers that changed, or that were scheduled to this host.
type RoutersChanged struct {
	isNotice
	IDs []ID
}

// RouterRemoved names a router that was deleted, or taken off this host.
type RouterRemoved struct {
	isNotice
	ID ID
}

// RouterObjectChanged tells every host of an L3 extension's object. The server may send it before it has committed
// the change.
type RouterObjectChanged struct {
	isNotice
	// RouterID is empty for an object that routers share, such as a QoS policy.
	RouterID ID
	ID       ID
	// Object is nil if it was deleted, or has become unusable.
	Object RouterObject
}

// NetworkTouched tells every host that a network, or with distributed DHCP one of its subnets, changed.
type NetworkTouched struct {
	isNotice
	ID ID
}

// PortTouched tells every host with distributed DHCP that a port changed or went. NetworkID is empty if it went.
type PortTouched struct {
	isNotice
	ID        ID
	NetworkID ID
	// Port is nil if it went, or could not be read. It lacks its binding and address pairs, and its names their domain.
	Port *Port
}

// NeighbourChanged tells every host of an ARP entry that a distributed router gains or loses.
type NeighbourChanged struct {
	isNotice
	RouterID ID
	SubnetID ID
	Address  netip.Addr
	MAC      MAC
	Removed  bool
}

// ExternalNetworkUnused tells every host that an external network has lost its last distributed router.
type ExternalNetworkUnused struct {
	isNotice
	ID ID
}

// NetworkScheduled gives a network to this host's DHCP agent.
type NetworkScheduled struct {
	isNotice
	ID ID
}

// NetworkChanged tells the DHCP agent that a network's own attributes changed.
type NetworkChanged struct {
	isNotice
	ID           ID
	AdminStateUp bool
}

// NetworkRemoved names a network that was deleted, or taken off this host's DHCP agent.
type NetworkRemoved struct {
	isNotice
	ID ID
}

// SubnetsChanged tells the DHCP agent that a network gained, lost or changed a subnet.
type SubnetsChanged struct {
	isNotice
	NetworkID ID
}

// PortChanged gives the DHCP agent a port that was created or updated.
type PortChanged struct {
	isNotice
	Port Port
}

// PortRemoved tells the DHCP agent of a deleted port.
type PortRemoved struct {
	isNotice
	ID        ID
	NetworkID ID
}
