// Package capture records the frames of a guest, a router or a network, as pcapng. It runs in the command, and the daemon
// only says where the devices are. The kernel picks the frames, so nothing here looks into one.
package capture

import (
	"fmt"
	"net/netip"
	"slices"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Point is a device to listen on. With neither a MAC nor an address, all its frames are taken.
type Point struct {
	Namespace string       `json:"namespace"`
	Device    string       `json:"device"`
	MAC       neutron.MAC  `json:"mac_address,omitzero"`
	Addresses []netip.Addr `json:"addresses,omitempty"`
}

// Choose finds where a target's frames pass on this host. The error matches inspect.ErrNotFound if that is nowhere.
func Choose(target inspect.Target, layouts []inspect.Layout) (points []Point, _ error) {
	for _, layout := range layouts {
		for _, device := range layout.Devices {
			point := Point{Namespace: device.Namespace, Device: device.Name}
			var chosen bool
			switch target.Kind {
			case inspect.KindRouter:
				chosen = layout.ID == target.ID && device.Side != inspect.SharedOutside
			case inspect.KindNetwork:
				chosen = device.NetworkID == target.ID
			default:
				point.MAC, point.Addresses = guestOn(device, layout, target)
				chosen = point.MAC != neutron.MAC{} || len(point.Addresses) > 0
			}
			if chosen && !slices.ContainsFunc(points, func(p Point) bool { return p.Namespace == point.Namespace && p.Device == point.Device }) {
				points = append(points, point)
			}
		}
	}
	if len(points) == 0 {
		return nil, fmt.Errorf("a device for %s is %w", target, inspect.ErrNotFound)
	}
	return points, nil
}

// guestOn says how a guest shows on a device. Outside, it is its floating IPs and, where those are routed, its own addresses.
// What SNAT has given the router's address cannot be told from other guests' traffic.
func guestOn(device inspect.Device, layout inspect.Layout, guest inspect.Target) (neutron.MAC, []netip.Addr) {
	if device.NetworkID == guest.NetworkID {
		return guest.MAC, guest.Addresses
	}
	behind := slices.ContainsFunc(layout.Devices, func(d inspect.Device) bool { return d.Side == inspect.Inside && d.NetworkID == guest.NetworkID })
	if !behind || device.Side != inspect.Outside && device.Side != inspect.SharedOutside {
		return neutron.MAC{}, nil
	}
	var addresses []netip.Addr
	for _, floating := range layout.FloatingIPs {
		if slices.Contains(guest.Addresses, floating.FixedAddress) {
			addresses = append(addresses, floating.Address)
		}
	}
	if device.Side == inspect.Outside { // on a shared device, they may be another tenant's too
		addresses = append(addresses, guest.Addresses...)
	}
	return neutron.MAC{}, addresses
}
