package dhcp

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
)

const testHost = "net1.example.org"

var serial atomic.Uint32

// newID differs from all others in the part that names a device.
func newID() neutron.ID {
	return neutron.ID(fmt.Sprintf("%08x-0000-4000-8000-000000000000", serial.Add(1)))
}

func newMAC() neutron.MAC {
	n := serial.Add(1)
	return neutron.MAC{0xfa, 0x16, 0x3e, byte(n >> 16), byte(n >> 8), byte(n)}
}

func newSubnet(cidr string) neutron.Subnet {
	prefix := netip.MustParsePrefix(cidr)
	return neutron.Subnet{ID: newID(), CIDR: prefix, EnableDHCP: true, GatewayIP: prefix.Addr().Next()}
}

func newNetwork(cidrs ...string) neutron.Network {
	network := neutron.Network{ID: newID(), AdminStateUp: true, MTU: 1450}
	for _, cidr := range cidrs {
		network.Subnets = append(network.Subnets, newSubnet(cidr))
	}
	return network
}

// newPort is a bound machine's port.
func newPort(network neutron.Network, addresses ...string) neutron.Port {
	p := neutron.Port{
		ID: newID(), NetworkID: network.ID, MAC: newMAC(), RevisionNumber: 1,
		DeviceID: string(newID()), DeviceOwner: "compute:nova", BindingHost: "compute1", Status: "DOWN",
	}
	for _, text := range addresses {
		for _, subnet := range slices.Concat(network.Subnets, network.NonLocalSubnets) {
			if address := netip.MustParseAddr(text); subnet.CIDR.Contains(address) {
				p.FixedIPs = append(p.FixedIPs, neutron.FixedIP{SubnetID: subnet.ID, Address: address})
			}
		}
	}
	return p
}

// fakeServer keeps the rules of Neutron's DHCP calls. Every network in it is scheduled to testHost, unless it is elsewhere.
type fakeServer struct {
	mu        sync.Mutex
	networks  map[neutron.ID]neutron.Network
	ports     map[neutron.ID]neutron.Port
	invalid   map[neutron.ID]error
	elsewhere map[neutron.ID]bool
	calls     map[string]int
	reported  map[neutron.ID]int
	// before and after run around each call, unlocked. An error from after is that of a call that has run.
	before, after func(ctx context.Context, call string, ids []neutron.ID) error
}

func newFakeServer() *fakeServer {
	return &fakeServer{
		networks: map[neutron.ID]neutron.Network{}, ports: map[neutron.ID]neutron.Port{}, invalid: map[neutron.ID]error{},
		elsewhere: map[neutron.ID]bool{}, calls: map[string]int{}, reported: map[neutron.ID]int{},
	}
}

func (f *fakeServer) edit(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}

func (f *fakeServer) put(network neutron.Network, ports ...neutron.Port) {
	f.edit(func() {
		network.Subnets = slices.Clone(network.Subnets)
		f.networks[network.ID] = network
		for _, p := range ports {
			f.ports[p.ID] = p
		}
	})
}

// hang makes each call of one kind, about one of the ids if any are given, last until the agent exits.
func (f *fakeServer) hang(kind string, ids ...neutron.ID) {
	f.edit(func() {
		f.before = func(ctx context.Context, call string, about []neutron.ID) error {
			if call == kind && (ids == nil || slices.Contains(ids, about[0])) {
				<-ctx.Done()
			}
			return ctx.Err()
		}
	})
}

func (f *fakeServer) count(call string) (n int) {
	f.edit(func() { n = f.calls[call] })
	return n
}

func (f *fakeServer) timesReported(id neutron.ID) (n int) {
	f.edit(func() { n = f.reported[id] })
	return n
}

func (f *fakeServer) dhcpPorts(network neutron.ID) (ports []neutron.Port) {
	f.edit(func() { ports = f.describe(network).Ports })
	return slices.DeleteFunc(ports, func(p neutron.Port) bool { return p.DeviceOwner != neutron.OwnerDHCP })
}

func (f *fakeServer) describe(id neutron.ID) neutron.Network {
	network := f.networks[id]
	for _, p := range f.ports {
		if p.NetworkID == id {
			network.Ports = append(network.Ports, p)
		}
	}
	return network
}

func (f *fakeServer) call(ctx context.Context, name string, ids []neutron.ID, work func() error) (err error) {
	var before, after func(context.Context, string, []neutron.ID) error
	f.edit(func() { f.calls[name]++; before, after = f.before, f.after })
	if before != nil {
		if err := before(ctx, name, ids); err != nil {
			return err
		}
	}
	f.edit(func() { err = work() })
	if err == nil && after != nil {
		return after(ctx, name, ids)
	}
	return err
}

