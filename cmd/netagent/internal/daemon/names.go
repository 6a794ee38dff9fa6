package daemon

import (
	"context"

	"netagent/cmd/netagent/internal/config"
	"netagent/internal/panics"
	"netagent/pkg/control"
	"netagent/pkg/directory"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// namesPath is by role, since the roles may run in daemons of their own.
func (d *daemon) namesPath(role config.Role) string {
	return d.stores[d.Config.Of(role).Host].Path("netagent", string(role)+"-names.json")
}

func (d *daemon) addDirectory() {
	server := d.source.servers(d.Config.Roles[0]).directory
	d.directory = directory.Directory{Roles: d.Roles, Label: d.names.Of, Server: func() neutron.DirectoryServer {
		var status control.Status
		d.source.describe(&status)
		if broker := status.Broker; broker != nil && (!broker.Connected || broker.ServerError != "") {
			return nil
		}
		return server
	}}
	roles := d.Config.NamespaceRoles()
	if len(roles) == 0 {
		return
	}
	keeper := &reconcile.NameKeeper{
		Names: d.names, Server: server, Logger: d.log, Served: d.servedIDs,
		Store: d.stores[d.Config.Of(roles[0]).Host], Path: d.namesPath(roles[0]),
	}
	keeper.Load()
	d.roleLoops = append(d.roleLoops, func(ctx context.Context) error {
		panics.Restart(ctx, "the keeping of names", func() { keeper.Run(ctx) })
		return nil
	})
}

// servedIDs has what is being applied for the first time too, which has no status yet.
func (d *daemon) servedIDs() (ids []neutron.ID) {
	snapshot := d.directory.Snapshot()
	for id := range snapshot.Resources {
		ids = append(ids, id)
	}
	for id := range snapshot.Networks {
		ids = append(ids, id)
	}
	for _, router := range snapshot.Routers {
		ids = append(ids, router.ID)
	}
	return ids
}

func (d *daemon) removeNames() error {
	for _, role := range d.Config.NamespaceRoles() {
		if err := d.stores[d.Config.Of(role).Host].RemoveAll(d.namesPath(role)); err != nil {
			return err
		}
	}
	return nil
}

// Resolve implements control.Daemon.
func (d *daemon) Resolve(ctx context.Context, query inspect.Query) (inspect.Target, error) {
	return d.directory.Resolve(ctx, query)
}

// Label implements control.Daemon.
func (d *daemon) Label(id neutron.ID) inspect.Label { return d.names.Of(id) }

func (d *daemon) withLabels(role inspect.RoleStatus) inspect.RoleStatus {
	for i := range role.Resources {
		role.Resources[i].Label = d.names.Of(role.Resources[i].ID)
	}
	return role
}
