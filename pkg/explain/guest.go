package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"netagent/internal/panics"
	"netagent/pkg/directory"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// portHosts gives the host to which each port is bound.
type portHosts map[neutron.ID]string

// machine is a guest at one of its addresses.
type machine struct {
	inspect.Target
	address netip.Addr
	// subnets are its network's, and subnet is the zero value if none of them has the address.
	subnets []neutron.Subnet
	subnet  neutron.Subnet
	// port is nil if only the address is known.
	port *neutron.Port
	// services are the routers' and the DHCP ports of its network.
	services []*neutron.Port
	hosts    portHosts
	// fresh says that the server has just described the port, and servicesFresh the services. Otherwise statuses and
	// hosts are old, since it tells no agent of a change in them.
	fresh, servicesFresh bool
	serverErr            error
}

var serviceOwners = []string{
	neutron.OwnerDHCP, neutron.OwnerRouterInterface, neutron.OwnerHAReplicatedInterface, neutron.OwnerDistributedInterface,
	neutron.OwnerCentralizedSNAT,
}

// lookUp gathers what the roles and the server know of a guest.
func (r *run) lookUp(target inspect.Target, address netip.Addr) *machine {
	m := &machine{Target: target, address: address, subnets: r.known.Subnets()[target.NetworkID], hosts: portHosts{}}
	m.subnet, _ = directory.SubnetOf(m.subnets, address)
	for _, port := range r.known.Ports(target.NetworkID) {
		if port.ID == target.ID || target.ID == "" && port.HasAddress(address) {
			m.port = port
		} else if slices.Contains(serviceOwners, port.DeviceOwner) {
			m.services = append(m.services, port)
		}
	}
	if target.NetworkID == "" {
		return m
	}
	networks := []neutron.ID{target.NetworkID}
	var services []neutron.Port
	var asking sync.WaitGroup
	asking.Go(func() {
		m.servicesFresh = panics.Catch(func() (err error) {
			services, err = r.known.SearchPorts(r.asking, neutron.PortFilter{NetworkIDs: networks, DeviceOwners: serviceOwners})
			return err
		}) == nil
	})
	fetched := r.known.Fetched[target.ID]
	if fetched == nil {
		var ports []neutron.Port
		ports, m.serverErr = r.known.SearchPorts(r.asking, neutron.PortFilter{NetworkIDs: networks, ID: target.ID, Address: address})
		if len(ports) > 0 {
			fetched = &ports[0]
		}
	}
	asking.Wait()
	if fetched != nil {
		m.port, m.fresh = fetched, true
	}
	if m.port != nil {
		m.Target = inspect.TargetOf(m.port)
	}
	if m.servicesFresh {
		m.services = nil
	}
	for i, port := range services {
		m.services = append(m.services, &services[i])
		m.hosts[port.ID] = port.BindingHost
	}
	return m
}

// unbound is true for a port that no machine is plugged into. Another may hold its address, as an allowed address pair.
func (m *machine) unbound() bool {
	return m.fresh && m.port.BindingHost == "" && m.port.Status != neutron.PortActive
}

func (r *report) checkPort(m *machine) {
	t := r.about(inspect.KindNetwork, m.NetworkID, inspect.HopPort)
	switch {
	case !m.fresh && m.serverErr == nil && m.NetworkID != "":
		t.problem("unknown-guest", "run `netagent resync`", "the server has no port with the address %s on this network", m.address)
	case !m.fresh:
		t.unchecked("", "the status of %s is unknown: %v", m, cmp.Or(m.serverErr, inspect.ErrNotFound))
	case m.unbound():
		t.unchecked("", "%s is %s and bound to no host, so only another port can hold its address", m, inspect.Text(m.port.Status))
	case m.port.BindingHost == "":
		t.ok("%s has %s, and is %s", m, m.address, m.port.Status)
	case m.port.Status == neutron.PortActive:
		t.ok("%s has %s, and is ACTIVE on %s", m, m.address, inspect.Text(m.port.BindingHost))
	}
}

// checkPortDown comes after the lease, since a port stays DOWN until a DHCP agent has declared it ready.
func (r *report) checkPortDown(m *machine) {
	if m.fresh && m.port.BindingHost != "" && m.port.Status != neutron.PortActive {
		r.about(inspect.KindNetwork, m.NetworkID, inspect.HopPort).problem("port-down",
			"start its instance, or see admin_state_up and binding_vif_type in `openstack port show "+string(m.ID)+"`",
			"%s is %s on %s", m, inspect.Text(m.port.Status), inspect.Text(m.port.BindingHost))
	}
}

func (r *report) checkLease(m *machine) {
	r.about(inspect.KindNetwork, m.NetworkID, inspect.HopLease).later("the check of the lease", func(t topic) {
		for _, leaser := range t.Leasers {
			if m.ID == "" {
				break
			}
			for _, finding := range leaser.Explain(t.ctx, inspect.Subject{Port: string(m.ID)}) {
				finding.Hop = inspect.HopLease
				if !finding.OK {
					finding.Cause = cmp.Or(finding.Cause, "lease")
					finding.Advice = cmp.Or(finding.Advice, "see `netagent show "+string(m.NetworkID)+"` and netagent's log")
				}
				t.add(finding)
			}
		}
		if len(t.slots) == 0 {
			t.leaseElsewhere(m, "its lease comes from")
		}
	})
	r.checkPortDown(m)
}

