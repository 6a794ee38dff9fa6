package monitor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"reflect"
	"slices"

	"golang.org/x/sys/unix"

	"netagent/pkg/guest"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/metadata"
	"netagent/pkg/guest/monitor/listen"
	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// AskFunc answers a metadata request, and calls lookedUp once it no longer waits for Neutron.
type AskFunc func(ctx context.Context, request *metadata.Request, lookedUp func()) metadata.Response

// Endpoint is an endpoint with what stays on root's side. The functions must not call the Monitor.
type Endpoint struct {
	guest.Endpoint
	// Ports are a network's. None may be changed in place.
	Ports []*neutron.Port
	// StockFiles are those that a stock agent changes just before it needs the endpoint's ports. Their folders must exist.
	StockFiles []string

	Ask AskFunc
	// Delegated is told a subnet's new /64, or the zero prefix when it is lost.
	Delegated func(subnet neutron.ID, prefix netip.Prefix)
	// FoundHolders is told which of a shared address's claimants hold it, and reports whether that was news.
	FoundHolders func(address netip.Addr, holders []neutron.MAC) (changed bool)
	// Logged is told what a firewall has logged. The headers are well-formed, but the tags may be anything. It may wait
	// until ctx ends, while the kernel keeps what follows. After an error it is told the same again.
	Logged func(ctx context.Context, packets []guest.LoggedPacket) error
}

// Serve returns once guests are answered as wanted. It changes nothing if they are already, and opens the sockets again
// if the namespace or a device was made anew. What could be opened is served when it returns an error. The error
// matches fs.ErrNotExist if a device is missing, and unix.EADDRINUSE if another server holds a port.
//
// An endpoint that is Unconfirmed is left to a predecessor that serves it, which may know more than was saved.
func (m *Monitor) Serve(wanted Endpoint) error {
	e := m.table.lock(wanted.Key)
	defer m.table.unlock(e)
	needs, err := listen.NeedsOf(wanted.Endpoint)
	if err == nil {
		openErr := e.open(needs)
		change := m.want(e, wanted)
		err = errors.Join(openErr, m.feed(e, change, wanted.Unconfirmed))
	} else if errors.Is(err, fs.ErrNotExist) && wanted.Device != "" {
		// The sockets would keep a deleted namespace alive.
		e.stop(link.Close)
	}
	if err != nil {
		return fmt.Errorf("serve %s: %w", wanted.Key, err)
	}
	return nil
}

// ServeProxies takes over a listening Unix socket for the stock agents' metadata proxies. It is served for as long as
// this agent runs, or until Stop.
func (m *Monitor) ServeProxies(listener *net.UnixListener, ask AskFunc) error {
	defer listener.Close()
	raw, err := listener.SyscallConn()
	if err != nil {
		return err
	}
	var fd int
	controlErr := raw.Control(func(own uintptr) { fd, err = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) })
	if controlErr != nil || err != nil {
		return errors.Join(controlErr, err)
	}
	key := guest.Key{Service: guest.MetadataProxies}
	e := m.table.lock(key)
	defer m.table.unlock(e)
	e.stop(link.Finish)
	e.sockets = []socket.Bound{{Binding: socket.Binding{Kind: socket.Unix}, FD: fd}}
	e.wanted.Store(&Endpoint{Endpoint: guest.Endpoint{Key: key}, Ask: ask})
	return m.feed(e, nil, false)
}

// open makes the entry's sockets those that are needed.
func (e *entry) open(needs listen.Needs) error {
	missing := slices.Clone(needs.Bindings)
	var kept, stale []socket.Bound
	for _, bound := range e.sockets {
		at := slices.Index(missing, bound.Binding)
		if at >= 0 && (e.namespaceCookie == needs.NamespaceCookie || needs.Meets(bound)) {
			kept = append(kept, bound)
			missing = slices.Delete(missing, at, at+1)
		} else {
			stale = append(stale, bound)
		}
	}
	if len(stale) > 0 {
		// A new socket may need a stale one's port. Packets wait on those that are kept.
		ending := link.Finish
		if len(kept) == 0 && e.namespaceCookie != 0 {
			ending = link.Close
		}
		e.leave(ending)
		closeSockets(stale)
	}
	opened, err := listen.Open(spec.Namespace(e.key.Namespace), missing)
	e.sockets, e.namespaceCookie = append(kept, opened...), needs.NamespaceCookie
	e.upToDate = e.upToDate && len(opened) == 0
	return err
}

// want records what is wanted, and returns the change that a process which is up to date needs, or nil.
func (m *Monitor) want(e *entry, wanted Endpoint) *link.Change {
	before, portsBefore, signsBefore := e.wanted.Load(), e.ports, e.signs
	change := &link.Change{Endpoint: wanted.Endpoint, Ports: wanted.Ports}
	e.signs = m.signs.watch(slices.Concat(m.options.Signs, wanted.StockFiles))
	for i := range min(len(e.signs), len(m.options.Signs)) {
		e.signs[i].Foreign = true
	}
	change.Signs = e.signs
	if wanted.Network != nil {
		e.ports = make(map[neutron.ID]*neutron.Port, len(wanted.Ports))
		for _, port := range wanted.Ports {
			e.ports[port.ID] = port
		}
	}
	wanted.Ports = nil
	e.wanted.Store(&wanted)
	if before == nil {
		return change
	}
	if wanted.Network != nil && sameBasis(before.Network, wanted.Network) {
		change.Patch = true
		change.Ports, change.Removed = changedPorts(portsBefore, e.ports)
	}
	same := reflect.DeepEqual(before.Endpoint, wanted.Endpoint)
	if same && len(change.Ports)+len(change.Removed) == 0 && slices.Equal(signsBefore, e.signs) {
		return nil
	}
	// The watch of shared addresses takes no change, and asks at once when it starts.
	e.upToDate = e.upToDate && (same || wanted.Service != guest.Holders)
	return change
}

