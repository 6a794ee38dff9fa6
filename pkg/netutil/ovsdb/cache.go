package ovsdb

import "net"

const (
	// DeadVLAN holds a port until the L2 agent wires it.
	DeadVLAN = 4095

	// The owner is noted on the Port row. The L2 agent follows the Interface row's external_ids, and so sees nothing.
	ownerKey  = "netagent-namespace"
	idKey     = "iface-id"
	macKey    = "attached-mac"
	statusKey = "iface-status"
)

// Port is a Port row together with the Interface row of the same name.
type Port struct {
	Name string
	// Owner is the namespace that the port was plugged into, or is empty.
	Owner string
	// ID and MAC are what the L2 agent knows the port by.
	ID, MAC  string
	Internal bool
	// Tag is zero if there is none.
	Tag int
	// Fault is why ovs-vswitchd could not open the device.
	Fault string

	portUUID, interfaceUUID string
}

// Bridge is a Bridge row.
type Bridge struct {
	Name string
	// Userspace is true on the netdev datapath.
	Userspace bool
}

// cache mirrors the monitored rows.
type cache struct {
	appliedEpoch int64
	bridges      map[string]Bridge // by UUID
	ports        map[string]*Port  // by name
	byUUID       map[string]*Port
	owned        map[string]map[*Port]struct{}
	macs         map[[6]byte]int // how many ports have each
}

func newCache() *cache {
	return &cache{
		bridges: map[string]Bridge{}, ports: map[string]*Port{}, byUUID: map[string]*Port{},
		owned: map[string]map[*Port]struct{}{}, macs: map[[6]byte]int{},
	}
}

// apply returns the names of the ports that changed in more than their tag, and of those that left the dead VLAN.
func (c *cache) apply(changes update) (changed, wired []string) {
	before := map[string]Port{}
	note := func(name string) {
		if _, noted := before[name]; !noted {
			before[name] = c.port(name)
		}
	}
	for _, change := range changes.Root {
		if change.New != nil {
			c.appliedEpoch = change.New.AppliedEpoch
		}
	}
	for uuid, change := range changes.Bridge {
		delete(c.bridges, uuid)
		if change.New != nil {
			c.bridges[uuid] = Bridge{Name: change.New.Name, Userspace: change.New.DatapathType == "netdev"}
		}
	}
	// All old rows go first, because one update may delete a row and insert another of the same name.
	for _, table := range []tableUpdate{changes.Port, changes.Interface} {
		for uuid := range table {
			if port := c.byUUID[uuid]; port != nil {
				note(port.Name)
				c.drop(port, uuid)
			}
		}
	}
	for uuid, change := range changes.Port {
		if row := change.New; row != nil && uuid != "" {
			note(row.Name)
			port := c.entry(row.Name, uuid)
			port.portUUID = uuid
			port.Tag = row.Tag.value
			c.setOwner(port, row.ExternalIDs.get(ownerKey))
		}
	}
	for uuid, change := range changes.Interface {
		if row := change.New; row != nil && uuid != "" {
			note(row.Name)
			port := c.entry(row.Name, uuid)
			port.interfaceUUID = uuid
			port.Internal = row.Type == "internal"
			port.Fault = row.Error.value
			port.ID = row.ExternalIDs.get(idKey)
			c.setMAC(port, row.ExternalIDs.get(macKey))
		}
	}
	for name, old := range before {
		now := c.port(name)
		if old.Tag == DeadVLAN && now.Tag != DeadVLAN && now.portUUID == old.portUUID {
			wired = append(wired, name)
		}
		old.Tag = now.Tag
		if old != now {
			changed = append(changed, name)
		}
	}
	return changed, wired
}

func (c *cache) port(name string) Port {
	if port := c.ports[name]; port != nil {
		return *port
	}
	return Port{}
}

func (c *cache) entry(name, uuid string) *Port {
	if c.ports[name] == nil {
		c.ports[name] = &Port{Name: name}
	}
	c.byUUID[uuid] = c.ports[name]
	return c.ports[name]
}

func (c *cache) drop(port *Port, uuid string) {
	delete(c.byUUID, uuid)
	if port.portUUID == uuid {
		port.portUUID = ""
		c.setOwner(port, "")
	}
	if port.interfaceUUID == uuid {
		port.interfaceUUID = ""
		c.setMAC(port, "")
	}
	if port.portUUID == "" && port.interfaceUUID == "" {
		delete(c.ports, port.Name)
	}
}

func (c *cache) setMAC(port *Port, text string) {
	count := func(text string, by int) {
		if parsed, err := net.ParseMAC(text); err == nil && len(parsed) == 6 {
			mac := [6]byte(parsed)
			c.macs[mac] += by
			if c.macs[mac] == 0 {
				delete(c.macs, mac)
			}
		}
	}
	count(port.MAC, -1)
	count(text, 1)
	port.MAC = text
}

func (c *cache) setOwner(port *Port, owner string) {
	delete(c.owned[port.Owner], port)
	if len(c.owned[port.Owner]) == 0 {
		delete(c.owned, port.Owner)
	}
	port.Owner = owner
	if owner == "" {
		return
	}
	if c.owned[owner] == nil {
		c.owned[owner] = map[*Port]struct{}{}
	}
	c.owned[owner][port] = struct{}{}
}