// leaseElsewhere is for what a DHCP agent does, where none of this daemon's serves the guest.
func (t topic) leaseElsewhere(m *machine, what string) {
	var hosts []string
	for _, port := range m.services {
		if port.DeviceOwner == neutron.OwnerDHCP && port.DeviceID != neutron.ReservedDHCPPort && port.BindingHost != "" {
			hosts = append(hosts, port.BindingHost)
		}
	}
	slices.Sort(hosts)
	switch {
	case slices.Contains(hosts, t.HostName):
		t.unchecked("", "%s a DHCP agent on this host, which is not this daemon or has yet to serve it", what)
	case len(hosts) > 0:
		t.elsewhere(hosts[0], "openstack network agent list --network "+string(m.NetworkID), what+" a DHCP agent")
	case m.servicesFresh:
		t.unchecked("", "%s no DHCP agent: the network has none, or has DHCP off", what)
	default:
		t.elsewhere("", "openstack network agent list --network "+string(m.NetworkID), what+" a DHCP agent, if from any,")
	}
}

func (r *run) dhcpInterface(m *machine) (inspect.DHCPInterface, bool) {
	if r.Networks == nil {
		return inspect.DHCPInterface{}, false
	}
	return r.Networks.InterfaceFor(m.NetworkID, m.subnet.ID)
}

// vantageOn returns a working device of this host on the guest's subnet, if there is one.
func (r *run) vantageOn(m *machine) vantage {
	var candidates []vantage
	if iface, served := r.dhcpInterface(m); served && iface.Address.IsValid() {
		candidates = append(candidates, vantage{namespace: spec.Namespace(iface.Namespace), device: iface.Device})
	}
	for _, of := range r.allRouters() {
		for _, ns := range slices.Backward(of.Plan.Namespaces()) {
			for _, link := range ns.Links {
				if link.Port != nil && link.Port.NetworkID == string(m.NetworkID) && covers(link.Addresses, m.address) {
					candidates = append(candidates, place{of, ns, link.Name}.vantage())
				}
			}
		}
	}
	for _, candidate := range candidates {
		if state, _ := r.Host.PortState(r.ctx, candidate.namespace, candidate.device); state == netutil.PortWired {
			return candidate
		}
	}
	return vantage{}
}

func (r *report) askGuest(m *machine, from vantage) {
	n := neighbour{
		address: m.address, title: fmt.Sprint("the guest ", m.address), cause: "guest-down",
		advice: "see in its console that it runs and has that address, and then check its host's L2 agent",
		heard:  func() { r.guestAnswers.Store(true) },
	}
	if m.unbound() {
		n.advice = "attach the port to an instance"
	}
	if m.port != nil && !m.unbound() {
		n.macs = append(n.macs, m.port.MAC)
		for _, pair := range m.port.AllowedAddressPairs {
			n.macs = append(n.macs, pair.MAC)
		}
		n.macs = append(n.macs, r.pairedMACs(m)...)
	}
	r.about(inspect.KindNetwork, m.NetworkID, inspect.HopGuest).ask(from, n)
}

// pairedMACs are those of the other ports that may hold the guest's address.
func (r *run) pairedMACs(m *machine) (macs []neutron.MAC) {
	for _, port := range r.known.Ports(m.NetworkID) {
		for _, pair := range port.AllowedAddressPairs {
			if pair.Prefix.IsSingleIP() && pair.Prefix.Contains(m.address) {
				macs = append(macs, pair.MAC)
			}
		}
	}
	return macs
}

// hostOf returns the host that runs a guest, or nothing if that is not known.
func (r *run) hostOf(m *machine, of *router) string {
	if m.fresh && m.port.BindingHost != "" {
		return m.port.BindingHost
	}
	if m.port != nil && r.Host.Plugged(m.port.MAC) {
		return r.HostName
	}
	for _, floating := range of.FloatingIPs {
		if floating.FixedAddress == m.address {
			return floating.Host
		}
	}
	return ""
}

// explainNetwork checks all that a network's guests share.
func (r *report) explainNetwork(id neutron.ID) {
	t := r.about(inspect.KindNetwork, id, inspect.HopRouter)
	if resource, served := r.known.Resources[id]; !served || r.Networks == nil {
		t.elsewhere("", "openstack network agent list --network "+string(id), "its DHCP agent, if it has one, is")
	} else if resource.State == inspect.Failing {
		t.at(inspect.HopLease).problem("lease", "see `netagent show "+string(id)+"`", "the network's last update failed: %s", resource.LastError)
	} else {
		t.at(inspect.HopLease).sayDifferences(texts(r.Networks.Diff(r.ctx, id)), "the network's port, addresses and servers are as planned")
	}
	for _, of := range r.allRouters() {
		if slices.ContainsFunc(of.Interfaces, func(port neutron.RouterPort) bool { return port.NetworkID == id }) {
			r.explainRouter(of.ID)
		}
	}
	r.success = "it is served as planned"
	r.beyond = []string{"any one guest's lease and packets"}
}
