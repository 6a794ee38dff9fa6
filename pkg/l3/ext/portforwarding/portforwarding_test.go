package portforwarding

import (
	"context"
	"fmt"
	"testing"

	"netagent/pkg/l3/ext"
	"netagent/pkg/neutron"
)

// recorder answers each question with one forwarding for each ID.
type recorder struct{ asked []string }

func (r *recorder) PortForwardings(_ context.Context, floatingIPs []neutron.ID) (all []neutron.PortForwarding, _ error) {
	r.asked = append(r.asked, fmt.Sprint("all of ", floatingIPs))
	for _, id := range floatingIPs {
		all = append(all, neutron.PortForwarding{ID: "of-" + id, FloatingIPID: id})
	}
	return all, nil
}

func (r *recorder) PortForwardingsByID(_ context.Context, ids []neutron.ID) (all []neutron.PortForwarding, _ error) {
	r.asked = append(r.asked, fmt.Sprint(ids))
	for _, id := range ids {
		all = append(all, neutron.PortForwarding{ID: id})
	}
	return all, nil
}

func TestOnlyWhatDidNotComeWithTheRouterIsFetched(t *testing.T) {
	const described = 2000
	var many []neutron.PortForwarding
	for n := range described {
		many = append(many, neutron.PortForwarding{ID: neutron.ID(fmt.Sprint(n))})
	}
	for _, test := range []struct {
		listed  map[neutron.ID]neutron.ListedForwardings
		asked   string
		objects int
	}{
		{map[neutron.ID]neutron.ListedForwardings{"ip": {Described: many}}, "[]", described},
		{map[neutron.ID]neutron.ListedForwardings{"ip": {Described: many, Others: []neutron.ID{"range"}}}, "[[range]]", described + 1},
		{nil, "[all of [ip]]", 1},
	} {
		server, into := new(recorder), map[neutron.ID]ext.Objects{"router": {}}
		router := &neutron.Router{ID: "router", PortForwardingIPs: []neutron.FloatingIP{{ID: "ip"}}, PortForwardings: test.listed}
		err := New(server).Fetch(t.Context(), []*neutron.Router{router}, into)
		if asked := fmt.Sprint(server.asked); err != nil || asked != test.asked || len(into["router"]) != test.objects {
			t.Errorf("asked for %s and got %d forwardings, %v; want %s and %d", asked, len(into["router"]), err, test.asked, test.objects)
		}
	}
}
