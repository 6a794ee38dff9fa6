package rpc

import (
	"context"
	"encoding/json"
	"slices"
	"testing"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

const (
	networkHere      = neutron.ID("00000001-0000-4000-8000-000000000000")
	networkElsewhere = neutron.ID("00000002-0000-4000-8000-000000000000")
)

// probedCloud has two networks, and the one port that a listing makes.
type probedCloud struct {
	reserved []neutron.Port
	// taken has another agent take the port at once, and elsewhere replaces the refusal of networkElsewhere.
	taken     bool
	elsewhere error
}

func (c *probedCloud) Call(_ context.Context, request rpcclient.Request) (json.RawMessage, error) {
	switch request.Method {
	case "get_networks":
		return json.Marshal([]arguments{{"id": networkHere}, {"id": networkElsewhere}})
	case "bulk_pull":
		return json.RawMessage("[]"), nil
	case "get_ports":
		return json.Marshal(append([]neutron.Port{}, c.reserved...))
	case "create_dhcp_port":
		port := neutron.Port{ID: networkHere, NetworkID: networkHere, MAC: neutron.MAC{2}, Name: probeName}
		if !c.taken {
			c.reserved = append(c.reserved, port)
		}
		return json.Marshal(port)
	case "release_dhcp_port":
		c.reserved = nil
	case "update_dhcp_port":
		fields := request.Args.(arguments)["port"].(arguments)["port"].(arguments)
		if !c.taken && fields["network_id"] == networkElsewhere {
			return nil, c.elsewhere
		}
	}
	return json.RawMessage("null"), nil
}

func TestAListingInPiecesIsCompleteOrFails(t *testing.T) {
	refusal := &rpcclient.RemoteError{Class: "NetworkNotFound"}
	for name, test := range map[string]struct {
		cloud probedCloud
		want  []neutron.ID
	}{
		"all is well":       {probedCloud{elsewhere: refusal}, []neutron.ID{networkHere}},
		"the port is taken": {probedCloud{elsewhere: refusal, taken: true}, nil},
		"a timeout":         {probedCloud{elsewhere: rpcclient.ErrTimeout}, nil},
		"a database error":  {probedCloud{elsewhere: &rpcclient.RemoteError{Class: "DBError"}}, nil},
	} {
		got, err := dhcpClient{newCaller(&test.cloud, "host1", nil)}.ScheduledNetworks(t.Context())
		if !slices.Equal(got, test.want) || (err == nil) != (test.want != nil) || test.cloud.reserved != nil {
			t.Errorf("%s: the listing is %v (%v), and leaves %v", name, got, err, test.cloud.reserved)
		}
	}
}
