package standalone

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/google/uuid"

	"netagent/pkg/metadata"
	"netagent/pkg/neutron"
)

// topology is what a file comes to. It is never changed once it is built.
type topology struct {
	networks map[neutron.ID]*neutron.Network
	// routers leaves out those that are down.
	routers map[neutron.ID]*neutron.Router
	wiring  []NetworkWiring
	// chosen holds the addresses that the file left out.
	chosen choices
	logins map[neutron.ID]metadata.Login
	pools  map[neutron.ID]*pool
	// included holds the files that it names.
	included map[string]string
}

// surroundings are what a topology depends on, apart from its text.
type surroundings struct {
	dnsDomain string
	// former are the choices of addresses to prefer.
	former  choices
	include includer
	// dnsmasq is set if that answers DHCP.
	dnsmasq bool
	// held are the addresses that must not be chosen.
	held map[heldAddress]bool
}

// builder checks a file's entries against each other, and fills in what they leave out.
type builder struct {
	*checker
	surroundings

	networks    index[network]
	subnets     index[subnet]
	ports       index[port]
	routers     index[router]
	floatingIPs index[floatingIP]

	qosPolicies      index[neutron.QoSPolicy]
	firewallPolicies index[[]neutron.FirewallRule]
	firewallGroups   index[neutron.FirewallGroup]

	logins        map[neutron.ID]metadata.Login
	included      map[string]string
	includedBytes int

	// ids and devices hold the line of each id, and of each name on the host that is cut from one.
	ids      map[neutron.ID]int
	devices  map[string]int
	mappings map[mapping]int
	// requests are the addresses to choose, once all that the file names are taken.
	requests  []request
	addresses int
}

func build(text []byte, around surroundings) (*topology, *Error) {
	c := new(checker)
	root := c.parseYAML(text)
	if c.fault != nil {
		return nil, c.fault
	}
	entries := c.readFile(root)
	b := &builder{
		checker: c, surroundings: around, ids: map[neutron.ID]int{}, devices: map[string]int{}, mappings: map[mapping]int{},
		networks: newIndex[network]("network"), subnets: newIndex[subnet]("subnet"), ports: newIndex[port]("port"),
		routers: newIndex[router]("router"), floatingIPs: newIndex[floatingIP]("floating IP"),
		qosPolicies: newIndex[neutron.QoSPolicy]("QoS policy"), firewallPolicies: newIndex[[]neutron.FirewallRule]("firewall policy"),
		firewallGroups: newIndex[neutron.FirewallGroup]("firewall group"),
		logins:         map[neutron.ID]metadata.Login{}, included: map[string]string{},
	}
	each(c, entries.qosPolicies, b.addQoSPolicy)
	each(c, entries.firewallPolicies, b.addFirewallPolicy)
	each(c, entries.networks, b.addNetwork)
	each(c, entries.subnets, b.addSubnet)
	each(c, b.networks.all, b.addUplinkSubnet)
	each(c, entries.ports, b.addPort)
	each(c, entries.routers, b.addRouter)
	each(c, entries.floatingIPs, b.addFloatingIP)
	each(c, b.networks.all, b.addDHCPPort)
	chosen := b.chooseAddresses(b.former)
	each(c, b.floatingIPs.all, b.associate)
	each(c, b.routers.all, b.forwardFromGateway)
	each(c, entries.firewallGroups, b.addFirewallGroup)
	onHost := b.hostNetworks()
	if c.fault != nil {
		return nil, c.fault
	}
	built := &topology{
		networks: map[neutron.ID]*neutron.Network{}, routers: map[neutron.ID]*neutron.Router{},
		chosen: chosen, logins: b.logins, included: b.included, pools: map[neutron.ID]*pool{},
	}
	for i, n := range b.networks.all {
		built.networks[n.ID] = b.finishNetwork(n)
		built.wiring = append(built.wiring, n.wiring())
		if n.pool != nil {
			built.pools[n.ID] = n.finishPool()
		}
		built.wiring[i].Host = onHost[i]
	}
	for _, r := range b.routers.all {
		if r.up {
			built.routers[r.id] = r.finish()
		}
	}
	return built, nil
}