// sameBasis reports whether one network's model can be patched into the other's.
func sameBasis(a, b *guest.Network) bool {
	return a.Settings == b.Settings && reflect.DeepEqual(a.Network, b.Network) && reflect.DeepEqual(a.Own, b.Own)
}

func changedPorts(before, now map[neutron.ID]*neutron.Port) (changed []*neutron.Port, removed []neutron.ID) {
	for id, port := range now {
		if !reflect.DeepEqual(before[id], port) {
			changed = append(changed, port)
		}
	}
	for id := range before {
		if now[id] == nil {
			removed = append(removed, id)
		}
	}
	return changed, removed
}

// SetPort changes one port of a network that is served, in the same time whatever its size. A nil port has gone.
func (m *Monitor) SetPort(key guest.Key, id neutron.ID, port *neutron.Port) error {
	e := m.table.lock(key)
	defer m.table.unlock(e)
	wanted := e.wanted.Load()
	if wanted == nil {
		return fmt.Errorf("%s is not served", key)
	}
	change := &link.Change{Endpoint: wanted.Endpoint, Patch: true, Signs: e.signs}
	if port == nil {
		delete(e.ports, id)
		change.Removed = []neutron.ID{id}
	} else {
		e.ports[id] = port
		change.Ports = []*neutron.Port{port}
	}
	if err := m.feed(e, change, false); err != nil {
		return fmt.Errorf("serve %s: %w", key, err)
	}
	return nil
}

// feed brings this agent's process up to date. If that ends meanwhile, the next one is tried.
func (m *Monitor) feed(e *entry, change *link.Change, mayLeave bool) error {
	if mayLeave && e.servedBy.alive() && e.servedBy.isPredecessor {
		return nil
	}
	err := m.feedOnce(e, change)
	if errors.Is(err, link.ErrClosed) {
		err = m.feedOnce(e, nil)
	}
	e.upToDate = err == nil
	return err
}

func (m *Monitor) feedOnce(e *entry, change *link.Change) error {
	p, err := m.running()
	if err != nil {
		return err
	}
	if e.servedBy == p && e.upToDate {
		if change != nil {
			_, err = call(p, link.Update, *change)
		}
		return err
	}
	starting := link.Starting{Change: link.Change{Endpoint: e.wanted.Load().Endpoint, Ports: slices.Collect(maps.Values(e.ports)), Signs: e.signs}}
	for _, bound := range e.sockets {
		starting.Bindings, starting.FDs = append(starting.Bindings, bound.Binding), append(starting.FDs, bound.FD)
	}
	// Only DHCP has something to say, in `explain`, of a socket that it lacks.
	if len(e.sockets) == 0 && starting.Network == nil {
		return nil
	}
	if _, err := call(p, link.Start, starting); err != nil {
		if e.servedBy == p {
			e.servedBy = nil
		}
		return err
	}
	// Both read for a moment, so that no packet waits.
	if e.servedBy != p {
		e.leave(link.Finish)
	}
	e.servedBy = p
	return nil
}

// leave has the entry's process let go of its sockets. One that does not is ended.
func (e *entry) leave(ending link.Ending) {
	if p := e.servedBy; p.alive() {
		p.stop(e.key, ending)
	}
	e.servedBy = nil
}

func (e *entry) stop(ending link.Ending) {
	e.leave(ending)
	e.clear()
}

// Holds reports whether a service has an endpoint in a namespace, be it an inherited one.
func (m *Monitor) Holds(service guest.Service, ns spec.Namespace) bool {
	return len(m.table.keysIn(string(ns), service)) > 0
}

// HasSockets reports whether an endpoint has a socket, be it an inherited one.
func (m *Monitor) HasSockets(key guest.Key) bool {
	e := m.table.lock(key)
	defer m.table.unlock(e)
	return len(e.sockets) > 0
}

// Stop ends an endpoint, and frees its ports. It does nothing if there is none.
func (m *Monitor) Stop(key guest.Key) { m.stop(key, link.Close) }

func (m *Monitor) stop(key guest.Key, ending link.Ending) {
	e := m.table.lock(key)
	defer m.table.unlock(e)
	e.stop(ending)
}

// StopOthers is Stop for a service's endpoints in a namespace, but for those on some devices.
func (m *Monitor) StopOthers(service guest.Service, ns spec.Namespace, devices ...string) {
	m.stopOthers(service, ns, link.Close, devices)
}

// WithdrawOthers is StopOthers after a farewell to the guests, or the release of the delegated prefixes. Call it before
// the devices or their addresses are removed.
func (m *Monitor) WithdrawOthers(service guest.Service, ns spec.Namespace, devices ...string) {
	m.stopOthers(service, ns, link.Withdraw, devices)
}

func (m *Monitor) stopOthers(service guest.Service, ns spec.Namespace, ending link.Ending, devices []string) {
	for _, key := range m.table.keysIn(string(ns), service) {
		if !slices.Contains(devices, key.Device) {
			m.stop(key, ending)
		}
	}
}
