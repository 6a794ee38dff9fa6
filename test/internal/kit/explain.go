package kit

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/subnets"

	"netagent/pkg/inspect"
)

// AwaitExplanation runs `netagent explain` until it gives a cause or, without one, a verdict, and a conclusion that has
// a text in it. It checks the exit code too.
func (h Host) AwaitExplanation(t testing.TB, want, text string, args ...string) (got inspect.Explanation) {
	t.Helper()
	Await(t, fmt.Sprintf("explain %s on %s says %s, with %q", args, h.Name, want, text), func() error {
		output, code := h.Ask(t, append([]string{"explain", "--json"}, args...)...)
		got = inspect.Explanation{}
		if json.Unmarshal([]byte(output), &got) != nil || cmp.Or(got.Cause, string(got.Verdict)) != want || !strings.Contains(got.Conclusion, text) {
			table, _ := h.Ask(t, append([]string{"explain"}, args...)...)
			return fmt.Errorf("%s\n%s", got.Cause, table)
		}
		return Expect(code == 1, got.Cause != "")
	})
	t.Logf("%s: %s", want, got.Conclusion)
	return got
}

// Trouble is a tenant to which faults are done, one at a time.
type Trouble struct {
	// Tenant.Guest has the floating IP. Plain has none, and Host has all of both guests' way.
	*Tenant
	Plain *Guest
	// Exit is the namespace that has the router's gateway port.
	Exit Place
}

func (s Trouble) plain() string { return s.Plain.Port.ID }

// AwaitHealthy waits until the way out and the way in are both called healthy.
func (s Trouble) AwaitHealthy(t testing.TB) {
	t.Helper()
	s.Host.AwaitExplanation(t, "healthy", "gets as far as "+OutsideAddress.String(), s.plain())
	s.Host.AwaitExplanation(t, "healthy", "reaches "+s.Guest.Address.String(), s.Floating.Address.String())
}

// Spoil runs a script, has its fault named, and runs another that mends it.
func (s Trouble) Spoil(t testing.TB, place Place, spoil, mend, cause, text string, args ...string) {
	t.Helper()
	place.Sh(t, "%s", spoil)
	defer place.Sh(t, "%s", mend)
	s.Host.AwaitExplanation(t, cause, text, args...)
}

// Claim has a machine take an address that is another's, and has that named.
func (s Trouble) Claim(t testing.TB, place Place, address fmt.Stringer, cause string, args ...string) {
	t.Helper()
	script := "ip address %s " + address.String() + "/32 dev lo"
	s.Spoil(t, place, fmt.Sprintf(script, "add"), fmt.Sprintf(script, "delete"), cause, address.String(), args...)
}

// UpdateRouter changes the router through the API.
func (s Trouble) UpdateRouter(t testing.TB, options routers.UpdateOpts) {
	t.Helper()
	Check(t, routers.Update(t.Context(), API, s.Router.ID, options).Err)
}

// ExplainsFaults makes the faults that every kind of router can have, and leaves the tenant without a router.
func (s Trouble) ExplainsFaults(t *testing.T) {
	const ignoreARP = "sysctl -qw net.ipv4.conf.all.arp_ignore="
	floating := s.Floating.Address.String()
	s.Plain.AwaitPing(t, OutsideAddress)
	s.AwaitHealthy(t)

	s.Spoil(t, Outside, ignoreARP+"8", ignoreARP+"0", "gateway-down", "upstream gateway 203.0.113.1", s.plain())
	s.Spoil(t, s.Guest.Place, "ip link set eth0 down", "ip link set eth0 up", "guest-down", s.Guest.Address.String(), floating)
	s.Claim(t, s.Guest.Place, s.Plain.Address, "duplicate-address", s.plain())
	s.Claim(t, Outside, s.Floating.Address, "duplicate-address", floating)
	s.Spoil(t, s.Exit, "iptables -I FORWARD -p tcp --dport 443 -j DROP", "iptables -D FORWARD -p tcp --dport 443 -j DROP",
		"foreign-rule", "--dport 443 -j DROP", s.plain(), "192.0.2.7:443")
	s.Spoil(t, s.Exit, "nft add table inet other; nft add chain inet other c '{ type filter hook forward priority 5; policy drop; }'",
		"nft delete table inet other", "foreign-rule", "nft table inet other", s.plain())
	const forwarding = "echo %d | tee /proc/sys/net/ipv4/conf/qg-*/forwarding"
	s.Spoil(t, s.Exit, fmt.Sprintf(forwarding, 0), fmt.Sprintf(forwarding, 1), "kernel-route", "the answer", s.plain())
	s.AwaitHealthy(t)

	s.UpdateRouter(t, routers.UpdateOpts{GatewayInfo: &routers.GatewayInfo{NetworkID: External(t), EnableSNAT: new(false)}})
	s.Host.AwaitExplanation(t, "snat-off", "--enable-snat", s.plain())
	s.Floating.Delete(t)
	s.UpdateRouter(t, routers.UpdateOpts{GatewayInfo: &routers.GatewayInfo{}})
	s.Host.AwaitExplanation(t, "no-gateway", "--external-gateway", s.plain())

	subnet := s.Network.Subnets[0].ID
	Check(t, routers.RemoveInterface(t.Context(), API, s.Router.ID, routers.RemoveInterfaceOpts{SubnetID: subnet}).Err)
	s.dhcpHost(t).AwaitExplanation(t, "no-router", "router add subnet", s.plain())
	Check(t, subnets.Update(t.Context(), API, subnet, subnets.UpdateOpts{GatewayIP: new("")}).Err)
	s.dhcpHost(t).AwaitExplanation(t, "no-subnet-gateway", "has no gateway_ip", s.plain())
}

// dhcpHost is one that knows the network without its router.
func (s Trouble) dhcpHost(t testing.TB) Host {
	t.Helper()
	options := ports.ListOpts{NetworkID: s.Network.ID, DeviceOwner: "network:dhcp"}
	for _, port := range All(t, ports.List(API, options), ports.ExtractPorts) {
		for _, host := range Hosts() {
			if _, err := host.Namespace("qdhcp-"+s.Network.ID).Try("ip -o link | grep -q %s", port.MACAddress); err == nil {
				return host
			}
		}
	}
	t.Fatal("no host serves DHCP on the network")
	return Host{}
}
