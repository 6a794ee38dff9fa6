package top

import (
	"fmt"
	"slices"
	"time"

	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
)

// guestKey is a port, or else a sender.
type guestKey struct {
	network, port neutron.ID
	sender
}

// comparison makes a Result of two readings.
type comparison struct {
	over time.Duration
	// ports are by each of their addresses and by MAC.
	ports  map[guestKey]*inspect.Target
	guests map[guestKey]*Guest
	// requests are by network.
	requests map[neutron.ID]Requests
	notes    []string
}

func compare(layouts []inspect.Layout, before, after reading, tracked connections, ports []inspect.Target) Result {
	c := comparison{
		over: after.guests.at.Sub(before.guests.at), ports: map[guestKey]*inspect.Target{}, guests: map[guestKey]*Guest{},
		requests: map[neutron.ID]Requests{},
	}
	for i, port := range ports {
		c.ports[guestKey{network: port.NetworkID, sender: sender{mac: port.MAC}}] = &ports[i]
		for _, address := range port.Addresses {
			c.ports[guestKey{network: port.NetworkID, sender: sender{address: address}}] = &ports[i]
		}
	}
	c.addMetered(before.guests, after.guests)
	result := Result{At: after.guests.at, Seconds: c.over.Seconds(), Routers: []Router{}, Networks: []Network{}, Guests: []Guest{}}
	for i, layout := range layouts {
		if layout.Kind == inspect.KindRouter {
			result.Routers = append(result.Routers, c.router(layout, before.routers[i], after.routers[i], tracked[layout.ID]))
		} else {
			result.Networks = append(result.Networks, Network{layout.ID, layout.Label, c.requests[layout.ID]})
		}
	}
	for _, guest := range c.guests {
		if _, counted := tracked[guest.RouterID]; counted && guest.Connections == nil {
			guest.Connections = new(0)
		}
		if !guest.Idle() {
			result.Guests = append(result.Guests, *guest)
		}
	}
	if skipped := len(layouts) - len(tracked); skipped > 0 {
		c.notes = append(c.notes, fmt.Sprintf("the connections of the %d routers with the fewest are not split by guest: name a router to see them", skipped))
	}
	slices.Sort(c.notes)
	result.Notes = append([]string{}, slices.Compact(c.notes)...)
	return result
}

// guest finds or adds a row.
func (c *comparison) guest(network neutron.ID, seen sender) *Guest {
	key, row := guestKey{network: network, sender: seen}, Guest{NetworkID: network, Address: seen.address, MAC: seen.mac}
	if port := c.ports[key]; port != nil {
		key = guestKey{network: network, port: port.ID}
		row = Guest{PortID: port.ID, Label: port.Label, InstanceID: port.InstanceID, Owner: port.Owner, MAC: port.MAC, NetworkID: network}
		if len(port.Addresses) > 0 {
			row.Address = port.Addresses[0]
		}
	}
	if c.guests[key] == nil {
		c.guests[key] = &row
	}
	return c.guests[key]
}

