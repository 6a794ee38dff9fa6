package fwaaslog

import (
	"net/netip"
	"slices"
	"testing"

	"netagent/pkg/guest"
	"netagent/pkg/neutron"
)

func TestHeadersAreWrittenAsByTheStockAgent(t *testing.T) {
	ip := netip.MustParseAddr
	ethernet := &guest.EthernetHeader{Destination: neutron.MAC{0xfa, 5: 1}, Source: neutron.MAC{0xfa, 5: 2}, EtherType: 0x800}
	v4 := &guest.IPv4Header{
		Source: ip("192.0.2.1"), Destination: ip("10.0.0.5"), HeaderWords: 5, TOS: 16, Flags: 2, TTL: 63, Protocol: 17,
		TotalLength: 29, Identification: 7, FragmentOffset: 1, Checksum: 99,
	}
	v6 := &guest.IPv6Header{
		Source: ip("2001:db8::1"), Destination: ip("2001:db8::2"), TrafficClass: 1, FlowLabel: 2, PayloadLength: 3, NextHeader: 58, HopLimit: 4,
	}
	for want, packet := range map[string]guest.LoggedPacket{
		"ethernet(dst='fa:00:00:00:00:01',ethertype=2048,src='fa:00:00:00:00:02')" +
			"ipv4(csum=99,dst='10.0.0.5',flags=2,header_length=5,identification=7,offset=1,option=None,proto=17,src='192.0.2.1',tos=16,total_length=29,ttl=63,version=4)" +
			"udp(csum=4,dst_port=2,src_port=1,total_length=3)": {
			Ethernet: ethernet, IPv4: v4, UDP: &guest.UDPHeader{SourcePort: 1, DestinationPort: 2, Length: 3, Checksum: 4},
		},
		"tcp(ack=7,bits=2,csum=4,dst_port=9,offset=8,option=None,seq=6,src_port=1,urgent=5,window_size=3)": {TCP: &guest.TCPHeader{
			SourcePort: 1, DestinationPort: 9, Window: 3, Checksum: 4, Urgent: 5, Sequence: 6, Acknowledgment: 7, HeaderWords: 8, Flags: 0xc2,
		}},
		"icmp(code=0,csum=1,data=echo(data=None,id=2,seq=3),type=8)": {ICMP: &guest.ICMPHeader{Type: 8, Checksum: 1, Identifier: 2, Sequence: 3}},
		"icmp(code=1,csum=2,data=None,type=3)":                       {ICMP: &guest.ICMPHeader{Type: 3, Code: 1, Checksum: 2}},
		"ipv6(dst='2001:db8::2',ext_hdrs=[],flow_label=2,hop_limit=4,nxt=58,payload_length=3,src='2001:db8::1',traffic_class=1,version=6)" +
			"icmpv6(code=0,csum=1,data=echo(data=None,id=2,seq=3),type_=128)": {
			IPv6: v6, ICMP: &guest.ICMPHeader{Type: 128, Checksum: 1, Identifier: 2, Sequence: 3},
		},
	} {
		if got := describe(packet); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func TestEachProjectGetsALineOfItsOwnAndNoMore(t *testing.T) {
	logs := []neutron.FirewallLog{{ID: "1", ProjectID: "a"}, {ID: "2", ProjectID: "b, port=x\n"}, {ID: "3", ProjectID: "a"}}
	want := []string{
		"action=DROP, project_id=a, log_resource_ids=['1', '3'], port=p, pkt=",
		"action=DROP, project_id=b%2C+port%3Dx%0A, log_resource_ids=['2'], port=p, pkt=",
	}
	if got := headsOf(guest.LogTag{Event: neutron.LogDrop, Port: "p"}, logs); !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