// each stops at the first fault, so that a step may rely on all before it.
func each[T any](c *checker, items []T, step func(T)) {
	for _, item := range items {
		if c.fault == nil {
			step(item)
		}
	}
}

// identity is how a resource is known.
type identity struct {
	id neutron.ID
	// name is empty for what the file does not name.
	name string
	line int
}

func (i identity) String() string { return fmt.Sprintf("%q", cmp.Or(i.name, string(i.id))) }

// index finds the resources of one kind by name or id.
type index[T any] struct {
	kind  string
	all   []*T
	byKey map[string]located[*T]
}

func newIndex[T any](kind string) index[T] {
	return index[T]{kind: kind, byKey: map[string]located[*T]{}}
}

// add gives the entry its identity. fallback stands for the name of one that has neither name nor id.
func (r *index[T]) add(b *builder, e entry, fallback string, resource *T) identity {
	seed := e.name.or(fallback)
	if seed == "" && !e.id.set() {
		b.fail(e.line, "a %s needs name", r.kind)
	}
	self := identity{id: e.id.or(deriveID(r.kind, seed)), name: e.name.value, line: e.line}
	if e.name.set() {
		if first, taken := r.byKey[self.name]; taken {
			b.fail(e.name.line, "there is a %s %s on line %d already", r.kind, self, first.line)
		}
		r.byKey[self.name] = located[*T]{resource, e.line}
	}
	if first, taken := b.ids[self.id]; taken && !e.id.set() {
		b.fail(e.line, "this %s repeats the one on line %d", r.kind, first)
	} else if taken {
		b.fail(e.id.line, "the id %s is used on line %d already", self.id, first)
	}
	b.ids[self.id] = e.line
	r.byKey[string(self.id)] = located[*T]{resource, e.line}
	r.all = append(r.all, resource)
	return self
}

func (r *index[T]) find(c *checker, reference located[string]) *T {
	found := r.byKey[reference.value].value
	if id, err := neutron.ParseID(reference.value); found == nil && err == nil {
		found = r.byKey[string(id)].value
	}
	if found == nil {
		c.fail(reference.line, "there is no %s %.64q", r.kind, reference.value)
	}
	return found
}

// reserveDevice refuses two ids that start alike, since a device is named after the start alone.
func (b *builder) reserveDevice(name string, line int) {
	if first, taken := b.devices[name]; taken {
		b.fail(line, "this id and the one on line %d both give the device name %s; make their first 11 characters differ", first, name)
	}
	b.devices[name] = line
}

// digest is the source of all that is derived. Changing it would rebuild and renumber every user's topology.
func digest(parts ...string) [sha256.Size]byte {
	return sha256.Sum256([]byte("netagent topology\x00" + strings.Join(parts, "\x00")))
}

func deriveID(parts ...string) neutron.ID {
	sum := digest(parts...)
	sum[6], sum[8] = sum[6]&0x0f|0x80, sum[8]&0x3f|0x80 // RFC 9562, version 8
	return neutron.ID(uuid.UUID(sum[:16]).String())
}

// deriveMAC varies five bytes. With Neutron's three, some of 10,000 ports would be sure to collide.
func deriveMAC(port neutron.ID) neutron.MAC {
	sum := digest("mac", string(port))
	sum[0] = 0xfa
	return neutron.MAC(sum[:6])
}

// distinct returns the values of a list in which none may repeat.
func distinct[T comparable](c *checker, what string, items []located[T]) (values []T) {
	lines := map[T]int{}
	for _, item := range items {
		if first, repeated := lines[item.value]; repeated {
			c.fail(item.line, "this %s repeats the one on line %d", what, first)
		}
		lines[item.value] = item.line
		values = append(values, item.value)
	}
	return values
}
