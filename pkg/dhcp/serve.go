package dhcp

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"netagent/internal/queue"
	"netagent/pkg/dhcp/dnsmasq"
	"netagent/pkg/dhcp/store"
	guestdhcp "netagent/pkg/guest/dhcp"
	"netagent/pkg/guest/dns"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// errBehind means that a pass must come before a port can be declared.
var errBehind = errors.New("the network is not served as it was last fetched")

// dhcpInterface is a segment that has its port: one device, with the servers on it.
type dhcpInterface struct {
	segment
	namespace spec.Namespace
	device    string
	folder    string
	model     *model.Network
}

// serving is what a network's servers answer. It is never changed in place.
type serving struct {
	interfaces []dhcpInterface
	// fetchedAt names the answer that gave the subnets. It is zero for saved state.
	fetchedAt store.Sequence
	// unreached are the subnets with DHCP in which this host has no address.
	unreached []neutron.Subnet
	// instance is for the dnsmasq back end. One process serves all interfaces, since two could not share the namespace.
	instance dnsmasq.Instance
}

func (a *Agent) interfacesOf(id neutron.ID, l layout) (interfaces []dhcpInterface) {
	for _, s := range l.segments {
		if s.port != nil && !s.boundElsewhere {
			interfaces = append(interfaces, dhcpInterface{
				segment: s, namespace: namespaceOf(id), device: a.deviceOf(s.port.ID), folder: a.options.folderOf(id, s),
			})
		}
	}
	return interfaces
}

// describe builds each dhcpInterface's model, in which the subnets of other segments count as out of reach.
func (s Settings) describe(v store.View, interfaces []dhcpInterface, ports []*neutron.Port) *serving {
	next := &serving{interfaces: slices.Clone(interfaces), fetchedAt: v.FetchedAt}
	network := *v.Network
	network.Ports = make([]neutron.Port, len(ports))
	for i, p := range ports {
		network.Ports[i] = *p
	}
	for i, o := range interfaces {
		network.Subnets, network.NonLocalSubnets = nil, slices.Clone(v.Network.NonLocalSubnets)
		for _, subnet := range v.Network.Subnets {
			if subnet.SegmentID == o.segmentID {
				network.Subnets = append(network.Subnets, subnet)
			} else {
				network.NonLocalSubnets = append(network.NonLocalSubnets, subnet)
			}
		}
		next.interfaces[i].model = model.New(network, *o.port, s.forModel())
	}
	if s.Driver == Dnsmasq {
		network.Subnets, network.NonLocalSubnets = v.Network.Subnets, v.Network.NonLocalSubnets
		next.instance = s.dnsmasqInstance(network, next.interfaces)
	}
	for _, subnet := range v.Network.Subnets {
		if subnet.EnableDHCP && !slices.ContainsFunc(interfaces, func(o dhcpInterface) bool { return o.reaches(subnet.ID) }) {
			next.unreached = append(next.unreached, subnet)
		}
	}
	return next
}

func (s *serving) answers(p *neutron.Port) bool {
	return !slices.ContainsFunc(p.FixedIPs, segment{subnets: s.unreached}.holds)
}

func (s Settings) dnsmasqInstance(network neutron.Network, interfaces []dhcpInterface) dnsmasq.Instance {
	first := interfaces[0]
	instance := dnsmasq.Instance{
		Namespace: first.namespace, Folder: first.folder, MTU: network.MTU, Network: first.model, Devices: map[netip.Prefix]string{},
	}
	merged := *first.port
	merged.FixedIPs = nil
	for _, o := range interfaces {
		merged.FixedIPs = append(merged.FixedIPs, o.port.FixedIPs...)
		for _, subnet := range o.subnets {
			instance.Devices[subnet.CIDR] = o.device
		}
	}
	if len(interfaces) > 1 {
		network.Ports = slices.DeleteFunc(network.Ports, func(p neutron.Port) bool {
			return slices.ContainsFunc(interfaces, func(o dhcpInterface) bool { return o.port.ID == p.ID })
		})
		instance.Network = model.New(network, merged, s.forModel())
	}
	return instance
}

// withdraw keeps port notices from reaching the servers, and returns what they answered.
func (n *network) withdraw() *serving {
	n.publishing.Lock()
	defer n.publishing.Unlock()
	return n.serving.Swap(nil)
}

// serve has the interfaces answer for the ports as they are now, and then queues those to be declared.
func (a *Agent) serve(ctx context.Context, n *network, v store.View, interfaces []dhcpInterface, priority queue.Priority) ([]spec.Change, error) {
	changes, err := a.endStrayDnsmasqs(ctx, n, interfaces)
	if err != nil {
		return changes, err
	}
	next, versions, started, err := a.publish(ctx, n, v, interfaces)
	if changes = append(changes, started...); err != nil {
		return changes, err
	}
	proxies, metadataErr := a.serveMetadata(ctx, v, next.interfaces)
	// Ports that are left behind have their pass after the fetch that they wait for.
	owed, _ := a.store.MarkServed(n.id, v.FetchedAt, slices.DeleteFunc(versions, func(p *neutron.Port) bool { return !next.answers(p) }))
	a.outbox.add(n.id, owed, priority)
	a.logProblems(n, next.interfaces[0].model.Problems())
	return append(changes, proxies...), errors.Join(metadataErr, a.noteDevices(next.interfaces))
}

