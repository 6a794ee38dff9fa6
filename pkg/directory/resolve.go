package directory

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

const (
	// longPrefix is the length from which the start of an ID counts as much as a name. A shorter one, such as "db", is
	// more likely a name.
	longPrefix = 8
	// choicesListed bounds the answer to a name that very many have.
	choicesListed = 10
)

// fit is how well a text names something. Only those with the best fit count. A whole ID comes first, so that no
// tenant can put its own resource in another's place by a name.
type fit int

const (
	noFit fit = iota
	shortPrefixFit
	otherCaseFit
	nameFit
	wholeIDFit
)

// namespaceKinds gives the kind of resource that a namespace is named after.
var namespaceKinds = map[string]string{
	"qrouter": inspect.KindRouter, "snat": inspect.KindRouter, "qdhcp": inspect.KindNetwork, "fip": inspect.KindNetwork,
}

// search gathers what fits a query.
type search struct {
	*Snapshot
	query   inspect.Query
	subject inspect.Subject
	lower   string
	// networks are those that the query allows.
	networks map[neutron.ID][]neutron.Subnet

	best  fit
	found []inspect.Target
}

// Resolve returns the one thing that a query means. The error may match inspect.ErrNotFound or inspect.ErrAmbiguous.
func (d Directory) Resolve(ctx context.Context, query inspect.Query) (inspect.Target, error) {
	return d.Snapshot().Resolve(ctx, query)
}

// Resolve goes by what the roles know if the server does not answer in time.
func (s *Snapshot) Resolve(ctx context.Context, query inspect.Query) (inspect.Target, error) {
	subject, err := inspect.ParseSubject(query.Text)
	if err != nil {
		return inspect.Target{}, err
	}
	query.Text = inspect.Text(strings.TrimSpace(query.Text))
	if prefix, rest, _ := strings.Cut(query.Text, "-"); namespaceKinds[prefix] != "" && isID(rest) {
		query.Text = rest
	}
	f := &search{Snapshot: s, query: query, subject: subject, lower: strings.ToLower(query.Text), networks: s.Subnets()}
	if err := f.narrowNetworks(); err != nil {
		return inspect.Target{}, err
	}
	if !f.byAddress() {
		f.resources()
	}
	var serverErr error
	if f.wants(inspect.KindPort) {
		f.ports()
		f.floatingIPs()
		serverErr = f.askServer(ctx)
	}
	return f.result(serverErr)
}

func isID(text string) bool {
	_, err := neutron.ParseID(text)
	return err == nil
}

func (f *search) wants(kind string) bool {
	return len(f.query.Kinds) == 0 || slices.Contains(f.query.Kinds, kind)
}

func (f *search) byAddress() bool {
	return f.subject.Address.IsValid() || f.subject.MAC != neutron.MAC{}
}

func (f *search) allows(network neutron.ID) bool {
	_, allowed := f.networks[network]
	return allowed || f.query.Network == ""
}

func (f *search) narrowNetworks() error {
	if f.query.Network == "" {
		return nil
	}
	text := inspect.Text(strings.TrimSpace(f.query.Network))
	fitOf := func(id neutron.ID) fit {
		return max(fitOfID(strings.ToLower(text), string(id)), fitOfName(text, f.Label(id).Name))
	}
	best := noFit
	for id := range f.networks {
		best = max(best, fitOf(id))
	}
	if best == noFit {
		return fmt.Errorf("network %q is %w", text, inspect.ErrNotFound)
	}
	maps.DeleteFunc(f.networks, func(id neutron.ID, _ []neutron.Subnet) bool { return fitOf(id) != best })
	return nil
}

func fitOfID(lower, id string) fit {
	switch {
	case !strings.HasPrefix(id, lower):
		return noFit
	case len(lower) == len(id):
		return wholeIDFit
	case len(lower) >= longPrefix:
		return nameFit
	}
	return shortPrefixFit
}

func fitOfName(text, name string) fit {
	switch name = strings.TrimSpace(name); {
	case text == name:
		return nameFit
	case strings.EqualFold(text, name):
		return otherCaseFit
	}
	return noFit
}

func (f *search) offer(how fit, target inspect.Target) {
	if how == noFit || how < f.best {
		return
	}
	if target.ProjectID == "" {
		target.ProjectID = f.Label(target.NetworkID).ProjectID
	}
	if !strings.HasPrefix(strings.ToLower(target.ProjectID), strings.ToLower(strings.TrimSpace(f.query.Project))) {
		return
	}
	if how > f.best {
		f.best = how
		f.found = nil
	}
	f.found = append(f.found, target)
}

