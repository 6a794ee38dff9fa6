package dhcp

import (
	"encoding/hex"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const cloneID = "ff0000000100020000ab110123456789abcdef"

func sending(id string) string { return "-C -x 0x3d:" + id }

// renew returns the server's answer to a port's unicast request for its first address.
func (g vm) renew(p neutron.Port, clientID string) dhcpv4.MessageType {
	g.t.Helper()
	address := p.FixedIPs[0].Address
	g.Sh(g.t, "ip address replace %s/24 dev eth0", address)
	id, err := hex.DecodeString(clientID)
	check(g.t, err)
	request, err := dhcpv4.New(dhcpv4.WithHwAddr(p.MAC.HardwareAddr()), dhcpv4.WithMessageType(dhcpv4.MessageTypeRequest),
		dhcpv4.WithClientIP(address.AsSlice()), dhcpv4.WithOption(dhcpv4.OptClientIdentifier(id)))
	check(g.t, err)
	var conn *net.UDPConn
	check(g.t, namespace.Do(spec.Namespace(g.Place), func() (err error) {
		conn, err = net.ListenUDP("udp4", &net.UDPAddr{Port: dhcpv4.ClientPort})
		return err
	}))
	defer conn.Close()
	_, err = conn.WriteToUDPAddrPort(request.ToBytes(), netip.MustParseAddrPort("10.0.0.2:67"))
	check(g.t, err)
	check(g.t, conn.SetDeadline(time.Now().Add(time.Minute)))
	packet := make([]byte, 1500)
	size, err := conn.Read(packet)
	check(g.t, err)
	reply, err := dhcpv4.FromBytes(packet[:size])
	check(g.t, err)
	return reply.MessageType()
}

// ask6 returns the address that dhclient gets with a DUID.
func (g vm) ask6(duid string) (address string) {
	folder := g.t.TempDir()
	check(g.t, os.WriteFile(filepath.Join(folder, "conf"), []byte("send dhcp6.client-id "+duid+";\n"), 0o644))
	client := g.Start(g.t, "until ip -6 address show dev eth0 scope link -tentative | grep -q fe80; do sleep 0.1; done; "+
		"exec dhclient -6 -d -sf /bin/true -cf %[1]s/conf -lf %[1]s/leases -pf %[1]s/pid eth0", folder)
	defer func() { _ = client.Process.Kill() }()
	nettest.Eventually(g.t, "the guest has an IPv6 lease", func() bool {
		text, _ := os.ReadFile(filepath.Join(folder, "leases"))
		_, rest, _ := strings.Cut(string(text), "iaaddr ")
		address, _, _ = strings.Cut(rest, " {")
		return strings.Contains(rest, " {")
	})
	return address
}

func TestClonesWithOneClientIDKeepTheirLeases(t *testing.T) {
	bothBackends(t, func(t *testing.T, r *rig) {
		network, first, a := r.served()
		second := newPort(network, "10.0.0.51")
		r.putPort(second)
		b := newGuest(t, second)
		equal(t, "the first's address", a.ask(30, sending(cloneID))["ip"], "10.0.0.50")
		equal(t, "the second's address", b.ask(30, sending(cloneID))["ip"], "10.0.0.51")
		equal(t, "the first's renewal", a.renew(first, cloneID), dhcpv4.MessageTypeAck)
		equal(t, "the second's renewal", b.renew(second, cloneID), dhcpv4.MessageTypeAck)
	})
}

func TestClientIDInAnAdoptedDnsmasqsLeaseIsForgotten(t *testing.T) {
	r := newRig(t, Dnsmasq)
	network, first, a := r.served()
	second := newPort(network, "10.0.0.51")
	r.putPort(second)
	r.stop()
	// Host lines as a stock agent writes them.
	box.Sh(t, "sed -i 's/,tag:!dhcpv6,id:.$//' %s/host", r.folder(network.ID))
	check(t, syscall.Kill(r.dnsmasqPID(network.ID), syscall.SIGHUP))
	nettest.Eventually(t, "the lease has the id", func() bool {
		a.ask(30, sending(cloneID))
		return strings.Contains(box.Sh(t, "cat %s/leases", r.folder(network.ID)), "ab:cd:ef")
	})
	r.start()
	equal(t, "the second's address", newGuest(t, second).ask(30, sending(cloneID))["ip"], "10.0.0.51")
	equal(t, "the first's renewal", a.renew(first, cloneID), dhcpv4.MessageTypeAck)
}

func TestAPortsClientIDFindsItOnlyForAMACThatIsNoPorts(t *testing.T) {
	const id = "00:02:00:00:ab:11:01:23"
	bothBackends(t, func(t *testing.T, r *rig) {
		network := newNetwork("10.0.0.0/24", "2001:db8::/64")
		network.Subnets[1].IPv6AddressMode = neutron.DHCPv6Stateful
		owner, neighbour := newPort(network, "10.0.0.50", "2001:db8::50"), newPort(network, "10.0.0.51", "2001:db8::51")
		owner.ExtraDHCPOptions = []neutron.DHCPOption{{Name: "client-id", Value: id, IPVersion: 4}}
		withoutIPv4 := newPort(network, "2001:db8::52")
		r.server.put(network, owner, neighbour, withoutIPv4)
		r.start()
		flags := sending(strings.ReplaceAll(id, ":", ""))
		g, stranger := newGuest(t, neighbour), newGuest(t, newPort(network))
		equal(t, "the neighbour's address", g.ask(30, flags)["ip"], "10.0.0.51")
		equal(t, "the neighbour's IPv6 address", g.ask6(id), "2001:db8::51")
		equal(t, "the address of a port that has none", newGuest(t, withoutIPv4).ask(1, flags)["ip"], "")
		equal(t, "the owner's address", newGuest(t, owner).ask(30)["ip"], "10.0.0.50")
		equal(t, "the stranger's address", stranger.ask(30, flags)["ip"], "10.0.0.50")
		equal(t, "the stranger's IPv6 address", stranger.ask6(id), "2001:db8::50")
	})
}