func (f *fakeServer) ActiveNetworks(ctx context.Context) (batch neutron.Batch[neutron.Network], err error) {
	batch.Invalid = map[neutron.ID]error{}
	err = f.call(ctx, "sync", nil, func() error {
		for id, network := range f.networks {
			if f.invalid[id] != nil {
				batch.Invalid[id] = f.invalid[id]
			} else if network.AdminStateUp && !f.elsewhere[id] {
				batch.Items = append(batch.Items, f.describe(id))
			}
		}
		return nil
	})
	return batch, err
}

func (f *fakeServer) Network(ctx context.Context, id neutron.ID) (network neutron.Network, err error) {
	err = f.call(ctx, "fetch", []neutron.ID{id}, func() error {
		network = f.describe(id)
		if network.ID == "" {
			return neutron.ErrNotFound
		}
		return f.invalid[id]
	})
	return network, err
}

func (f *fakeServer) allocate(request neutron.DHCPPortRequest) []neutron.FixedIP {
	network := f.describe(request.NetworkID)
	ips := slices.Clone(request.FixedIPs)
	for i := range ips {
		ip := ips[i]
		for ip.Address = store.SubnetOf(&network, ip.SubnetID).GatewayIP.Next(); !ips[i].Address.IsValid(); ip.Address = ip.Address.Next() {
			if !slices.ContainsFunc(network.Ports, func(p neutron.Port) bool { return slices.Contains(p.FixedIPs, ip) }) {
				ips[i] = ip
			}
		}
	}
	return ips
}

func (f *fakeServer) CreateDHCPPort(ctx context.Context, request neutron.DHCPPortRequest) (p neutron.Port, err error) {
	err = f.call(ctx, "create", []neutron.ID{request.NetworkID}, func() error {
		if f.networks[request.NetworkID].ID == "" {
			return neutron.ErrNotFound
		}
		p = neutron.Port{
			ID: newID(), NetworkID: request.NetworkID, MAC: newMAC(), FixedIPs: f.allocate(request),
			DeviceID: request.DeviceID, DeviceOwner: neutron.OwnerDHCP, RevisionNumber: 1, BindingHost: testHost,
		}
		f.ports[p.ID] = p
		return nil
	})
	return p, err
}

func (f *fakeServer) UpdateDHCPPort(ctx context.Context, id neutron.ID, request neutron.DHCPPortRequest) (p neutron.Port, err error) {
	err = f.call(ctx, "update", []neutron.ID{id}, func() error {
		p = f.ports[id]
		if p.DeviceID != neutron.ReservedDHCPPort && p.DeviceID != deviceID(testHost, request.NetworkID) {
			return neutron.ErrNotFound
		}
		if f.elsewhere[p.NetworkID] {
			return neutron.ErrNotScheduled
		}
		p.BindingHost = testHost
		if request.DeviceID != "" {
			p.DeviceID = request.DeviceID
		}
		if request.FixedIPs != nil {
			p.FixedIPs = f.allocate(request)
		}
		p.RevisionNumber++
		f.ports[id] = p
		return nil
	})
	return p, err
}

func (f *fakeServer) ReleaseDHCPPort(ctx context.Context, network neutron.ID, deviceID string) error {
	return f.call(ctx, "release", []neutron.ID{network}, func() error {
		for id, p := range f.ports {
			if p.NetworkID == network && p.DeviceID == deviceID {
				delete(f.ports, id)
			}
		}
		return nil
	})
}

func (f *fakeServer) DeclarePortsReady(ctx context.Context, ids []neutron.ID) error {
	return f.call(ctx, "report", ids, func() error {
		for _, id := range ids {
			f.reported[id]++
			if p := f.ports[id]; p.BindingHost != "" {
				p.Status = neutron.PortActive
				p.RevisionNumber++
				f.ports[id] = p
			}
		}
		return nil
	})
}

// Ports serves the metadata look-up, and the polls for moves.
func (f *fakeServer) Ports(_ context.Context, filter neutron.PortFilter) (found []neutron.Port, err error) {
	f.edit(func() {
		for _, p := range f.ports {
			hasAddress := slices.ContainsFunc(p.FixedIPs, func(ip neutron.FixedIP) bool { return ip.Address == filter.Address })
			if (slices.Contains(filter.NetworkIDs, p.NetworkID) || p.DeviceID == filter.DeviceID && p.DeviceID != "") &&
				(hasAddress || !filter.Address.IsValid() && slices.Contains(filter.DeviceOwners, p.DeviceOwner)) {
				found = append(found, p)
			}
		}
	})
	return found, nil
}
