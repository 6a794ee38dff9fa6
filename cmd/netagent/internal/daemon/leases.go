package daemon

import (
	"context"

	"netagent/cmd/netagent/internal/standalone"
	"netagent/pkg/guest"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func (d *daemon) takeClaims(network neutron.ID, claims []guest.Claim) {
	file := d.source.(*fileSource)
	file.change(func() []neutron.Notice { return file.server.Claim(network, claims) })
}

// networksWithPorts also shows the addresses in use, since there is no API to ask for them.
type networksWithPorts struct {
	inspect.Role
	server *standalone.Server
}

func (n networksWithPorts) Show(ctx context.Context, id neutron.ID) (inspect.Detail, bool) {
	detail, found := n.Role.Show(ctx, id)
	detail.Ports = n.server.PortsInUse(id)
	return detail, found
}
