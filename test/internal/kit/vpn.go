package kit

import (
	"cmp"
	"context"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/vpnaas/endpointgroups"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/vpnaas/ikepolicies"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/vpnaas/ipsecpolicies"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/vpnaas/services"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/vpnaas/siteconnections"
)

// Site is a router with a VPN service, a subnet, and a guest that runs a mirror.
type Site struct {
	Network *Network
	Router  *Router
	Guest   *Guest
	service string
}

// NewSite makes a site whose guest lives on the host.
func NewSite(t testing.TB, kind RouterKind, host Host, prefix string) *Site {
	t.Helper()
	site := &Site{Network: NewNetwork(t, prefix)}
	site.Router = NewRouter(t, kind, site.Network)
	site.Guest = NewGuest(t, site.Network, host)
	made, err := services.Create(t.Context(), API, services.CreateOpts{TenantID: Project, RouterID: site.Router.ID, AdminStateUp: new(true)}).Extract()
	Check(t, err)
	undo(t, func(ctx context.Context) error { return services.Delete(ctx, API, made.ID).Err })
	site.service = made.ID
	site.Guest.Boot(t).Mirror(t)
	return site
}

// MoveTo schedules a legacy router to a host.
func (r *Router) MoveTo(t testing.TB, host Host) {
	t.Helper()
	for _, agent := range All(t, routers.ListL3Agents(API, r.ID), routers.ExtractL3Agents) {
		if agent.Host == host.Name {
			return
		}
		Check(t, agents.RemoveL3Router(t.Context(), API, agent.ID, r.ID).Err)
	}
	Check(t, agents.ScheduleL3Router(t.Context(), API, host.AgentID(t, "L3 agent"), agents.ScheduleL3RouterOpts{RouterID: r.ID}).Err)
}

// TunnelOptions are those of one end. The zero value is IKEv2 and ESP.
type TunnelOptions struct {
	Version  ikepolicies.IKEVersion
	Protocol ipsecpolicies.TransformProtocol
	MTU      int
}

// Connection is one end of a tunnel.
type Connection struct{ ID string }

// Dial makes this site's end of a tunnel to another.
func (s *Site) Dial(t testing.TB, far *Site, options TunnelOptions) Connection {
	t.Helper()
	ike, err := ikepolicies.Create(t.Context(), API, ikepolicies.CreateOpts{
		TenantID: Project, IKEVersion: cmp.Or(options.Version, "v2"), AuthAlgorithm: "sha256", EncryptionAlgorithm: "aes-128", PFS: "group14",
	}).Extract()
	Check(t, err)
	ipsec, err := ipsecpolicies.Create(t.Context(), API, ipsecpolicies.CreateOpts{
		TenantID: Project, TransformProtocol: options.Protocol, AuthAlgorithm: "sha256", EncryptionAlgorithm: "aes-128", PFS: "group14",
	}).Extract()
	Check(t, err)
	group := func(kind endpointgroups.EndpointType, endpoint string) string {
		made, err := endpointgroups.Create(t.Context(), API, endpointgroups.CreateOpts{TenantID: Project, Type: kind, Endpoints: []string{endpoint}}).Extract()
		Check(t, err)
		undo(t, func(ctx context.Context) error { return endpointgroups.Delete(ctx, API, made.ID).Err })
		return made.ID
	}
	made, err := siteconnections.Create(t.Context(), API, siteconnections.CreateOpts{
		TenantID: Project, VPNServiceID: s.service, IKEPolicyID: ike.ID, IPSecPolicyID: ipsec.ID, PSK: "a secret", MTU: options.MTU,
		PeerAddress: far.Router.Address.String(), PeerID: far.Router.Address.String(),
		LocalEPGroupID: group("subnet", s.Network.Subnets[0].ID), PeerEPGroupID: group("cidr", far.Network.Subnets[0].CIDR),
	}).Extract()
	Check(t, err)
	undo(t, func(ctx context.Context) error { return siteconnections.Delete(ctx, API, made.ID).Err })
	return Connection{made.ID}
}

// AwaitTunnel waits until each site's guest sees the other's under its own address.
func (s *Site) AwaitTunnel(t testing.TB, far *Site) {
	t.Helper()
	s.Guest.AwaitReach(t, far.Guest.Address, s.Guest.Address)
	far.Guest.AwaitReach(t, s.Guest.Address, far.Guest.Address)
}

// AwaitStatus waits for a status in the API.
func (c Connection) AwaitStatus(t testing.TB, status string) {
	t.Helper()
	Await(t, "the status of VPN connection "+c.ID, func() error {
		shown, err := siteconnections.Get(t.Context(), API, c.ID).Extract()
		Check(t, err)
		return Expect(shown.Status, status)
	})
}

// SetAdminState turns the connection on or off.
func (c Connection) SetAdminState(t testing.TB, up bool) {
	t.Helper()
	Check(t, siteconnections.Update(t.Context(), API, c.ID, siteconnections.UpdateOpts{AdminStateUp: &up}).Err)
}

// Delete deletes the connection before the test ends.
func (c Connection) Delete(t testing.TB) {
	t.Helper()
	Check(t, siteconnections.Delete(t.Context(), API, c.ID).Err)
}

// CountLeaks returns a count of the packets for a private address that have reached the outside from now on.
func CountLeaks(t testing.TB) func() string {
	t.Helper()
	const rule = "PREROUTING -d 10.0.0.0/8 -j DROP"
	Outside.Sh(t, "iptables -t raw -I %s", rule)
	t.Cleanup(func() { Outside.Sh(t, "iptables -t raw -D %s", rule) })
	return func() string { return Outside.Sh(t, "iptables -t raw -nvxL PREROUTING 1 | awk '{print $1}'") }
}
