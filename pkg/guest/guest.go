// Package guest holds the plain values that say what guests are served. The agent passes them from package monitor to
// package server, which runs in a process without privileges. The other packages below this one speak the protocols.
package guest

import (
	"fmt"
	"net/netip"
	"time"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

// Service is a kind of endpoint. The names pass between builds, so they must not change.
type Service string

// The services, each with the field of Endpoint that it needs.
const (
	NativeDHCP      Service = "dhcp"             // Network; this includes DNS
	DistributedDHCP Service = "distributed-dhcp" // Network
	Advertising     Service = "adverts"          // Adverts
	Delegating      Service = "delegation"       // Delegations
	Holders         Service = "holders"          // SharedAddresses
	Metadata        Service = "metadata"         // Metadata
	// FirewallLog reads what a namespace's firewall logs. It needs no field.
	FirewallLog Service = "firewall-log"
	// MetadataProxies is the Unix socket to which the stock agents' proxies connect. It has no namespace.
	MetadataProxies Service = "metadata-proxies"
)

// Key names an endpoint. Metadata and FirewallLog have no Device, since they serve a whole namespace.
type Key struct {
	Service   Service `json:"service"`
	Namespace string  `json:"namespace"`
	Device    string  `json:"device"`
}

func (k Key) String() string {
	if k.Device == "" {
		return fmt.Sprintf("%s in %s", k.Service, k.Namespace)
	}
	return fmt.Sprintf("%s on %s in %s", k.Service, k.Device, k.Namespace)
}

// Endpoint is one service in one place, with what guests are told there. It is never changed in place.
type Endpoint struct {
	Key
	// Unconfirmed marks saved state, which may be out of date.
	Unconfirmed bool `json:",omitzero"`

	Network         *Network          `json:",omitzero"`
	Adverts         *Adverts          `json:",omitzero"`
	Delegations     []Delegation      `json:",omitzero"`
	SharedAddresses *SharedAddresses  `json:",omitzero"`
	Metadata        *MetadataEndpoint `json:",omitzero"`
}

// Network is what a model.Network is made of, apart from the guests' ports, which travel singly.
type Network struct {
	Network neutron.Network
	// Own is this host's DHCP port. Distributed DHCP has none.
	Own      neutron.Port `json:",omitzero"`
	Settings model.Settings
	// Addresses are the device's own.
	Addresses []netip.Addr
	// LocalMACs are the ports that distributed DHCP answers: those that are plugged into this host.
	LocalMACs []neutron.MAC `json:",omitzero"`
}

// Settings hold for all endpoints.
type Settings struct {
	// HostName is Neutron's name for this host.
	HostName string
	// MinAdvertInterval and MaxAdvertInterval bound the time between periodic router advertisements.
	MinAdvertInterval, MaxAdvertInterval time.Duration
	// VendorPEN is the enterprise number in prefix delegation's DUID.
	VendorPEN uint32
	// DNSServers is dnsmasq_dns_servers. Without any, HostResolver has the agent ask the host's resolvers.
	DNSServers   []string
	HostResolver bool
	// AsksNova is false if metadata requests go to the stock metadata agent.
	AsksNova bool
}
