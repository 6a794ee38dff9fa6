package dhcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/guest/model"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// dhcpInterface is a segment that has its port: one device, with the servers on it.
type dhcpInterface struct {
	segment
	namespace spec.Namespace
	device    string
	folder    string
	model     *model.Network
}

// served is what a network's servers answer. It is never changed in place.
type served struct {
	// network lacks its ports.
	network    *neutron.Network
	interfaces []dhcpInterface
	// fetchedAt names the answer that gave the subnets. It is zero for saved state.
	fetchedAt store.Sequence
	// unreached are the subnets with DHCP in which this host has no address.
	unreached []neutron.Subnet
}

func (s *served) confirmed() bool { return s.fetchedAt != 0 }

func (s *served) answers(p *neutron.Port) bool {
	return !slices.ContainsFunc(p.FixedIPs, segment{subnets: s.unreached}.holds)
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

// view returns the network without its ports, and with the subnets of other segments out of reach.
func (i dhcpInterface) view(whole *neutron.Network) neutron.Network {
	network := *whole
	network.Ports, network.Subnets, network.NonLocalSubnets = nil, nil, slices.Clone(whole.NonLocalSubnets)
	for _, subnet := range whole.Subnets {
		if subnet.SegmentID == i.segmentID {
			network.Subnets = append(network.Subnets, subnet)
		} else {
			network.NonLocalSubnets = append(network.NonLocalSubnets, subnet)
		}
	}
	return network
}

// planServed builds each interface's model.
func (s Settings) planServed(v store.View, interfaces []dhcpInterface, ports []*neutron.Port) *served {
	next := &served{network: v.Network, interfaces: slices.Clone(interfaces), fetchedAt: v.FetchedAt}
	for i, iface := range interfaces {
		next.interfaces[i].model = model.New(withPorts(new(iface.view(v.Network)), ports), *iface.port, s.GuestSettings)
	}
	for _, subnet := range v.Network.Subnets {
		if subnet.EnableDHCP && !slices.ContainsFunc(interfaces, func(iface dhcpInterface) bool { return iface.reaches(subnet.ID) }) {
			next.unreached = append(next.unreached, subnet)
		}
	}
	return next
}

func withPorts(network *neutron.Network, ports []*neutron.Port) neutron.Network {
	whole := *network
	whole.Ports = make([]neutron.Port, len(ports))
	for i, p := range ports {
		whole.Ports[i] = *p
	}
	return whole
}

// serve has the interfaces answer for the ports as they are now, and then queues those to be reported ready.
func (a *Agent) serve(ctx context.Context, n *network, v store.View, interfaces []dhcpInterface, priority queue.Priority) ([]spec.Change, error) {
	changes, err := a.endDnsmasqs(ctx, n.id, a.leftoverFolders(n, interfaces))
	if err != nil {
		return changes, err
	}
	next, ports, started, err := a.publish(ctx, n, v, interfaces)
	changes = append(changes, started...)
	if errors.Is(err, child.ErrUnseen) {
		// The guests that such a dnsmasq knows get their leases, and need their metadata.
		proxies, metadataErr := a.serveMetadata(ctx, v, next.interfaces)
		return append(changes, proxies...), errors.Join(err, metadataErr)
	} else if err != nil {
		return changes, err
	}
	proxies, metadataErr := a.serveMetadata(ctx, v, next.interfaces)
	answered := slices.DeleteFunc(ports, func(p *neutron.Port) bool { return !next.answers(p) })
	// Ports that are left behind have their apply after the fetch that they wait for.
	unreported, _ := a.store.MarkServed(n.id, v.FetchedAt, answered)
	a.ready.add(n.id, unreported, priority)
	a.logProblems(n, next.interfaces[0].model.Problems())
	return append(changes, proxies...), errors.Join(metadataErr, a.writeInterfaceFiles(next.interfaces))
}

// publish reads the ports under the lock, so that it never undoes a later SetPort.
func (a *Agent) publish(
	ctx context.Context, n *network, v store.View, interfaces []dhcpInterface,
) (next *served, ports []*neutron.Port, changes []spec.Change, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	ports = a.store.Ports(n.id)
	next = a.options.planServed(v, interfaces, ports)
	n.served.Store(next)
	n.published = false
	changes, err = a.backend.Serve(ctx, next, ports)
	n.published = err == nil
	return next, ports, changes, err
}

// servePort is serve for one port. After an error the network needs an apply.
func (a *Agent) servePort(n *network, id neutron.ID) error {
	next, port, err := a.backend.SetPort(n, id)
	if err != nil || port == nil || !next.answers(port) {
		return err
	}
	for _, problem := range next.interfaces[0].model.PortProblems(id) {
		a.logProblem(n.id, problem)
	}
	unreported, behind := a.store.MarkServed(n.id, next.fetchedAt, []*neutron.Port{port})
	a.ready.add(n.id, unreported, queue.Live)
	if behind {
		return errNeedsApply
	}
	return nil
}

// logProblems logs only the problems that are new since the last apply.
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
	a.options.Logger.Warn("a DHCP setting is skipped", inspect.KindNetwork, network, "port", problem.PortID, "reason", problem.Err)
}

// leftoverFolders lists where an earlier agent, back end or set of segments may have left a dnsmasq.
func (a *Agent) leftoverFolders(n *network, interfaces []dhcpInterface) []string {
	inUse := a.backend.DnsmasqFolder(interfaces)
	return slices.DeleteFunc(a.foldersOf(n.id, n.served.Load()), func(folder string) bool { return folder == inUse })
}

// writeInterfaceFiles tells a stock agent what to unplug.
func (a *Agent) writeInterfaceFiles(interfaces []dhcpInterface) (err error) {
	for _, iface := range interfaces {
		path := filepath.Join(iface.folder, "interface")
		if found, _ := a.options.Store.ReadFile(path); string(found) != iface.device {
			err = errors.Join(err, a.options.Store.WriteFile(path, []byte(iface.device), 0o644))
		}
	}
	return err
}

func (a *Agent) serveMetadata(ctx context.Context, v store.View, interfaces []dhcpInterface) ([]spec.Change, error) {
	first := interfaces[0]
	changes, err := a.stock.EndProxy(ctx, v.Network.ID)
	if !first.model.ServesMetadata() {
		a.options.Metadata.Stop(first.namespace)
		return changes, err
	}
	endpoint := a.options.metadataEndpoint(v, interfaces)
	if endpoint.RouterID != "" {
		ended, endErr := a.stock.EndProxy(ctx, endpoint.RouterID)
		changes = append(changes, ended...)
		err = errors.Join(err, endErr)
	}
	proxyConfig := a.stock.ProxyConfig(cmp.Or(endpoint.RouterID, v.Network.ID))
	return changes, errors.Join(err, a.options.Metadata.Serve(first.namespace, endpoint, proxyConfig))
}
