package bridges

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
)

// portMAC is that of each port's outer end. A bridge takes the lowest MAC of its ports, and there is no higher one.
var portMAC = [6]byte{0xfe, 0xff, 0xff, 0xff, 0xff, 0xff}

// DefaultName is the bridge of a network that names none.
func DefaultName(networkID string) string { return fmt.Sprintf("brq%.11s", networkID) }

// Place is where a network's ports belong.
type Place struct {
	// bridge is nil if they belong on none.
	bridge netlink.Link
	// unknown is set if they stay where they are, and onDemand names a bridge that comes with the first of them.
	unknown  bool
	onDemand string
}

// Place looks a network's bridge up. One that was made anew since the last Reconcile is not yet sealed, and is no place.
func (k *Keeper) Place(networkID string) (place Place, err error) {
	k.mu.Lock()
	index, known := k.places[networkID]
	kept := k.kept
	k.mu.Unlock()
	switch {
	case !kept:
		place.onDemand = DefaultName(networkID)
		place.bridge, err = namespace.LinkByName(new(netlink.Handle), place.onDemand)
	case !known:
		place.unknown = true
	case index != nowhere:
		place.bridge, err = netlink.LinkByIndex(index)
	}
	if isGone(err) {
		return Place{}, nil
	}
	return place, err
}

func (p Place) String() string {
	switch {
	case p.bridge != nil:
		return p.bridge.Attrs().Name
	case p.onDemand != "":
		return p.onDemand
	}
	return "no bridge"
}

// MTU is that of an outer end. A bridge takes the lowest MTU of its ports, and only our own may follow the network's.
func (p Place) MTU(network int) int {
	if p.bridge == nil || isOwnBridge(p.bridge) {
		return network
	}
	return max(network, p.bridge.Attrs().MTU)
}

// Holds reports whether an outer end is where it belongs.
func (p Place) Holds(outer netlink.Link) bool {
	master := outer.Attrs().MasterIndex
	switch {
	case p.unknown:
		return true
	case p.bridge == nil:
		return master == 0 && p.onDemand == ""
	}
	return master == p.bridge.Attrs().Index && isOwnPort(outer) && (p.onDemand == "" || namespace.IsUp(p.bridge))
}

// Attach puts an outer end where it belongs. It must have the place's MTU by then.
func (k *Keeper) Attach(outer netlink.Link, place Place) (err error) {
	if place.onDemand != "" {
		// No bridge is removed as empty while a port joins it.
		k.passMu.Lock()
		defer k.passMu.Unlock()
		place.bridge, err = raise(place.onDemand)
	}
	switch {
	case err != nil || place.unknown:
	case place.bridge == nil:
		err = netlink.LinkSetNoMaster(outer)
	case outer.Attrs().MasterIndex == place.bridge.Attrs().Index:
		err = netlink.LinkSetAlias(outer, ownAlias) // the bridge may have this port's MAC, and keeps it
	default:
		err = errors.Join(netlink.LinkSetAlias(outer, ownAlias), netlink.LinkSetHardwareAddr(outer, addr.Hardware(portMAC)))
		if err == nil {
			err = netlink.LinkSetMaster(outer, place.bridge)
		}
	}
	if err != nil {
		return fmt.Errorf("join %s: %w", place, err)
	}
	return nil
}

func raise(name string) (netlink.Link, error) {
	bridge, err := namespace.LinkByName(new(netlink.Handle), name)
	if bridge == nil && err == nil {
		bridge, err = addBridge(name, 0)
	}
	if err != nil {
		return nil, err
	}
	return bridge, netlink.LinkSetUp(bridge)
}

// RemoveIfEmpty removes a bridge that came with its first port, and of which the host makes no use.
func (k *Keeper) RemoveIfEmpty(bridge netlink.Link) error {
	if k.Keeps() || !isOwnBridge(bridge) {
		return nil
	}
	k.passMu.Lock()
	defer k.passMu.Unlock()
	if ports, err := dumpPorts(bridge); err != nil || len(ports) > 0 {
		return err
	}
	held, err := namespace.WholeDump(func() ([]netlink.Addr, error) { return netlink.AddrList(bridge, netlink.FAMILY_ALL) })
	if err == nil && len(held) == 0 {
		err = netlink.LinkDel(bridge)
	}
	if isGone(err) {
		return nil
	}
	return err
}

// dumpPorts has the kernel filter by master. The library would fetch every link of the host.
func dumpPorts(bridge netlink.Link) ([][]byte, error) {
	return namespace.WholeDump(func() ([][]byte, error) {
		request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP)
		request.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
		request.AddData(nl.NewRtAttr(unix.IFLA_MASTER, nl.Uint32Attr(uint32(bridge.Attrs().Index))))
		return request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	})
}
