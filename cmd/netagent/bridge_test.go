package main

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// guestsFile has the guest web behind a router. It lacks the network public, its subnets, and the end of the gateway.
const guestsFile = `
ports:
- {name: web, network: private, mac_address: "` + webMAC + `", fixed_ips: [{ip_address: ` + webAddress + `}]}
networks:
- {name: private, bridge: vmbr1}
- {name: public, router:external: true, %s}
subnets:
- {name: v4, network: private, cidr: 10.0.0.0/24}
- {name: v6, network: private, cidr: "2001:db8:1::/64", ipv6_ra_mode: slaac, ipv6_address_mode: slaac}
%s
routers:
- {name: router, interfaces: [{subnet: v4}, {subnet: v6}], external_gateway_info: {network: public, %s}}
`

const (
	lanSubnets = `- {network: public, cidr: 192.0.2.0/24, enable_dhcp: false, allocation_pools: [{start: 192.0.2.100, end: 192.0.2.110}]}
- {network: public, cidr: "2001:db8::/64", enable_dhcp: false}`
	hostAddress, lanAddress = "192.0.2.10", "192.0.2.1"
)

// newBox gives the host a bridge vmbr1 for guests, and a NIC that leads to a machine on the LAN. No daemon runs yet.
func newBox(t *testing.T, text string) *cloud {
	t.Helper()
	nettest.NeedRoot(t)
	c := &cloud{topology: write(t, filepath.Join(t.TempDir(), "cloud.yaml"), text), statePath: t.TempDir(), outside: nettest.NewPlace(t)}
	c.flags = "--topology " + c.topology + " --state-path " + c.statePath
	box.Sh(t, "ip link add vmbr1 up type bridge; ip link add nic up address 52:54:00:00:00:01 type veth peer name eth0 netns %s", c.outside)
	c.outside.Sh(t, "ip link set eth0 address 02:00:00:00:00:01 up; ip address add %s/24 dev eth0", lanAddress)
	t.Cleanup(func() {
		expect(t, c.flags+" cleanup", 0)
		box.Sh(t, `for device in nic vmbr0 vmbr1; do ip link delete $device || true; done; sysctl net.ipv4.ip_forward=0
			for program in iptables ip6tables; do $program -P FORWARD ACCEPT; done`)
	})
	return c
}

// bridgeNIC moves the host onto a bridge vmbr0, as Proxmox does.
func bridgeNIC(t *testing.T) {
	t.Helper()
	box.Sh(t, "ip link add vmbr0 up type bridge; ip link set nic master vmbr0; ip address add %s/24 dev vmbr0", hostAddress)
}

func (c *cloud) bootWeb(t *testing.T) {
	t.Helper()
	c.web = plug(t, "vmbr1", webMAC)
	nettest.Eventually(t, "the guest has its lease", func() bool { return lease(t, c.web) == webAddress })
}

func awaitOutput(t *testing.T, place nettest.Place, script string, parts ...string) {
	t.Helper()
	nettest.Eventually(t, fmt.Sprintf("%s prints %q", script, parts), func() bool {
		output, _ := place.Try("%s", script)
		return containsAll(output, parts...)
	})
}

// hostState is all of the host's own that netagent may change.
func hostState(t *testing.T) string {
	t.Helper()
	return box.Sh(t, `for device in nic vmbr0 vmbr1; do
			[ -e /sys/class/net/$device ] || continue
			cat /sys/class/net/$device/mtu; tc qdisc show dev $device
			cd /proc/sys/net; grep . ipv4/conf/$device/* ipv6/conf/$device/accept_ra ipv6/conf/$device/disable_ipv6
		done
		cat /sys/class/net/vmbr0/address 2>/dev/null || true
		ip -4 -br address show scope global; ip route; (iptables-save; ip6tables-save) | grep -e ^-A -e '^:.* - ' || true`)
}

func expectHostState(t *testing.T, want string) {
	t.Helper()
	if got := hostState(t); got != want {
		t.Errorf("the host had:\n%s\nand has:\n%s", want, got)
	}
}

func inPlace(t *testing.T, place nettest.Place, work func() error) error {
	t.Helper()
	if place == box {
		return work()
	}
	return namespace.Do(spec.Namespace(place), work)
}

