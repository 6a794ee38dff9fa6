package monitor

import (
	"net/netip"

	"github.com/vishvananda/netlink"

	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

type neighbours struct {
	handle      *netlink.Handle
	deviceIndex int
}

// Neighbours implements socket.Namespace.
func (n Namespace) Neighbours(deviceIndex int) (socket.Neighbours, error) {
	handle, err := namespace.Netlink(spec.Namespace(n))
	if err != nil {
		return nil, err
	}
	return &neighbours{handle, deviceIndex}, nil
}

func (t *neighbours) Lookup(address netip.Addr) (mac neutron.MAC, known bool) {
	// A dump that fails, or is interrupted, at worst misses the entry.
	entries, _ := t.handle.NeighList(t.deviceIndex, netlink.FAMILY_V6)
	for _, entry := range entries {
		if entry.IP.Equal(address.AsSlice()) && len(entry.HardwareAddr) == len(mac) {
			return neutron.MAC(entry.HardwareAddr), true
		}
	}
	return mac, false
}

func (t *neighbours) Add(address netip.Addr, mac neutron.MAC) error {
	entry := t.entry(address)
	entry.State = netlink.NUD_STALE
	entry.HardwareAddr = mac[:]
	return t.handle.NeighAdd(entry)
}

func (t *neighbours) Remove(address netip.Addr) error { return t.handle.NeighDel(t.entry(address)) }

func (t *neighbours) Close() { t.handle.Close() }

func (t *neighbours) entry(address netip.Addr) *netlink.Neigh {
	return &netlink.Neigh{LinkIndex: t.deviceIndex, Family: netlink.FAMILY_V6, IP: address.AsSlice()}
}
