package l3

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"netagent/internal/logtest"
	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/l3/ext/vpnaas"
	"netagent/pkg/l3/ext/vpnaas/strongswan"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

func (*cloud) VPNServices(context.Context, string) ([]neutron.VPNService, error) { return nil, nil }

func (*cloud) SetVPNStatuses(context.Context, []neutron.VPNReport) error { return nil }

// vpnCloud has routers 1 to n on one host. Router n is 203.0.113.(100+n), with the subnet 10.n.0.0/24 and its machine.
type vpnCloud struct {
	*cloud
	t        *testing.T
	options  hostOptions
	settings vpnaas.Settings
	log      logtest.Log
	agent    *Agent
	stop     func()
	machines map[int]nettest.Place
	// outside is the routers' gateway, and counts what reaches it for a private address.
	outside nettest.Place

	// These are guarded by the cloud's lock. Each connection has a service of its own.
	connections map[neutron.ID]routerConnection
	reported    map[neutron.ID]neutron.VPNStatus
	listingErr  error
}

type routerConnection struct {
	router neutron.ID
	neutron.SiteConnection
}

func serviceOf(connection neutron.ID) neutron.ID { return "f" + connection[1:] }

func (c *vpnCloud) VPNServices(context.Context, string) (services []neutron.VPNService, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, connection := range c.connections {
		connection.Status = c.reported[id]
		services = append(services, neutron.VPNService{
			ID: serviceOf(id), RouterID: connection.router, AdminStateUp: true, Status: c.reported[serviceOf(id)],
			Connections: []neutron.SiteConnection{connection.SiteConnection},
		})
	}
	slices.SortFunc(services, func(a, b neutron.VPNService) int { return strings.Compare(string(a.ID), string(b.ID)) })
	return services, c.listingErr
}

func (c *vpnCloud) SetVPNStatuses(_ context.Context, reports []neutron.VPNReport) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, report := range reports {
		for _, outcome := range slices.Concat(report.Connections, []neutron.VPNOutcome{report.Service}) {
			if outcome.EndsPending || !c.reported[outcome.ID].Pending() {
				c.reported[outcome.ID] = outcome.Status
			}
		}
	}
	return nil
}

func vpnRouter(n int) neutron.Router {
	router := plainRouter(n)
	router.Interfaces = []neutron.RouterPort{port(n+200, innerNetwork+n-1, fmt.Sprintf("10.%d.0.1/24", n))}
	return router
}

// newVPNCloud has charon do ESP itself, as not every kernel can. It does not start the agent.
func newVPNCloud(t *testing.T, routers int) *vpnCloud {
	c := &vpnCloud{
		cloud: newCloud(), t: t, machines: map[int]nettest.Place{},
		connections: map[neutron.ID]routerConnection{}, reported: map[neutron.ID]neutron.VPNStatus{},
	}
	c.options = newOptions(t, c.cloud)
	c.options.Logger = c.log.Logger()
	area := t.TempDir()
	box.Sh(t, `cp -r /etc/strongswan.d/. %[1]s; sed -i 's/load = no/load = yes/' %[1]s/charon/kernel-libipsec.conf
		printf 'charon {\nfilelog {\ntest {\npath = %[1]s/log\nflush_line = yes\ntime_format = %%%%T\n}\n}\n}\n' >%[1]s/log.conf`, area)
	c.settings = vpnaas.Settings{CheckInterval: time.Hour, Settings: strongswan.Settings{
		RunPath: "/run/netagent/vpn", ConfigBaseDir: c.options.Store.Path("ipsec"), ConfigArea: area,
	}}
	t.Cleanup(func() {
		if t.Failed() {
			charon, _ := box.Try("grep -v 'NET\\]\\|ENC\\]\\|CFG\\] loading\\|LIB\\]' %s/log | tail -n 60", area)
			t.Logf("netagent:\n%s\ncharon:\n%s", &c.log, charon)
		}
		options := c.options.Options
		options.Extensions = c.extensions()
		if _, err := Cleanup(context.Background(), options, false); err != nil {
			t.Error(err)
		}
		if left, _ := box.Try("pgrep -ax -r R,S,D 'charon|starter' || true"); left != "" {
			t.Errorf("the cleanup has left %s", left)
		}
	})
	c.outside = newGuest(t, outerNetwork, "203.0.113.7/24")
	c.outside.Sh(t, "ip address add 203.0.113.1/24 dev eth0; iptables -t raw -A PREROUTING -d 10.0.0.0/8 -j DROP")
	for n := 1; n <= routers; n++ {
		c.routers[id(n)] = vpnRouter(n)
		c.machines[n] = newGuest(t, innerNetwork+n-1, fmt.Sprintf("10.%d.0.10/24", n))
	}
	return c
}