// greet has a place tell each TCP client its own name and the client's address.
func greet(t *testing.T, place nettest.Place, name string, port int) (listener net.Listener) {
	t.Helper()
	if err := inPlace(t, place, func() (err error) {
		listener, err = net.Listen("tcp4", fmt.Sprint(":", port))
		return err
	}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			fmt.Fprint(conn, name, " sees ", netip.MustParseAddrPort(conn.RemoteAddr().String()).Addr())
			conn.Close()
		}
	}()
	return listener
}

func awaitGreeting(t *testing.T, from nettest.Place, address, want string) {
	t.Helper()
	nettest.Eventually(t, address+" says "+want, func() bool {
		var conn net.Conn
		if inPlace(t, from, func() (err error) {
			conn, err = net.DialTimeout("tcp4", address, 200*time.Millisecond)
			return err
		}) != nil {
			return false
		}
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(time.Second))
		greeting, _ := io.ReadAll(conn)
		return strings.HasPrefix(string(greeting), want)
	})
}

// arrives sends one datagram. A veth delivers within the sender's call, so there is little to wait for.
func arrives(t *testing.T, from nettest.Place, address string, at net.PacketConn) bool {
	t.Helper()
	sender := listen(t, from, "udp4", ":0")
	defer sender.Close()
	if _, err := sender.WriteTo([]byte("hello"), udpAddress(address, netip.MustParseAddrPort(at.LocalAddr().String()).Port())); err != nil {
		t.Fatal(err)
	}
	_ = at.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
	_, _, err := at.ReadFrom(make([]byte, 16))
	return err == nil
}

func TestTheHostIsNoPartOfAGuestsNetwork(t *testing.T) {
	c := newBox(t, fmt.Sprintf(guestsFile, "bridge: vmbr0", lanSubnets, ""))
	bridgeNIC(t)
	// The host routes for others, takes advertisements all the same, and has learned from this network before.
	box.Sh(t, "sysctl net.ipv4.ip_forward=1 net.ipv6.conf.vmbr1.accept_ra=2; ip address add 2001:db8:1::99/64 dev vmbr1 valid_lft 999 preferred_lft 999")
	before := hostState(t)
	c.process = start(t, c.flags)
	c.bootWeb(t)
	onHost, onLAN := listen(t, box, "udp4", ":7"), listen(t, c.outside, "udp4", ":7")

	// Each way is tried with the host for a neighbour, by the bridge's MAC or by one that no bridge forwards.
	ways := func() (open []string) {
		mac := box.Sh(t, "cat /sys/class/net/vmbr1/address")
		c.web.Sh(t, "ip route replace 192.0.2.0/24 dev eth0; ip neighbour replace %s lladdr %s dev eth0", lanAddress, mac)
		if arrives(t, c.web, lanAddress, onLAN) {
			open = append(open, "routed")
		}
		for _, to := range []string{mac, "01:80:c2:00:00:0e"} {
			c.web.Sh(t, "ip neighbour replace %s lladdr %s dev eth0", hostAddress, to)
			if arrives(t, c.web, hostAddress, onHost) {
				open = append(open, "by "+to)
			}
		}
		c.web.Sh(t, "ip neighbour delete %s dev eth0", hostAddress)
		if arrives(t, c.web, hostAddress, onHost); strings.Contains(c.web.Sh(t, "ip neighbour show %s", hostAddress), "lladdr") {
			open = append(open, "ARP")
		}
		// The datagram waits for its ARP answer, and would get one from a new bridge that is not sealed yet.
		c.web.Sh(t, "ip neighbour flush to %s nud all", hostAddress)
		return open
	}
	expectApart := func() {
		t.Helper()
		awaitOutput(t, c.web, "ping -c1 -W1 10.0.0.1; rdisc6 -1 -r1 eth0", " 0% packet loss", "2001:db8:1::/64")
		awaitOutput(t, box, "iptables -t mangle -S", "-i "+string(c.web))
		if learned := box.Sh(t, "ip address show vmbr1 | grep inet || true; ip -6 route show dev vmbr1; ip neighbour show dev vmbr1"); learned != "" {
			t.Errorf("the host has from the guests' network:\n%s", learned)
		}
		if open := ways(); open != nil {
			t.Errorf("a guest reaches the host: %q", open)
		}
	}
	expectApart()

	box.Sh(t, "ip link delete vmbr1")
	await(t, "status", 1, "there is no bridge vmbr1")
	box.Sh(t, "ip link add vmbr1 up type bridge; sysctl net.ipv6.conf.vmbr1.accept_ra=2; ip link set %s master vmbr1", c.web)
	expectApart()

	c.stop(t)
	expect(t, c.flags+" cleanup", 0, "seal of vmbr1")
	expectHostState(t, before)
	if open := ways(); len(open) != 4 {
		t.Errorf("without netagent, only these ways are open: %q", open)
	}
}