// addMetered joins what each namespace saw of a guest. Several may see one frame that it sent: a broadcast, or what a
// distributed router passes on to its central part. So of those the largest count holds.
func (c *comparison) addMetered(before, after meterReading) {
	type view struct {
		owner     *inspect.Layout
		namespace string
		network   neutron.ID
		guest     *Guest
	}
	views := map[view]counts{}
	for entry, now := range after.counts {
		device, moved := entry.device, now.plus(before.counts[entry], -1)
		whole := view{owner: device.owner, namespace: device.Namespace, network: device.NetworkID}
		views[whole] = views[whole].plus(moved, 1)
		if entry.guest != (sender{}) {
			one := whole
			one.guest = c.guest(device.NetworkID, entry.guest)
			views[one] = views[one].plus(moved, 1)
		} else if now.Guests >= maxGuests {
			c.notes = append(c.notes, fmt.Sprintf("%s has more than %d addresses at work, and the rest are not listed",
				device.owner.Call(device.owner.Kind, device.owner.ID), maxGuests))
		}
	}
	sentPackets := map[*Guest]float64{}
	for v, moved := range views {
		perSecond := func(count uint64) float64 { return rate(0, count, c.over) }
		requests := Requests{DHCP: perSecond(moved.DHCP), Metadata: perSecond(moved.Metadata)}
		isRouter := v.owner.Kind == inspect.KindRouter
		if !isRouter { // what passes a router is for another resolver
			requests.DNS = perSecond(moved.DNS)
		}
		if v.guest == nil {
			c.requests[v.network] = c.requests[v.network].join(requests)
			continue
		}
		v.guest.Requests = v.guest.join(requests)
		if isRouter && moved.SentPackets+moved.ReceivedPackets > 0 {
			v.guest.RouterID = max(v.guest.RouterID, v.owner.ID)
			v.guest.InBits += perSecond(8 * moved.ReceivedBytes)
			v.guest.OutBits = max(v.guest.OutBits, perSecond(8*moved.SentBytes))
			v.guest.Packets += perSecond(moved.ReceivedPackets)
			sentPackets[v.guest] = max(sentPackets[v.guest], perSecond(moved.SentPackets))
		}
	}
	for guest, packets := range sentPackets {
		guest.Packets += packets
	}
}

// join takes two namespaces' views of the same senders.
func (r Requests) join(other Requests) Requests {
	return Requests{max(r.DHCP, other.DHCP), max(r.DNS, other.DNS), max(r.Metadata, other.Metadata)}
}

func (c *comparison) router(layout inspect.Layout, before, after routerCounters, tracked map[onNetwork]int) Router {
	row := Router{ID: layout.ID, Label: layout.Label}
	for _, err := range []error{before.err, after.err} {
		if namespace.IgnoreMissing(err) != nil {
			c.notes = append(c.notes, fmt.Sprintf("%s cannot be read: %v", layout.Call(layout.Kind, layout.ID), err))
		}
		if err != nil {
			return row
		}
	}
	over := after.at.Sub(before.at)
	row.InBits = rate(8*before.inBytes, 8*after.inBytes, over)
	row.OutBits = rate(8*before.outBytes, 8*after.outBytes, over)
	row.Packets = rate(before.packets, after.packets, over)
	row.Connections = &after.connections
	row.DropsBy = DropsBy{
		Firewall:  rate(before.firewallDrops, after.firewallDrops, over),
		Conntrack: rate(before.conntrackDrops, after.conntrackDrops, over),
		Device:    rate(before.deviceDrops, after.deviceDrops, over),
	}
	guestOf := func(at onNetwork) *Guest {
		guest := c.guest(at.network, sender{address: at.address})
		guest.RouterID = max(guest.RouterID, layout.ID)
		return guest
	}
	for address, packets := range after.limitDrops {
		row.DropsBy.RateLimit += rate(before.limitDrops[address], packets, over)
	}
	for _, floating := range layout.FloatingIPs {
		drops := rate(before.limitDrops[floating.Address], after.limitDrops[floating.Address], over)
		if at, found := guestAt(layout, floating.FixedAddress); found && drops > 0 {
			guestOf(at).Drops += drops
		}
	}
	row.Drops = row.DropsBy.Firewall + row.DropsBy.RateLimit + row.DropsBy.Conntrack + row.DropsBy.Device
	for at, count := range tracked {
		guest := guestOf(at)
		guest.Connections = new(int(guest.figure("connections")) + count)
	}
	networks := map[neutron.ID]Requests{}
	for _, device := range layout.Devices {
		if device.Side == inspect.Inside {
			networks[device.NetworkID] = c.requests[device.NetworkID]
		}
	}
	for _, requests := range networks {
		row.Requests = Requests{row.DHCP + requests.DHCP, row.DNS + requests.DNS, row.Metadata + requests.Metadata}
	}
	return row
}
