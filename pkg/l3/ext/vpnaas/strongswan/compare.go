package strongswan

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// step is a change and the way to make it.
type step struct {
	spec.Change
	make func() error
	// loads is the peer whose connections fail if charon refuses. Any other refusal is about something that has just gone.
	loads *peer
}

// comparison finds where one charon differs from a configuration.
type comparison struct {
	*session
	wanted configuration
	// changed are the connections that charon held with other settings.
	changed map[neutron.ID]bool
	// ofStarter are the connections that a stock agent has loaded.
	ofStarter []string
}

func isOwn(name string) bool { return strings.HasPrefix(name, ownPrefix) }

// ids lists the connections that have these children.
func ids(children []string) (all []neutron.ID) {
	for _, child := range children {
		id, _ := connectionOf(child)
		all = append(all, id)
	}
	slices.Sort(all)
	return slices.Compact(all)
}

func describe(what string, children []string) string {
	for _, id := range ids(children) {
		what += " " + string(id)
	}
	return what
}

func (p *peer) children() []string { return slices.Sorted(maps.Keys(p.config.Children)) }

// configSteps touch no SA. charon keeps the children of a configuration that is loaded again, unless they differ.
func (c *comparison) configSteps() (steps []step, err error) {
	held, err := c.configs()
	if err != nil {
		return nil, err
	}
	keys, err := c.keys()
	if err != nil {
		return nil, err
	}
	stays := func(name string) bool {
		return c.wanted.peers[name] != nil || slices.ContainsFunc(held[name], c.wanted.awaitsAddress)
	}
	c.changed = map[neutron.ID]bool{}
	for _, name := range slices.Sorted(maps.Keys(held)) {
		if !isOwn(name) {
			c.ofStarter = append(c.ofStarter, held[name]...)
			continue
		}
		for _, child := range held[name] {
			if id, _ := connectionOf(child); !c.wanted.hasChild(child) && !c.wanted.awaitsAddress(child) {
				c.changed[id] = true
			}
		}
		if !stays(name) {
			unload := func() error { return c.tell("unload-conn", selector{Name: name}) }
			steps = append(steps, step{Change: spec.Removed(spec.KindTunnel, describe("settings of", held[name])), make: unload})
		}
	}
	for _, name := range keys {
		if isOwn(name) && !stays(name) {
			unload := func() error { return c.tell("unload-shared", selector{ID: name}) }
			steps = append(steps, step{Change: spec.Removed(spec.KindTunnel, "key that is no longer used"), make: unload})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.wanted.peers)) {
		peer := c.wanted.peers[name]
		if !slices.Contains(keys, name) {
			load := func() error { return c.loadKey(name, peer) }
			steps = append(steps, step{spec.Added(spec.KindTunnel, describe("key of", peer.children())), load, peer})
		}
		if !slices.Equal(held[name], peer.children()) {
			load := func() error { return c.tell("load-conn", map[string]peerConfig{name: peer.config}) }
			steps = append(steps, step{spec.Added(spec.KindTunnel, describe("settings of", peer.children())), load, peer})
		}
	}
	return steps, nil
}

// saSteps end the SAs that no connection explains. An SA outlives its configuration, and would go on carrying.
func (c *comparison) saSteps(associations []named[ikeSA]) (steps []step) {
	end := func(what string, which selector) {
		which.Timeout = noWait
		steps = append(steps, step{Change: spec.Removed(spec.KindTunnel, what), make: func() error { return c.tell("terminate", which) }})
	}
	for _, association := range associations {
		sa := association.item
		var unwanted []childSA
		for _, key := range slices.Sorted(maps.Keys(sa.Children)) {
			if child := sa.Children[key]; !c.explains(sa, child) {
				unwanted = append(unwanted, child)
			}
		}
		if len(unwanted) == len(sa.Children) && !c.mayStayEmpty(association) {
			end("IKE SA with "+sa.RemoteHost, selector{IKEID: sa.ID, Force: true})
			continue
		}
		for _, child := range unwanted {
			if child.carries() {
				end(describe("child SA of", []string{child.Name}), selector{ChildID: child.ID})
			}
		}
	}
	return steps
}

// explains goes by the name for a child of netagent's, and for a stock agent's by what can be seen of it.
func (c *comparison) explains(sa ikeSA, child childSA) bool {
	id, own := connectionOf(child.Name)
	connection, wanted := c.wanted.connections[id]
	switch {
	case !wanted:
		return false
	case c.wanted.awaitsAddress(child.Name):
		return true
	case own:
		return c.wanted.hasChild(child.Name)
	}
	return !c.changed[id] && sa.joins(connection) && within(child.Local, connection.LocalCIDRs) && within(child.Remote, connection.PeerCIDRs)
}

// mayStayEmpty reports whether an IKE SA stays when it has no child that is wanted.
func (c *comparison) mayStayEmpty(association named[ikeSA]) bool {
	if isOwn(association.name) {
		return c.wanted.peers[association.name] != nil
	}
	// One that a peer has only begun has no name yet.
	if _, err := neutron.ParseID(association.name); err != nil {
		return true
	}
	// A stock agent's is renewed by another of the same name, which has no child at first.
	renews := func(connection neutron.SiteConnection) bool {
		return !c.changed[connection.ID] && association.item.joins(connection)
	}
	return len(association.item.Children) == 0 && slices.ContainsFunc(slices.Collect(maps.Values(c.wanted.connections)), renews)
}

func (sa ikeSA) joins(c neutron.SiteConnection) bool {
	return sa.Version == c.IKE.Version && sa.LocalHost == c.LocalAddress.String() &&
		(sa.RemoteHost == c.PeerAddress.String() || c.PeerAddress.IsUnspecified())
}

func (c childSA) carries() bool {
	return slices.Contains([]string{"INSTALLED", "UPDATING", "REKEYING", "RETRYING"}, c.State)
}

// within reports whether each traffic selector, such as "10.0.0.0/24[tcp/80]", lies in one of the subnets.
func within(selectors []string, subnets []netip.Prefix) bool {
	return !slices.ContainsFunc(selectors, func(selector string) bool {
		text, _, _ := strings.Cut(selector, "[")
		selected, err := netip.ParsePrefix(text)
		return err != nil || !slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool {
			return subnet.Bits() <= selected.Bits() && subnet.Contains(selected.Addr())
		})
	})
}

// take makes the steps, until one fails for another reason than charon's refusal.
func (r *Result) take(steps []step) error {
	for _, step := range steps {
		err := step.make()
		switch _, refused := errors.AsType[refusal](err); {
		case err == nil:
			r.Changes = append(r.Changes, step.Change)
		case !refused:
			return err
		case step.loads != nil:
			for _, id := range ids(step.loads.children()) {
				r.Tunnels[id] = Tunnel{Status: neutron.VPNError, Detail: err.Error()}
			}
		}
	}
	return nil
}