func TestTheHostsOwnBridgeStaysAsItIs(t *testing.T) {
	text := fmt.Sprintf(guestsFile, "bridge: vmbr0, mtu: 1280", lanSubnets, "")
	c := newBox(t, strings.Replace(text, "networks:\n", "networks:\n- {name: bare, id: 00000003-0000-4000-8000-000000000000, mtu: 1400}\n", 1))
	// Nearly any other port's MAC is lower, and would become the bridge's.
	box.Sh(t, "ip link set nic address fe:ff:ff:ff:ff:00; iptables -P FORWARD DROP; ip6tables -P FORWARD DROP")
	bridgeNIC(t)
	before := hostState(t)
	c.process = start(t, c.flags)
	c.bootWeb(t)
	greet(t, c.outside, "lan", 80)
	awaitGreeting(t, c.web, lanAddress+":80", "lan sees 192.0.2.1")
	awaitGreeting(t, box, lanAddress+":80", "lan sees "+hostAddress)
	awaitOutput(t, box, "ip link show vmbr0; ip -6 address show vmbr0", "mtu 1500", "fe:ff:ff:ff:ff:00", "fe80::")

	const bare = "brq00000003-00"
	awaitOutput(t, box, "ip link show "+bare, "mtu 1400", ",UP")
	c.edit(t, "mtu: 1400", "mtu: 1300")
	awaitOutput(t, box, "ip link show "+bare, "mtu 1300")

	// A guests' network on the host's bridge would put a second DHCP server and a second 10.0.0.1 on the LAN.
	c.edit(t, "bridge: vmbr0, ", "")
	c.edit(t, "bridge: vmbr1", "bridge: vmbr0")
	refusal := "network private: it is not served, as the bridge vmbr0 carries the host's own address " + hostAddress
	await(t, "status", 1, refusal)
	expect(t, "check "+c.flags, 1, "carries the host's own address")
	nettest.Eventually(t, "no port is on either bridge", func() bool {
		return !strings.Contains(box.Sh(t, "ip link show master vmbr0; ip link show master vmbr1"), " tap")
	})
	awaitGreeting(t, box, lanAddress+":80", "lan sees "+hostAddress)

	c.stop(t)
	expect(t, c.flags+" cleanup --dry-run", 0, bare)
	expect(t, c.flags+" cleanup", 0, bare)
	expectHostState(t, before)
	if left := box.Sh(t, "ip link"); strings.Contains(left, bare) {
		t.Errorf("left after cleanup:\n%s", left)
	}
}

// gatewayAddresses returns the global addresses on the router's gateway.
func gatewayAddresses() (addresses []string) {
	listed, _ := box.Try("ip -n $(ip netns | grep -o 'qrouter-[^ ]*') -o address show scope global | grep qg-")
	for _, match := range regexp.MustCompile(`inet6? ([^/]+)/`).FindAllStringSubmatch(listed, -1) {
		addresses = append(addresses, match[1])
	}
	return addresses
}

func awaitGateway(t *testing.T, count int, without ...string) (addresses []string) {
	t.Helper()
	nettest.Eventually(t, fmt.Sprintf("the gateway has %d addresses, and none of %q", count, without), func() bool {
		addresses = gatewayAddresses()
		for _, address := range addresses {
			if strings.Contains(" "+strings.Join(without, " ")+" ", " "+address+" ") {
				return false
			}
		}
		return len(addresses) == count
	})
	return addresses
}