func (c *vpnCloud) extensions() ext.Set {
	return enable(c.t, all.Extensions(all.Settings{VPNaaS: c.settings}), []string{"vpnaas"}, c)
}

func (c *vpnCloud) start() {
	c.options.Extensions = c.extensions()
	c.agent, c.stop = start(c.t, c.options)
}

// end is router near's end of a tunnel to router far.
func end(near, far int) routerConnection {
	address := func(n int) netip.Addr { return ip(fmt.Sprintf("203.0.113.%d", n+100)) }
	subnets := func(n int) []netip.Prefix { return []netip.Prefix{prefix(fmt.Sprintf("10.%d.0.0/24", n))} }
	algorithms := neutron.Algorithms{Encryption: "aes-128", Auth: "sha256", PFS: "group19"}
	return routerConnection{id(near), neutron.SiteConnection{
		ID: id(1000 + 10*near + far), AdminStateUp: true, LocalCIDRs: subnets(near), PeerCIDRs: subnets(far),
		LocalAddress: address(near), PeerAddress: address(far), Key: neutron.NewPreSharedKey("a secret"), MTU: 1500,
		LocalID: neutron.IKEIdentity{Address: address(near)}, PeerID: neutron.IKEIdentity{Address: address(far)},
		DPD:   neutron.DeadPeerDetection{Action: neutron.DPDHold, Interval: 30 * time.Second, Timeout: 2 * time.Minute},
		IKE:   neutron.IKEPolicy{Algorithms: algorithms, Lifetime: time.Hour, Version: 2},
		IPsec: neutron.IPsecPolicy{Algorithms: algorithms, Lifetime: time.Hour},
	}}
}

// set creates or changes connections, which are then pending.
func (c *vpnCloud) set(connections ...routerConnection) {
	c.change(func() {
		for _, connection := range connections {
			c.connections[connection.ID] = connection
			c.reported[connection.ID] = "PENDING_UPDATE"
		}
	})
	c.tell()
}

func (c *vpnCloud) delete(connection routerConnection) {
	c.change(func() { delete(c.connections, connection.ID) })
	c.tell()
}

func (c *vpnCloud) tell() {
	if c.agent != nil {
		c.agent.Notify(neutron.VPNChanged{})
	}
}

// join sets the far end first, which only responds, so that no request is lost and no two cross.
func (c *vpnCloud) join(near, far *routerConnection) {
	c.t.Helper()
	far.ResponseOnly = true
	c.set(*far)
	c.await(neutron.VPNDown, *far)
	c.set(*near)
	c.await(neutron.VPNActive, *near, *far)
}

func (c *vpnCloud) await(status neutron.VPNStatus, connections ...routerConnection) {
	c.t.Helper()
	for _, connection := range connections {
		nettest.Eventually(c.t, fmt.Sprintf("connection %s is reported %s", connection.ID, status), func() bool {
			return locked(c.cloud, func() bool { return c.reported[connection.ID] == status })
		})
	}
}

