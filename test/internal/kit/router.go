package kit

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/floatingips"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
)

// RouterKind says how a router is spread over hosts. The zero value is a legacy router.
type RouterKind struct {
	HA          bool `json:"ha,omitempty"`
	Distributed bool `json:"distributed,omitempty"`
}

// gophercloud's own options lack "ha".
type routerOptions struct {
	RouterKind
	Project string              `json:"project_id"`
	Gateway routers.GatewayInfo `json:"external_gateway_info"`
}

func (o routerOptions) ToRouterCreateMap() (map[string]any, error) {
	return gophercloud.BuildRequestBody(o, "router")
}

// Router is a router with a gateway on the external network.
type Router struct {
	ID string
	// Address and Address6 are those of its gateway port.
	Address, Address6 netip.Addr
}

// createRouter tries again when the server has left an HA router half made, as it does if an agent's full sync
// schedules the router at the same moment.
func createRouter(t testing.TB, kind RouterKind) (made *routers.Router) {
	t.Helper()
	Await(t, "the server makes a whole router", func() (err error) {
		made, err = routers.Create(t.Context(), API, routerOptions{kind, Project, routers.GatewayInfo{NetworkID: External(t)}}).Extract()
		if !kind.HA {
			Check(t, err)
		}
		if !kind.HA || err != nil {
			return err
		}
		options := ports.ListOpts{DeviceID: made.ID, DeviceOwner: "network:router_ha_interface"}
		haPorts, hosts := All(t, ports.List(API, options), ports.ExtractPorts), (&Router{ID: made.ID}).HAStates(t)
		err = errors.Join(Expect(made.Status, "ACTIVE"), Expect(len(haPorts), 2), Expect(len(hosts), 2))
		if err != nil {
			Check(t, routers.Delete(t.Context(), API, made.ID).Err)
		}
		return err
	})
	return made
}

// NewRouter makes a router that joins all subnets of the networks to the outside.
func NewRouter(t testing.TB, kind RouterKind, networks ...*Network) *Router {
	t.Helper()
	made := createRouter(t, kind)
	router := &Router{ID: made.ID}
	undo(t, func(ctx context.Context) error {
		for _, port := range All(t, ports.List(API, ports.ListOpts{DeviceID: made.ID}), ports.ExtractPorts) {
			if isRouterInterface(port) {
				Check(t, routers.RemoveInterface(ctx, API, made.ID, routers.RemoveInterfaceOpts{PortID: port.ID}).Err)
			}
		}
		return routers.Delete(ctx, API, made.ID).Err
	})
	for _, fixed := range made.GatewayInfo.ExternalFixedIPs {
		if address := netip.MustParseAddr(fixed.IPAddress); address.Is4() {
			router.Address = address
		} else {
			router.Address6 = address
		}
	}
	for _, network := range networks {
		for _, subnet := range network.Subnets {
			Check(t, routers.AddInterface(t.Context(), API, made.ID, routers.AddInterfaceOpts{SubnetID: subnet.ID}).Err)
		}
	}
	return router
}

func isRouterInterface(port ports.Port) bool {
	return strings.Contains(port.DeviceOwner, "router_interface") || strings.HasSuffix(port.DeviceOwner, "replicated_interface")
}

// AwaitActive waits until the API calls the host active for an HA router.
func (r *Router) AwaitActive(t testing.TB, host Host) {
	t.Helper()
	Await(t, "the API calls "+host.Name+" active", func() error { return Expect(r.HAStates(t)[host.Name], "active") })
}

// AwaitPair waits until the API calls one of the first two hosts active and the other standby, and the conditions hold.
func (r *Router) AwaitPair(t testing.TB, conditions ...func(active, standby Host) error) (active, standby Host) {
	t.Helper()
	Await(t, "one host is active and one stands by", func() error {
		states := r.HAStates(t)
		active, standby = Hosts()[0], Hosts()[1]
		if states[standby.Name] == "active" {
			active, standby = standby, active
		}
		err := Expect(states[active.Name]+" "+states[standby.Name], "active standby")
		for _, condition := range conditions {
			err = errors.Join(err, condition(active, standby))
		}
		return err
	})
	return active, standby
}

// HAStates returns, by host, the state that the API reports for the router.
func (r *Router) HAStates(t testing.TB) map[string]string {
	t.Helper()
	states := map[string]string{}
	for _, agent := range All(t, routers.ListL3Agents(API, r.ID), routers.ExtractL3Agents) {
		states[agent.Host] = agent.HAState
	}
	return states
}

// FloatingIP is an address on the external network.
type FloatingIP struct {
	ID      string
	Address netip.Addr
}

// NewFloatingIP makes a floating IP for a port. With an empty ID it leads nowhere yet.
func NewFloatingIP(t testing.TB, portID string) *FloatingIP {
	t.Helper()
	made, err := floatingips.Create(t.Context(), API, floatingips.CreateOpts{
		ProjectID: Project, FloatingNetworkID: External(t), PortID: portID,
	}).Extract()
	Check(t, err)
	undo(t, func(ctx context.Context) error { return floatingips.Delete(ctx, API, made.ID).Err })
	return &FloatingIP{made.ID, netip.MustParseAddr(made.FloatingIP)}
}

// MoveTo leads the floating IP to another port or, with an empty ID, to none.
func (f *FloatingIP) MoveTo(t testing.TB, portID string) {
	t.Helper()
	Check(t, floatingips.Update(t.Context(), API, f.ID, floatingips.UpdateOpts{PortID: &portID}).Err)
}

// Delete deletes the floating IP before the test ends.
func (f *FloatingIP) Delete(t testing.TB) {
	t.Helper()
	Check(t, floatingips.Delete(t.Context(), API, f.ID).Err)
}

// AwaitStatus waits for a status in the API.
func (f *FloatingIP) AwaitStatus(t testing.TB, status string) {
	t.Helper()
	Await(t, "the status of floating IP "+f.Address.String(), func() error {
		shown, err := floatingips.Get(t.Context(), API, f.ID).Extract()
		Check(t, err)
		return Expect(shown.Status, status)
	})
}
