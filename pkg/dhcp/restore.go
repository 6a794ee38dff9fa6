package dhcp

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/state"
)

const savedNetworks = "networks"

// restore answers again on the devices that are still there. It plugs, changes and ends nothing.
func (a *Agent) restore(ctx context.Context) {
	all := state.Load[store.SavedNetwork](a.options.Store, savedNetworks)
	a.listFolders()
	var group errgroup.Group
	group.SetLimit(2 * runtime.GOMAXPROCS(0))
	for id, saved := range all {
		if saved.Network.ID != id {
			a.options.Logger.Warn("saved state is ignored: it is another network's", inspect.KindNetwork, id)
			a.saver.Touch(id)
			continue
		}
		group.Go(func() error {
			err := panics.Catch(func() error {
				a.store.Restore(saved)
				a.loop.Restored(id)
				return a.resume(ctx, a.find(id))
			})
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				a.options.Logger.Warn("the network waits for the server: saved state cannot serve it", inspect.KindNetwork, id, "error", err)
			}
			return nil
		})
	}
	_ = group.Wait()
	for id, saved := range all {
		a.saver.Loaded(id, &saved)
	}
	if len(all) > 0 {
		a.options.Logger.Info("serving from saved state", "networks", len(all))
	}
}

func (a *Agent) resume(ctx context.Context, n *network) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	v := a.store.View(n.id)
	l := a.layOut(v)
	a.noteDeviceIDs(n, l)
	interfaces := slices.DeleteFunc(a.interfacesOf(n.id, l), func(iface dhcpInterface) bool { return !a.plugged(iface.port) })
	if len(interfaces) == 0 {
		return nil
	}
	ports := a.store.Ports(n.id)
	next := a.options.planServed(v, interfaces, ports)
	metadataErr := a.resumeMetadata(v, next.interfaces)
	for _, folder := range a.leftoverFolders(n, interfaces) {
		if running, err := a.dnsmasq.Process(folder, n.id).Running(); running || err != nil {
			return errors.Join(metadataErr, err) // it holds the sockets, and may know more
		}
	}
	n.served.Store(next)
	_, err := a.backend.Serve(ctx, next, ports)
	return errors.Join(metadataErr, err)
}

// resumeMetadata leaves the port to a stock agent's proxy that has it.
func (a *Agent) resumeMetadata(v store.View, interfaces []dhcpInterface) error {
	if !interfaces[0].model.ServesMetadata() {
		return nil
	}
	endpoint := a.options.metadataEndpoint(v, interfaces)
	proxied := cmp.Or(endpoint.RouterID, v.Network.ID)
	if running, err := a.stock.ProxyRuns(proxied); running || err != nil {
		return err
	}
	return a.options.Metadata.Serve(interfaces[0].namespace, endpoint, a.stock.ProxyConfig(proxied))
}
