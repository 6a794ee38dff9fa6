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
	"netagent/pkg/netutil/namespace"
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
			a.options.Logger.Warn("saved state is ignored: it is another network's", kindNetwork, id)
			a.saver.touch(id)
			continue
		}
		group.Go(func() error {
			err := panics.Catch(func() error {
				a.store.Restore(saved)
				a.ledger.Restored(id)
				return a.resume(ctx, a.find(id))
			})
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				a.options.Logger.Warn("the network waits for the server: saved state cannot serve it", kindNetwork, id, "error", err)
			}
			return nil
		})
	}
	_ = group.Wait()
	for id, saved := range all {
		a.saver.loaded(id, &saved)
	}
	if len(all) > 0 {
		a.options.Logger.Info("serving from saved state", "networks", len(all))
	}
}

func (a *Agent) resume(ctx context.Context, n *network) (err error) {
	n.publishing.Lock()
	defer n.publishing.Unlock()
	v := a.store.View(n.id)
	l := a.layOut(v)
	a.noteDeviceIDs(n, l)
	interfaces := slices.DeleteFunc(a.interfacesOf(n.id, l), func(o dhcpInterface) bool {
		_, err := namespace.FindDevice(o.namespace, o.device)
		return err != nil
	})
	if len(interfaces) == 0 {
		return nil
	}
	next := a.options.describe(v, interfaces, a.store.Ports(n.id))
	if a.options.Metadata != nil && next.interfaces[0].model.ServesMetadata() {
		endpoint := a.options.metadataEndpoint(v, interfaces)
		var taken bool
		if taken, err = a.options.haproxy(cmp.Or(endpoint.RouterID, n.id)).Running(); !taken && err == nil {
			err = a.options.Metadata.Serve(namespaceOf(n.id), endpoint)
		}
	}
	for _, folder := range a.foldersOf(n.id) {
		ours := a.native == nil && folder == interfaces[0].folder
		if running, unsure := a.dnsmasq.Process(folder, n.id).Running(); (running || unsure != nil) && !ours {
			return errors.Join(err, unsure) // it holds the sockets, and may know more
		}
	}
	n.serving.Store(next)
	if a.native == nil {
		return errors.Join(err, a.dnsmasq.Adopt(ctx, next.instance))
	}
	for _, o := range next.interfaces {
		err = errors.Join(err, a.native.serve(o, false))
	}
	return err
}