func TestNoAddressIsTakenFromAnotherMachine(t *testing.T) {
	const named = "192.0.2.50"
	c := newBox(t, fmt.Sprintf(guestsFile, "bridge: vmbr0", lanSubnets, "")+`floatingips:
- {name: chosen, floating_network: public, port: web}
- {floating_network: public, floating_ip_address: `+named+`, port_forwardings: [{external_port: 1, internal_port: 1, internal_port_id: web}]}
- {floating_network: public, floating_ip_address: `+hostAddress+`, port_forwardings: [{external_port: 1, internal_port: 1, internal_port_id: web}]}
`)
	// With no vmbr0 to ask on, these are the addresses that follow from the file alone.
	var wished []string
	for _, match := range regexp.MustCompile(`public/(?:router|chosen) .*\[(.*)\]`).FindAllStringSubmatch(expect(t, "check "+c.flags, 1), -1) {
		wished = append(wished, strings.Fields(match[1])...)
	}
	if len(wished) != 3 {
		t.Fatalf("the file comes to %q", wished)
	}
	hold := func(addresses ...string) {
		c.outside.Sh(t, "for address in %s; do ip address add $address dev eth0 nodad 2>/dev/null; done", strings.Join(addresses, " "))
	}
	bridgeNIC(t)
	hold(append(wished, named)...)
	c.process = start(t, c.flags)
	taken := awaitGateway(t, 3)
	for _, address := range append(wished, named, hostAddress) {
		if strings.Contains(fmt.Sprintln(taken, ""), address+" ") || !strings.Contains(read(t, c.logPath), address+" on vmbr0 is held by") {
			t.Errorf("%s is held; the router has %q", address, taken)
		}
	}
	await(t, "status", 1, named+" on vmbr0 is held by 02:00:00:00:00:01", hostAddress+" on vmbr0 is held by this host")
	expect(t, "check "+c.flags, 0, append(taken, named+" on vmbr0 is held")...)

	// Our own addresses are not held, and one that works is not given up to a machine that came later.
	c.stop(t)
	hold(taken[0])
	c.process = start(t, c.flags)
	await(t, "status", 1, taken[0]+" on vmbr0 is netagent's, and 02:00:00:00:00:01 answers for it too")
	await(t, "diff", 0)
	if again := gatewayAddresses(); fmt.Sprint(again) != fmt.Sprint(taken) {
		t.Errorf("a restart has changed %q to %q", taken, again)
	}

	c.outside.Sh(t, "ip address delete %s/32 dev eth0", named)
	box.Sh(t, "ip link set nic alias changed") // spares the wait for the next question
	awaitGateway(t, 4)
}

func TestAnUplinkThatIsJoinedLaterIsAskedThen(t *testing.T) {
	c := newBox(t, fmt.Sprintf(guestsFile, "id: 00000004-0000-4000-8000-000000000000", lanSubnets, ""))
	c.process = start(t, c.flags)
	first := awaitGateway(t, 2)
	c.outside.Sh(t, "ip address add %s/24 dev eth0; ip address add %s/64 dev eth0 nodad", first[0], first[1])
	box.Sh(t, "ip link set nic master brq00000004-00")
	awaitGateway(t, 2, first...)
	box.Sh(t, "ip link set nic nomaster")
}

