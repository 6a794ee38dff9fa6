// Package holder finds out which machine holds an address that several ports may use.
//
// A distributed router cannot leave that to the kernel. Every host has the router's MAC, so the answer to its ARP
// request or neighbour solicitation stops at the host of the machine that answers. A permanent entry avoids asking, but
// ignores announcements. So this package listens for those, and asks from a MAC that only this host has.
package holder

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"sync"

	"netagent/pkg/guest/budget"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Interface is a router's device with the shared addresses behind it.
type Interface struct {
	Device string
	MAC    neutron.MAC
	// Claims has the MACs that may hold each address. What any other says of it is ignored.
	Claims map[netip.Addr][]neutron.MAC
}

// Found is told the MACs that answered for an address, or the one that announced it, and reports whether that was news.
// It must return at once, and not call the Finder.
type Found func(address netip.Addr, holders []neutron.MAC) (changed bool)

// readRates bound the frames that are read. The kernel drops the rest.
var readRates = budget.Rates{Assured: 5, Each: 200, Total: 5000}

// Finder watches any number of namespaces. Calls for different namespaces may run concurrently.
type Finder struct {
	host  string
	reads *budget.RatePool

	mu       sync.Mutex
	watchers map[spec.Namespace][]*watcher
}

// New returns a finder for the host of that name, which watches nothing yet.
func New(host string) *Finder {
	return &Finder{host: host, reads: budget.NewRatePool(readRates), watchers: map[spec.Namespace][]*watcher{}}
}

// Watch makes these the namespace's watched interfaces. One that is new or has changed asks at once. One that fails
// does not keep the others from being watched.
func (f *Finder) Watch(ns spec.Namespace, interfaces []Interface, found Found) (err error) {
	old := map[namespace.Device]*watcher{}
	for _, w := range f.swap(ns, nil) {
		old[w.device] = w
	}
	var running []*watcher
	defer func() {
		f.swap(ns, running)
		for _, w := range old {
			w.stop()
		}
	}()
	for _, wanted := range interfaces {
		device, watchErr := namespace.FindDevice(ns, wanted.Device)
		w := old[device]
		if w != nil && reflect.DeepEqual(w.Interface, wanted) {
			delete(old, device)
		} else if watchErr == nil {
			w, watchErr = f.start(ns, device, wanted, found)
		}
		if watchErr != nil {
			err = errors.Join(err, fmt.Errorf("follow the shared addresses on %s: %w", wanted.Device, watchErr))
			continue
		}
		running = append(running, w)
	}
	return err
}

func (f *Finder) swap(ns spec.Namespace, running []*watcher) (old []*watcher) {
	f.mu.Lock()
	defer f.mu.Unlock()
	old, f.watchers[ns] = f.watchers[ns], running
	if len(running) == 0 {
		delete(f.watchers, ns)
	}
	return old
}

// Stop ends a namespace's watch. Its sockets would keep it alive.
func (f *Finder) Stop(ns spec.Namespace) {
	for _, w := range f.swap(ns, nil) {
		w.stop()
	}
}

// Close is Stop for every namespace. No other call may be under way.
func (f *Finder) Close() {
	f.mu.Lock()
	all := f.watchers
	f.watchers = map[spec.Namespace][]*watcher{}
	f.mu.Unlock()
	// The close of a packet socket takes milliseconds.
	var stops sync.WaitGroup
	for _, running := range all {
		for _, w := range running {
			stops.Go(w.stop)
		}
	}
	stops.Wait()
}

// askingMAC is this host's alone, and the same after a restart.
func (f *Finder) askingMAC(device string) neutron.MAC {
	sum := sha256.Sum256([]byte(f.host + "/" + device))
	const locallyAdministered = 0x02
	return neutron.MAC{locallyAdministered, sum[0], sum[1], sum[2], sum[3], sum[4]}
}