func (c *vpnCloud) awaitError(router int, text string) {
	c.t.Helper()
	nettest.Eventually(c.t, "the router fails with "+text, func() bool {
		detail, _ := c.agent.Show(c.t.Context(), id(router))
		return strings.Contains(detail.LastError, text)
	})
}

func (c *vpnCloud) reaches(from, to int) func() bool {
	return pings(c.machines[from], fmt.Sprintf("10.%d.0.10", to))
}

func (c *vpnCloud) awaitTraffic(a, b int) {
	c.t.Helper()
	nettest.Eventually(c.t, fmt.Sprintf("machine %d reaches %d", a, b), c.reaches(a, b))
	nettest.Eventually(c.t, fmt.Sprintf("machine %d reaches %d", b, a), c.reaches(b, a))
}

// leaked counts the packets for a private address that have left a router in clear text.
func (c *vpnCloud) leaked() string {
	return c.outside.Sh(c.t, "iptables -t raw -nvxL PREROUTING | awk '/DROP/ {print $1}'")
}

func (c *vpnCloud) mustBeCut(from, to int) {
	c.t.Helper()
	before := c.leaked()
	if c.reaches(from, to)() || c.leaked() != before {
		c.t.Fatalf("machine %d still reaches %d, or its packets leave in clear text (%s, then %s)", from, to, before, c.leaked())
	}
}

// swanctl asks the charon in a folder.
func swanctl(t *testing.T, folder, command string) string {
	t.Helper()
	return box.Sh(t, "cd %s; swanctl %s --uri unix://charon.vici 2>/dev/null", folder, command)
}

func (c *vpnCloud) folder(router int) string { return c.settings.RunPath + "/" + string(id(router)) }

// spis names the SAs of a router that responds to one peer. They change when its tunnel is negotiated anew.
func (c *vpnCloud) spis(router int) string {
	c.t.Helper()
	found := regexp.MustCompile(`spi[-a-z]*=\w+`).FindAllString(swanctl(c.t, c.folder(router), "--list-sas --raw"), -1)
	if len(found) == 0 {
		c.t.Fatalf("router %d has no SA", router)
	}
	return strings.Join(found, " ")
}

// saID is charon's number for a router's newest SA of a kind, "ike" or "child".
func (c *vpnCloud) saID(router int, kind string) string {
	pattern := map[string]string{"ike": `#(\d+), ESTABLISHED`, "child": `#(\d+), reqid \d+, INSTALLED`}[kind]
	newest := 0
	for _, found := range regexp.MustCompile(pattern).FindAllStringSubmatch(swanctl(c.t, c.folder(router), "--list-sas"), -1) {
		number, _ := strconv.Atoi(found[1])
		newest = max(newest, number)
	}
	return strconv.Itoa(newest)
}

func (c *vpnCloud) rekey(router int, kind string) {
	c.t.Helper()
	old := c.saID(router, kind)
	swanctl(c.t, c.folder(router), fmt.Sprintf("--rekey --%s-id %s", kind, old))
	nettest.Eventually(c.t, "the "+kind+" SA is rekeyed", func() bool { return !slices.Contains([]string{old, "0"}, c.saID(router, kind)) })
}

func (c *vpnCloud) shown(connection routerConnection) inspect.Service {
	detail, _ := c.agent.Show(c.t.Context(), connection.router)
	for _, service := range detail.Services {
		if service.ID == connection.ID {
			return service
		}
	}
	return inspect.Service{}
}

func (c *vpnCloud) awaitNoDiff() {
	c.t.Helper()
	var last []inspect.Difference
	defer func() {
		if len(last) > 0 {
			c.t.Log(last)
		}
	}()
	nettest.Eventually(c.t, "all is as planned", func() bool {
		last = c.agent.Diff(c.t.Context())
		return len(last) == 0
	})
}

func inRouter(n int) nettest.Place { return nettest.Place(plan.RouterNamespace(id(n))) }
