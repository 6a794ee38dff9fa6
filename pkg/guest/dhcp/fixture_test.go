package dhcp

import (
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv6"

	"netagent/internal/nettest"
	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

var (
	ip       = netip.MustParseAddr
	prefix   = netip.MustParsePrefix
	settings = model.Settings{Domain: "lab.test", LeaseDuration: 24 * time.Hour, IsolatedMetadata: true}

	ownPort = port(2, "10.0.0.2", "2001:db8::2")
	// guestPort has an address of each family, remotePort lives on another segment, and darkPort has DHCP off.
	guestPort, remotePort, darkPort = port(10, "10.0.0.10", "2001:db8::10"), port(11, "10.1.0.11", "2001:db8:1::11"), port(12, "10.2.0.12")
	strangerMAC                     = neutron.MAC{2, 0, 0, 0, 0, 0x99}
)

func id(n int) neutron.ID { return neutron.ID(fmt.Sprintf("00000000-0000-4000-8000-%012d", n)) }

func baseNetwork() neutron.Network {
	return neutron.Network{
		ID: id(1), MTU: 1450,
		Subnets: []neutron.Subnet{
			{ID: id(101), CIDR: prefix("10.0.0.0/16"), EnableDHCP: true, GatewayIP: ip("10.0.0.1")},
			{ID: id(102), CIDR: prefix("2001:db8::/64"), EnableDHCP: true, IPv6AddressMode: neutron.DHCPv6Stateful},
			{ID: id(103), CIDR: prefix("10.2.0.0/24")},
			{ID: id(104), CIDR: prefix("2001:db8:2::/64"), EnableDHCP: true, IPv6AddressMode: neutron.DHCPv6Stateless},
		},
		NonLocalSubnets: []neutron.Subnet{
			{ID: id(105), CIDR: prefix("10.1.0.0/24"), EnableDHCP: true, GatewayIP: ip("10.1.0.1"), SegmentID: id(201)},
			{ID: id(106), CIDR: prefix("2001:db8:1::/64"), EnableDHCP: true, SegmentID: id(201)},
		},
	}
}

func port(n int, addresses ...string) neutron.Port {
	p := neutron.Port{ID: id(1000 + n), MAC: neutron.MAC{0xfa, 0x16, 0x3e, 0, byte(n >> 8), byte(n)}}
	subnets := model.New(baseNetwork(), neutron.Port{}, model.Settings{})
	for _, address := range addresses {
		p.FixedIPs = append(p.FixedIPs, neutron.FixedIP{SubnetID: subnets.SubnetContaining(ip(address)).ID, Address: ip(address)})
	}
	return p
}

// withOptions takes names and values in turn.
func withOptions(p neutron.Port, version int, pairs ...string) neutron.Port {
	for ; len(pairs) > 0; pairs = pairs[2:] {
		p.ExtraDHCPOptions = append(p.ExtraDHCPOptions, neutron.DHCPOption{Name: pairs[0], Value: pairs[1], IPVersion: version})
	}
	return p
}

// endpointWith serves the usual ports, and those given in addition or in their place.
func endpointWith(ports ...neutron.Port) *Endpoint {
	network := baseNetwork()
	network.Ports = append([]neutron.Port{guestPort, remotePort, darkPort}, ports...)
	return &Endpoint{Device: "tap0", Network: model.New(network, ownPort, settings)}
}

func message4(kind dhcpv4.MessageType, mac neutron.MAC, modifiers ...dhcpv4.Modifier) *dhcpv4.DHCPv4 {
	message, err := dhcpv4.New(append([]dhcpv4.Modifier{dhcpv4.WithHwAddr(mac.HardwareAddr()), dhcpv4.WithMessageType(kind)}, modifiers...)...)
	if err != nil {
		panic(err)
	}
	return message
}

func with(code byte, data ...byte) dhcpv4.Modifier {
	return dhcpv4.WithGeneric(dhcpv4.GenericOptionCode(code), data)
}

func withAddress(code byte, address string) dhcpv4.Modifier {
	return with(code, ip(address).AsSlice()...)
}
func from(address string) dhcpv4.Modifier { return dhcpv4.WithClientIP(net.ParseIP(address)) }
func via(relay string) dhcpv4.Modifier    { return dhcpv4.WithGatewayIP(net.ParseIP(relay)) }

// decode4 reads a reply with the library, and adds the options that overflowed into the header.
func decode4(t interface{ Fatalf(string, ...any) }, packet []byte) *dhcpv4.DHCPv4 {
	message, err := dhcpv4.FromBytes(packet)
	if err != nil {
		t.Fatalf("decode %x: %v", packet, err)
	}
	if overload := message.Options[optOverload]; overload != nil {
		if overload[0]&overloadFile != 0 {
			message.BootFileName, err = "", message.Options.FromBytes(packet[atFile:atCookie])
		}
		if overload[0]&overloadServerName != 0 && err == nil {
			message.ServerHostName, err = "", message.Options.FromBytes(packet[atServerName:atFile])
		}
		delete(message.Options, optOverload)
		if err != nil {
			t.Fatalf("decode the overflow of %x: %v", packet, err)
		}
	}
	return message
}

var anyDUID = &dhcpv6.DUIDEN{EnterpriseNumber: 43793, EnterpriseIdentifier: []byte("machine")}

func message6(kind dhcpv6.MessageType, options ...dhcpv6.Option) *dhcpv6.Message {
	message := &dhcpv6.Message{MessageType: kind, TransactionID: [3]byte{1, 2, 3}}
	for _, option := range append([]dhcpv6.Option{dhcpv6.OptClientID(anyDUID)}, options...) {
		message.AddOption(option)
	}
	return message
}

func serverOf(p neutron.Port) dhcpv6.Option {
	return dhcpv6.OptServerID(&dhcpv6.DUIDLL{HWType: ethernet, LinkLayerAddr: p.MAC.HardwareAddr()})
}

func associationOf(id byte, addresses ...string) dhcpv6.Option {
	option := &dhcpv6.OptIANA{IaId: [4]byte{3: id}}
	for _, address := range addresses {
		option.Options.Add(&dhcpv6.OptIAAddress{IPv6Addr: net.ParseIP(address)})
	}
	return option
}

// capAllocation fails the test if one packet's work takes more memory than a few times the densest packet needs.
func capAllocation(t *testing.T, work func()) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 256<<10 {
		t.Fatalf("one packet allocated %d bytes", allocated)
	}
}
