package kit

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/portsbinding"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/portsecurity"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	"github.com/miekg/dns"
)

const guestPrefix = "guest-"

// PortOptions asks for a machine's port, bound to a host.
func PortOptions(networkID string, host Host) ports.CreateOptsBuilder {
	// Port security is the L2 agent's business, and asks for modules that not every kernel has.
	return portsbinding.CreateOptsExt{
		CreateOptsBuilder: portsecurity.PortCreateOptsExt{
			CreateOptsBuilder: ports.CreateOpts{
				NetworkID: networkID, ProjectID: Project, DeviceOwner: "compute:nova", DeviceID: uuid.NewString(),
			},
			PortSecurityEnabled: new(false),
		},
		HostID: host.Name,
	}
}

// Guest is a tenant's machine: a namespace behind a port, plugged as Nova would plug it.
type Guest struct {
	Place
	Port *ports.Port
	// Address and Address6 are those that Neutron gave the port.
	Address, Address6 netip.Addr
	// Lease is the one it booted with.
	Lease Lease
}

// NewGuest makes and plugs a machine. Its link is down until PowerOn or Boot.
func NewGuest(t testing.TB, network *Network, host Host) *Guest {
	t.Helper()
	port, err := ports.Create(t.Context(), API, PortOptions(network.ID, host)).Extract()
	Check(t, err)
	undo(t, func(ctx context.Context) error { return ports.Delete(ctx, API, port.ID).Err })
	namespace, tap := guestPrefix+port.ID[:11], "tap"+port.ID[:11]
	guest := &Guest{Place: host.Namespace(namespace), Port: port}
	for _, fixed := range port.FixedIPs {
		if address := netip.MustParseAddr(fixed.IPAddress); address.Is4() {
			guest.Address = address
		} else {
			guest.Address6 = address
		}
	}
	host.Sh(t, `ip netns add %[1]s
		ip link add %[2]s type veth peer name eth0 address %[3]s netns %[1]s
		sysctl -qw net.ipv6.conf.%[2]s.disable_ipv6=1
		ip link set %[2]s up`, namespace, tap, port.MACAddress)
	if os.Getenv("LAB_DATAPATH") != "kernel" {
		// Open vSwitch's userspace datapath does not finish offloaded checksums.
		guest.Sh(t, "ethtool -K eth0 tx off")
	}
	guest.Sh(t, "sysctl -qw net.ipv6.conf.eth0.disable_ipv6=0; ip link set lo up")
	unplug := ":"
	if os.Getenv("LAB_L2") == "linuxbridge" {
		bridge := "brq" + network.ID[:11]
		Await(t, "the L2 agent makes "+bridge, func() error {
			_, err := host.Try("ip link set %s master %s", tap, bridge)
			return err
		})
	} else {
		host.Sh(t, `ovs-vsctl add-port br-int %[1]s tag=4095 -- set interface %[1]s \
			external_ids:iface-id=%[2]s external_ids:attached-mac=%[3]s`, tap, port.ID, port.MACAddress)
		unplug = "ovs-vsctl del-port " + tap
	}
	t.Cleanup(func() { host.Sh(t, "%s; ip link delete %s; ip netns delete %s", unplug, tap, namespace) })
	return guest
}

// PowerOn raises the link once the port is ACTIVE: wired by the L2 agent and declared served by a DHCP agent.
func (g *Guest) PowerOn(t testing.TB) *Guest {
	t.Helper()
	const between = 20 * time.Second
	nudge := time.Now().Add(between)
	Await(t, "the status of port "+g.Port.ID, func() error {
		// Two reports at one instant can race in the server and leave the port DOWN. A new name makes the L2 agent
		// report again. It lifts no block of the DHCP agent's, which hears of no such change.
		if time.Now().After(nudge) {
			nudge = nudge.Add(between)
			t.Logf("port %s is still DOWN: prompting the L2 agent", g.Port.ID)
			Check(t, ports.Update(t.Context(), API, g.Port.ID, ports.UpdateOpts{Name: new(nudge.Format(time.TimeOnly))}).Err)
		}
		port, err := ports.Get(t.Context(), API, g.Port.ID).Extract()
		Check(t, err)
		return Expect(port.Status, "ACTIVE")
	})
	g.Sh(t, "ip link set eth0 up")
	return g
}

// Boot takes a lease and sets eth0 up from it.
func (g *Guest) Boot(t testing.TB) *Guest {
	t.Helper()
	g.Lease = g.PowerOn(t).AwaitLease(t)
	g.Sh(t, "ip link set eth0 mtu %s; ip address replace %s/%s dev eth0", g.Lease["mtu"], g.Lease["ip"], g.Lease["mask"])
	routes := strings.Fields(g.Lease["staticroutes"])
	if len(routes) == 0 && g.Lease["router"] != "" {
		routes = []string{"default", g.Lease["router"]}
	}
	for ; len(routes) >= 2; routes = routes[2:] {
		g.Sh(t, "ip route replace %s dev eth0 via %s", routes[0], routes[1])
	}
	return g
}

// Lease holds the fields of a DHCP lease under the names that busybox udhcpc gives them.
type Lease map[string]string

// AskLease makes one DHCP exchange with a second for each answer. It fails unless the lease is for the port's address.
func (g *Guest) AskLease() (Lease, error) {
	// udhcpc hands the lease to its script in the environment, and the event's name as the argument.
	output, err := g.Try(`script=$(mktemp -p %s); trap 'rm $script' EXIT
		printf '#!/bin/sh\n[ $1 != bound ] || env\n' >$script; chmod +x $script
		env -i /bin/busybox udhcpc -i eth0 -f -n -q -T1 -t1 -s $script -O mtu -O staticroutes`, Path())
	if err != nil {
		return nil, err
	}
	lease := Lease{}
	for line := range strings.Lines(output) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), "="); ok {
			lease[name] = value
		}
	}
	return lease, Expect(lease["ip"], g.Address.String())
}

// AwaitLease repeats AskLease until it succeeds.
func (g *Guest) AwaitLease(t testing.TB) (lease Lease) {
	t.Helper()
	Await(t, "a lease for "+g.Address.String(), func() (err error) {
		lease, err = g.AskLease()
		return err
	})
	return lease
}

// Resolver is the first DNS server of the guest's lease.
func (g *Guest) Resolver() netip.AddrPort {
	first, _, _ := strings.Cut(g.Lease["dns"], " ")
	return netip.AddrPortFrom(netip.MustParseAddr(first), 53)
}

// ResolvesItself asks once, with a second for the answer, for the address of the guest's own name.
func (g *Guest) ResolvesItself() error {
	conn, err := g.Dial("udp", g.Resolver())
	if err != nil {
		return err
	}
	defer conn.Close()
	name := "host-" + strings.ReplaceAll(g.Address.String(), ".", "-") + ".lab.test."
	client := dns.Client{Timeout: time.Second}
	reply, _, err := client.ExchangeWithConn(new(dns.Msg).SetQuestion(name, dns.TypeA), &dns.Conn{Conn: conn})
	if err != nil {
		return err
	}
	for _, record := range reply.Answer {
		if a, ok := record.(*dns.A); ok {
			return Expect(a.A.String(), g.Address.String())
		}
	}
	return fmt.Errorf("no address in %s", reply)
}

// HearsPrefix solicits a router advertisement once, and looks for the prefix in it.
func (g *Guest) HearsPrefix(prefix string) error {
	output, err := g.Try("rdisc6 -1 -q -r1 -w1000 eth0")
	if err == nil && !strings.Contains(output, prefix) {
		return errors.New("the router advertises only: " + output)
	}
	return err
}