func (a *Agent) publish(
	ctx context.Context, n *network, v store.View, interfaces []dhcpInterface,
) (next *serving, versions []*neutron.Port, changes []spec.Change, err error) {
	n.publishing.Lock()
	defer n.publishing.Unlock()
	versions = a.store.Ports(n.id)
	next = a.options.describe(v, interfaces, versions)
	was := n.serving.Swap(next)
	if a.native == nil {
		changes, err = a.dnsmasq.Serve(ctx, next.instance)
		return next, versions, changes, err
	}
	if was != nil {
		for _, old := range was.interfaces {
			if !slices.ContainsFunc(interfaces, func(o dhcpInterface) bool { return o.device == old.device }) {
				a.native.stop(old)
			}
		}
	}
	for _, o := range next.interfaces {
		err = errors.Join(err, a.native.serve(o, true))
	}
	return next, versions, nil, err
}

// servePort is the native back end's way for one port's news. Its cost does not depend on the size of the network.
func (a *Agent) servePort(n *network, id neutron.ID) error {
	n.publishing.Lock()
	defer n.publishing.Unlock()
	was := n.serving.Load()
	if was == nil {
		return errBehind
	}
	next, now := *was, a.store.Port(n.id, id).Port
	next.interfaces = slices.Clone(was.interfaces)
	var errs []error
	for i := range next.interfaces {
		o := &next.interfaces[i]
		if o.port.ID == id {
			continue // it changes along with its device
		} else if now == nil {
			o.model = o.model.WithoutPort(id)
		} else {
			o.model = o.model.WithPort(*now)
		}
		errs = append(errs, a.native.serve(*o, next.fetchedAt != 0))
	}
	n.serving.Store(&next)
	if err := errors.Join(errs...); err != nil || now == nil || !next.answers(now) {
		return err
	}
	for _, problem := range next.interfaces[0].model.PortProblems(id) {
		a.logProblem(n.id, problem)
	}
	owed, behind := a.store.MarkServed(n.id, next.fetchedAt, []*neutron.Port{now})
	if a.outbox.add(n.id, owed, queue.Live); behind {
		return errBehind
	}
	return nil
}

// logProblems logs each problem once.
func (a *Agent) logProblems(n *network, problems []model.Problem) {
	var logged map[string]bool
	for _, problem := range problems {
		key := fmt.Sprint(problem.PortID, problem.Err)
		if !n.problems[key] {
			a.logProblem(n.id, problem)
		}
		if logged == nil {
			logged = map[string]bool{}
		}
		logged[key] = true
	}
	n.problems = logged
}

func (a *Agent) logProblem(network neutron.ID, problem model.Problem) {
	a.options.Logger.Warn("a DHCP setting is skipped", kindNetwork, network, "port", problem.PortID, "reason", problem.Err)
}

// endStrayDnsmasqs ends those that an earlier agent, back end or set of segments left.
func (a *Agent) endStrayDnsmasqs(ctx context.Context, n *network, interfaces []dhcpInterface) ([]spec.Change, error) {
	folders := a.foldersOf(n.id)
	if was := n.serving.Load(); was != nil {
		for _, o := range was.interfaces {
			folders = append(folders, o.folder)
		}
	}
	slices.Sort(folders)
	inUse := func(folder string) bool { return a.native == nil && folder == interfaces[0].folder }
	return a.endDnsmasqs(ctx, n.id, slices.DeleteFunc(slices.Compact(folders), inUse))
}

// noteDevices writes the file by which a stock agent knows what to unplug.
func (a *Agent) noteDevices(interfaces []dhcpInterface) (err error) {
	for _, o := range interfaces {
		path := filepath.Join(o.folder, "interface")
		if found, _ := a.options.Store.ReadFile(path); string(found) != o.device {
			err = errors.Join(err, a.options.Store.WriteFile(path, []byte(o.device), 0o644))
		}
	}
	return err
}

func (a *Agent) serveMetadata(ctx context.Context, v store.View, interfaces []dhcpInterface) ([]spec.Change, error) {
	service, first := a.options.Metadata, interfaces[0]
	if service == nil {
		return nil, nil
	}
	changes, err := a.options.endHaproxy(ctx, v.Network.ID)
	if !first.model.ServesMetadata() {
		service.Stop(first.namespace)
		return changes, err
	}
	endpoint := a.options.metadataEndpoint(v, interfaces)
	if endpoint.RouterID != "" {
		more, failure := a.options.endHaproxy(ctx, endpoint.RouterID)
		changes, err = append(changes, more...), errors.Join(err, failure)
	}
	return changes, errors.Join(err, service.Serve(first.namespace, endpoint))
}

// nativeServers are the native back end.
type nativeServers struct {
	dhcp *guestdhcp.Service
	dns  *dns.Resolver
}

func newNativeServers(options Options) *nativeServers {
	upstreams, _ := options.upstreams() // Run refuses bad ones
	return &nativeServers{
		dhcp: guestdhcp.New(guestdhcp.Options{Logger: options.Logger}),
		dns:  dns.New(dns.Options{Upstreams: upstreams, LocalResolver: options.LocalResolver, Host: monitor.Host, Logger: options.Logger}),
	}
}

func (s *nativeServers) serve(o dhcpInterface, confirmed bool) error {
	return errors.Join(
		s.dhcp.Serve(guestdhcp.Endpoint{Namespace: monitor.Namespace(o.namespace), Device: o.device, Network: o.model, Unconfirmed: !confirmed}),
		s.dns.Serve(dns.Endpoint{Namespace: monitor.Namespace(o.namespace), Device: o.device, Addresses: o.addresses(), Names: o.model}))
}

func (s *nativeServers) stop(o dhcpInterface) {
	s.dhcp.Stop(monitor.Namespace(o.namespace), o.device)
	s.dns.Stop(monitor.Namespace(o.namespace), o.device)
}
