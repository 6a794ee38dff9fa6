//go:build e2e

// Package neutron21 tests against the oldest release that we support, which is also the one with prefix delegation.
package neutron21

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/subnets"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, kit.Lab{Suite: "bookworm"}) }

func TestFirstPacket(t *testing.T) { kit.EachBackEnd(t, kit.FirstPacket) }

var pool = netip.MustParsePrefix("2001:db8:aa00::/48")

// delegate runs a delegating DHCPv6 server on the external network.
func delegate(t *testing.T) {
	dir := t.TempDir()
	config := filepath.Join(dir, "kea.json")
	kit.Check(t, os.WriteFile(config, fmt.Appendf(nil, `{"Dhcp6": {
		"interfaces-config": {"interfaces": ["eth0"]},
		"server-id": {"type": "LL", "persist": false},
		"lease-database": {"type": "memfile", "persist": false},
		"subnet6": [{"id": 1, "subnet": "2001:db8:ffff::/64", "interface": "eth0",
			"pd-pools": [{"prefix": %q, "prefix-len": %d, "delegated-len": 64}]}]}}`, pool.Addr(), pool.Bits()), 0o644))
	kit.Outside.Background(t, "env", "KEA_PIDFILE_DIR="+dir, "KEA_LOCKFILE_DIR="+dir, "kea-dhcp6", "-c", config)
}

func TestDelegatedPrefixReachesAGuest(t *testing.T) {
	kit.BeyondStock(t) // they need dibbler, which Debian dropped
	host := kit.Begin(t, kit.Netagent, kit.Native)
	delegate(t)
	network := kit.NewNetwork(t)
	subnet := network.AddSubnet(t, subnets.CreateOpts{
		SubnetPoolID: "prefix_delegation", IPv6RAMode: "slaac", IPv6AddressMode: "slaac",
	})
	router := kit.NewRouter(t, kit.RouterKind{}, network)
	guest := kit.NewGuest(t, network, host)

	delegated := func() netip.Prefix {
		shown, err := subnets.Get(t.Context(), kit.API, subnet.ID).Extract()
		kit.Check(t, err)
		return netip.MustParsePrefix(shown.CIDR)
	}
	var prefix netip.Prefix
	kit.Await(t, "the subnet has a prefix of the pool", func() error {
		prefix = delegated()
		if !pool.Contains(prefix.Addr()) {
			return errors.New("it has " + prefix.String())
		}
		return nil
	})
	var address netip.Addr
	kit.Await(t, "the port has an address of that prefix", func() error {
		port, err := ports.Get(t.Context(), kit.API, guest.Port.ID).Extract()
		kit.Check(t, err)
		address = netip.MustParseAddr(port.FixedIPs[0].IPAddress)
		return kit.Expect(netip.PrefixFrom(address, 64).Masked(), prefix)
	})

	guest.PowerOn(t)
	kit.Await(t, "the guest has its port's address by SLAAC", func() error {
		shown := guest.Sh(t, "ip -6 -br address show dev eth0 scope global -tentative")
		if !strings.Contains(shown, address.String()+"/64") {
			return errors.New("it has " + shown)
		}
		return nil
	})
	// Routing what it delegates is the upstream's job.
	kit.Outside.Sh(t, "ip route replace %s via %s", prefix, router.Address6)
	kit.Outside.Mirror(t)
	guest.AwaitReach(t, kit.OutsideAddress6, address)

	// Under another DUID the server would delegate another prefix.
	host.Switch(t, kit.Netagent, kit.Native)
	kit.Holds(t, "the prefix outlives a restart", 5*time.Second, func() error { return kit.Expect(delegated(), prefix) })
	guest.AwaitReach(t, kit.OutsideAddress6, address)
}
