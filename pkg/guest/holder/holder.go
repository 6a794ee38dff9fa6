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

	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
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
var readRates = budget.Rates{Assured: 5, Each: 200, Shared: 2500}

// Finder watches any number of namespaces. Calls for different namespaces may run concurrently.
type Finder struct {
	host     string
	reads    *budget.RatePool
	watchers socket.Table[*watcher]
}

// New returns a finder for the host of that name, which watches nothing yet.
func New(host string) *Finder {
	return &Finder{host: host, reads: budget.NewRatePool(readRates)}
}

// Watch makes these the namespace's watched interfaces. One that is new or has changed asks at once. One that fails
// does not keep the others from being watched.
func (f *Finder) Watch(ns socket.Namespace, interfaces []Interface, found Found) error {
	var watched []string
	var errs []error
	for _, wanted := range interfaces {
		outdated := func(w *watcher) bool { return !reflect.DeepEqual(w.Interface, wanted) }
		start := func(device socket.Device) (*watcher, error) { return f.start(ns, device, wanted, found) }
		if _, err := f.watchers.Serve(ns, wanted.Device, outdated, start); err != nil {
			errs = append(errs, fmt.Errorf("follow the shared addresses on %s: %w", wanted.Device, err))
			continue
		}
		watched = append(watched, wanted.Device)
	}
	f.watchers.StopOthers(ns, watched...)
	return errors.Join(errs...)
}

// Stop ends a namespace's watch. Its sockets would keep it alive.
func (f *Finder) Stop(ns socket.Namespace) { f.watchers.StopOthers(ns) }

// Close is Stop for every namespace, and for good.
func (f *Finder) Close() { f.watchers.Close() }

// askingMAC is this host's alone, and the same after a restart.
func (f *Finder) askingMAC(device string) neutron.MAC {
	sum := sha256.Sum256([]byte(f.host + "/" + device))
	const locallyAdministered = 0x02
	return neutron.MAC{locallyAdministered, sum[0], sum[1], sum[2], sum[3], sum[4]}
}
