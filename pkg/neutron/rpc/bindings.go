package rpc

import (
	"context"
	"log/slog"
	"slices"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

// macsPerCall bounds one query of the server's database.
const macsPerCall = 100

// PortsWithMACs lists the ports that have one of the addresses, with the hosts that they are bound to. Unlike the
// agents' own calls, it makes the server schedule and bind nothing. An invalid port is left out.
func PortsWithMACs(ctx context.Context, client *rpcclient.Client, macs []neutron.MAC, log *slog.Logger) (all []neutron.Port, err error) {
	c := newCaller(client, "", log)
	for some := range slices.Chunk(macs, macsPerCall) {
		result, err := c.call(ctx, pluginTopic, "get_ports", "1.0", arguments{"filters": arguments{"mac_address": some}})
		if err != nil {
			return nil, err
		}
		ports, err := c.ports(newStream(result), func(error) {})
		if err != nil {
			return nil, badAnswer("get_ports", err)
		}
		all = append(all, ports...)
	}
	return all, nil
}