func (f *search) resources() {
	kinds := map[neutron.ID]string{}
	for id := range f.networks {
		kinds[id] = inspect.KindNetwork
	}
	for id, resource := range f.Resources {
		if f.query.Network == "" || f.onAllowedNetwork(f.Router(id)) {
			kinds[id] = resource.Kind
		}
	}
	for id, kind := range kinds {
		if label := f.Label(id); f.wants(kind) {
			f.offer(max(fitOfID(f.lower, string(id)), fitOfName(f.query.Text, label.Name)), inspect.Target{Kind: kind, ID: id, Label: label})
		}
	}
}

func (f *search) onAllowedNetwork(router *neutron.Router) bool {
	return router != nil && slices.ContainsFunc(router.Ports(), func(port neutron.RouterPort) bool { return f.allows(port.NetworkID) })
}

func (f *search) ports() {
	for _, port := range f.allPorts() {
		if how := f.fitOfPort(port); how != noFit && f.allows(port.NetworkID) {
			f.offer(how, inspect.TargetOf(port))
		}
	}
}

func (f *search) fitOfPort(port *neutron.Port) fit {
	if f.byAddress() {
		// A floating IP has a port of its own on the external network, which is no guest.
		if port.MAC == f.subject.MAC || port.HasAddress(f.subject.Address) && port.DeviceOwner != neutron.OwnerFloatingIP {
			return nameFit
		}
		return noFit
	}
	how := fitOfID(f.lower, string(port.ID))
	if f.lower == port.ID.Device("tap") {
		return wholeIDFit
	}
	// The device and the name of the cloud's own ports are those of a router or an agent.
	if strings.HasPrefix(port.DeviceOwner, "network:") {
		return how
	}
	// A tenant may write anything into device_id, so it never counts for more than a name.
	how = max(how, min(nameFit, fitOfID(f.lower, port.DeviceID)), fitOfName(f.query.Text, inspect.Text(port.Name)))
	for _, assignment := range port.DNSAssignments {
		how = max(how, fitOfName(f.query.Text, assignment.Hostname))
	}
	return how
}

// floatingIPs also finds a port that only its floating IP tells of.
func (f *search) floatingIPs() {
	for _, router := range f.Routers {
		for _, floating := range router.PortForwardingIPs {
			if floating.Address == f.subject.Address && f.onAllowedNetwork(router) {
				f.offer(nameFit, inspect.Target{Kind: inspect.KindRouter, ID: router.ID, Label: f.Label(router.ID), Floating: floating.Address})
			}
		}
		for _, floating := range router.FloatingIPs {
			network := NetworkBehind(router, floating.FixedAddress)
			if floating.Address == f.subject.Address && (f.allows(network) || router.GatewayPort != nil && f.allows(router.GatewayPort.NetworkID)) {
				target := f.behind(router, network, floating)
				target.Floating = floating.Address
				f.offer(nameFit, target)
			} else if _, listed := f.Networks[network]; !listed && f.allows(network) && !f.byAddress() {
				f.offer(fitOfID(f.lower, string(floating.PortID)), f.behind(router, network, floating))
			}
		}
	}
}

func (f *search) behind(router *neutron.Router, network neutron.ID, floating neutron.FloatingIP) inspect.Target {
	for _, port := range f.Ports(network) {
		if port.ID == floating.PortID {
			return inspect.TargetOf(port)
		}
	}
	return inspect.Target{
		Kind: inspect.KindPort, ID: floating.PortID, Label: inspect.Label{ProjectID: f.Label(router.ID).ProjectID},
		NetworkID: network, Addresses: []netip.Addr{floating.FixedAddress},
	}
}

// NetworkBehind returns the network of the router's interface that an address is on, if there is one.
func NetworkBehind(router *neutron.Router, address netip.Addr) neutron.ID {
	for _, port := range router.Interfaces {
		if _, holds := SubnetOf(port.Subnets, address); holds {
			return port.NetworkID
		}
	}
	return ""
}