func TestABoxWithOneAddress(t *testing.T) {
	c := newBox(t, fmt.Sprintf(guestsFile, "uplink: nic, id: 00000005-0000-4000-8000-000000000000", "", `port_forwardings: [
  {external_port: 2222, internal_port: 22, internal_port_id: web}, {external_port: 22, internal_port: 22, internal_port_id: web},
  {protocol: udp, external_port_range: "5000:5009", internal_port_range: "6000:6009", internal_port_id: web}]`))
	// The host has a second network, a firewall like Docker's, and an SSH server.
	other := plug(t, "vmbr1", "02:00:00:00:00:02")
	other.Sh(t, "ip address add 198.51.100.2/24 dev eth0; ip route add default via 198.51.100.1")
	box.Sh(t, `ip link set %[1]s nomaster; ip address add 198.51.100.1/24 dev %[1]s; iptables -P FORWARD DROP
		ip address add %s/24 dev nic; ip route add default via %s`, other, hostAddress, lanAddress)
	c.outside.Sh(t, "ip route add default via %s; ip address add 169.254.7.7/32 dev eth0", hostAddress)
	sshd := greet(t, box, "host", 22)
	before := hostState(t)
	c.process = start(t, c.flags)
	c.bootWeb(t)
	greet(t, c.web, "web", 22)
	greet(t, c.outside, "lan", 80)

	expectServed := func(address string) {
		t.Helper()
		awaitGreeting(t, c.web, lanAddress+":80", "lan sees "+address)
		awaitGreeting(t, c.outside, address+":2222", "web sees "+lanAddress)
		awaitGreeting(t, c.outside, address+":22", "host sees "+lanAddress)
		awaitGreeting(t, box, address+":2222", "web sees")
		awaitGreeting(t, box, address+":22", "host sees")
		awaitGreeting(t, c.web, address+":2222", "web sees")
	}
	expectServed(hostAddress)
	const kept = "tcp port 22 of nic is not forwarded, as the host itself listens there"
	await(t, "status", 1, kept)
	expect(t, "check "+c.flags, 1, kept)
	sender, inGuest := listen(t, c.outside, "udp4", ":0"), listen(t, c.web, "udp4", ":6003")
	_, _ = sender.WriteTo([]byte("hello"), udpAddress(hostAddress, 5003))
	_ = inGuest.SetReadDeadline(time.Now().Add(time.Minute))
	if _, _, err := inGuest.ReadFrom(make([]byte, 16)); err != nil {
		t.Error(err)
	}

	// Even where the host's own firewall forbids nothing.
	box.Sh(t, "iptables -P FORWARD ACCEPT")
	router := nettest.Place(box.Sh(t, "ip netns | grep -o 'qrouter-[^ ]*'"))
	routerAddress := gatewayAddresses()[0]
	onHost, onLAN, onOther := listen(t, box, "udp4", ":7"), listen(t, c.outside, "udp4", ":7"), listen(t, other, "udp4", ":7")
	if !arrives(t, c.web, lanAddress, onLAN) {
		t.Error("no datagram gets out")
	}
	for way, open := range map[string]bool{
		"from a guest to the host":                  arrives(t, c.web, hostAddress, onHost) || arrives(t, c.web, "169.254.32.1", onHost),
		"from a guest to the host's other network":  arrives(t, c.web, "198.51.100.2", onOther),
		"from a guest to the LAN's link-local ones": arrives(t, c.web, "169.254.7.7", onLAN),
		"from the LAN to the host's other network":  arrives(t, c.outside, "198.51.100.2", onOther),
		"from the LAN to the router":                arrives(t, c.outside, routerAddress, listen(t, router, "udp4", ":7")),
	} {
		if open {
			t.Errorf("the way %s is open", way)
		}
	}

	const leased = "192.0.2.11"
	box.Sh(t, `iptables -P FORWARD DROP; ip address flush dev nic; ip address add %s/24 dev nic; ip route add default via %s
		for table in filter mangle nat; do iptables -t $table -F; done
		sysctl net.ipv4.conf.nic.forwarding=0; ip address flush dev brq00000005-00`, leased, lanAddress)
	expectServed(leased)

	sshd.Close()
	c.edit(t, "external_port: 2222", "external_port: 2223")
	awaitGreeting(t, c.outside, leased+":22", "web sees")
	await(t, "status", 0)

	// With no daemon, the rules follow a new address, and give way to a new server of the host's.
	c.stop(t)
	box.Sh(t, "ip address flush dev nic; ip address add %s/24 dev nic; ip route add default via %s", hostAddress, lanAddress)
	greet(t, box, "host", 22)
	awaitGreeting(t, c.outside, hostAddress+":2223", "web sees")
	awaitGreeting(t, c.outside, hostAddress+":22", "host sees")
	awaitGreeting(t, c.web, lanAddress+":80", "lan sees "+hostAddress)

	ofTheRouter := "src=" + routerAddress + " "
	if flows := box.Sh(t, "conntrack -L"); !strings.Contains(flows, ofTheRouter) {
		t.Errorf("the router has no flows:\n%s", flows)
	}
	expect(t, c.flags+" cleanup", 0, "netagent-up-FORWARD", "brq00000005-00")
	expectHostState(t, before)
	if flows := box.Sh(t, "conntrack -L"); strings.Contains(flows, ofTheRouter) {
		t.Errorf("flows are left:\n%s", flows)
	}
}