// askServer looks for what the roles cannot know: the guests of a network that has its DHCP elsewhere, and a port's
// new name or instance, of which the server sends no notice.
func (f *search) askServer(ctx context.Context) error {
	timeout := searchTimeout
	if len(f.found) > 0 {
		timeout = ServerTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if f.subject.Address.IsValid() {
		return f.askForAddress(ctx)
	}
	networks := slices.Sorted(maps.Keys(f.networks))
	if f.best >= nameFit {
		// Another project's guest may have the same name, where only its router is here.
		networks = slices.DeleteFunc(networks, func(id neutron.ID) bool { return f.Networks[id].Network != nil })
	}
	if f.best == wholeIDFit || len(networks) == 0 {
		return nil
	}
	searches := []neutron.PortFilter{{NetworkIDs: networks, Name: f.query.Text}}
	if f.byAddress() {
		searches = []neutron.PortFilter{{NetworkIDs: networks, MAC: f.subject.MAC}}
	} else if id, err := neutron.ParseID(f.lower); err == nil {
		searches = []neutron.PortFilter{{NetworkIDs: networks, ID: id}, {NetworkIDs: networks, DeviceID: f.lower}}
	}
	for _, one := range searches {
		ports, err := f.SearchPorts(ctx, one)
		f.offerFetched(ports)
		if err != nil || len(ports) > 0 {
			return err
		}
	}
	return nil
}

func (f *search) offerFetched(ports []neutron.Port) {
	for _, port := range ports {
		f.Fetched[port.ID] = &port
		f.found = slices.DeleteFunc(f.found, func(known inspect.Target) bool { return known.ID == port.ID && !known.Floating.IsValid() })
		f.offer(f.fitOfPort(&port), inspect.TargetOf(&port))
	}
}

// askForAddress takes any address on a router's subnet for a guest's if the server cannot be asked, and none is known.
func (f *search) askForAddress(ctx context.Context) error {
	address := f.subject.Address
	var networks []neutron.ID
	for _, router := range f.Routers {
		network := NetworkBehind(router, address)
		if _, listed := f.Networks[network]; network != "" && !listed && f.allows(network) && !slices.Contains(networks, network) {
			networks = append(networks, network)
		}
	}
	if len(networks) == 0 {
		return nil
	}
	ports, err := f.SearchPorts(ctx, neutron.PortFilter{NetworkIDs: networks, Address: address})
	f.offerFetched(ports)
	if err != nil && len(f.found) == 0 {
		for _, network := range networks {
			f.offer(nameFit, inspect.Target{Kind: inspect.KindPort, NetworkID: network, Addresses: []netip.Addr{address}})
		}
	}
	return err
}

func (f *search) result(serverErr error) (inspect.Target, error) {
	what := fmt.Sprintf("%q", f.query.Text)
	if len(f.query.Kinds) == 1 {
		what = f.query.Kinds[0] + " " + what
	}
	switch {
	case len(f.found) == 1:
		return f.found[0], nil
	case len(f.found) == 0 && serverErr != nil:
		return inspect.Target{}, fmt.Errorf("%s is %w, as far as can be told without the server: %w", what, inspect.ErrNotFound, serverErr)
	case len(f.found) == 0:
		return inspect.Target{}, fmt.Errorf("%s is %w", what, inspect.ErrNotFound)
	}
	slices.SortFunc(f.found, func(a, b inspect.Target) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.NetworkID, b.NetworkID), cmp.Compare(a.ID, b.ID))
	})
	var choices strings.Builder
	for _, target := range f.found[:min(len(f.found), choicesListed)] {
		choices.WriteString("\n  " + f.describe(target))
	}
	if more := len(f.found) - choicesListed; more > 0 {
		fmt.Fprintf(&choices, "\n  and %d more", more)
	}
	kinds := "things"
	if kind := f.found[0].Kind; kind == f.found[len(f.found)-1].Kind {
		kinds = kind + "s"
	}
	return inspect.Target{}, fmt.Errorf("%q fits %d %s; %w by its ID, --project or --network:%s",
		f.query.Text, len(f.found), kinds, inspect.ErrAmbiguous, &choices)
}

func (f *search) describe(target inspect.Target) string {
	words := []string{target.Kind}
	if target.ID != "" {
		words = append(words, string(target.ID))
	}
	if target.Name != "" {
		words = append(words, fmt.Sprintf("%q", target.Name))
	}
	if len(target.Addresses) > 0 {
		words = append(words, target.Addresses[0].String())
	}
	if target.NetworkID != "" {
		words = append(words, "on", f.Label(target.NetworkID).Call(inspect.KindNetwork, target.NetworkID))
	}
	if target.ProjectID != "" {
		words = append(words, "of project", target.ProjectID)
	}
	return strings.Join(words, " ")
}
