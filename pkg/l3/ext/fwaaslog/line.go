package fwaaslog

import (
	"fmt"
	"net/url"
	"strings"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"netagent/pkg/guest"
	"netagent/pkg/neutron"
)

// The lines are the stock agent's, which operators' parsers know: each header's fields in alphabetical order.

// headsOf returns the start of each line that a packet with this tag gives: one for each project that has a log of it.
func headsOf(tag guest.LogTag, logs []neutron.FirewallLog) (heads []string) {
	var projects []string
	ids := map[string][]string{}
	for _, log := range logs {
		if ids[log.ProjectID] == nil {
			projects = append(projects, log.ProjectID)
		}
		ids[log.ProjectID] = append(ids[log.ProjectID], "'"+string(log.ID)+"'")
	}
	for _, project := range projects {
		// The escape changes no ID of Keystone's, and keeps any other from adding a field or a line.
		heads = append(heads, fmt.Sprintf("action=%s, project_id=%s, log_resource_ids=[%s], port=%s, pkt=",
			tag.Event, url.QueryEscape(project), strings.Join(ids[project], ", "), tag.Port))
	}
	return heads
}

// describe leaves out options and data, which are the tenant's own.
func describe(packet guest.LoggedPacket) string {
	var text []byte
	if h := packet.Ethernet; h != nil {
		text = fmt.Appendf(text, "ethernet(dst='%s',ethertype=%d,src='%s')", h.Destination, h.EtherType, h.Source)
	}
	if h := packet.IPv4; h != nil {
		text = fmt.Appendf(text,
			"ipv4(csum=%d,dst='%s',flags=%d,header_length=%d,identification=%d,offset=%d,option=None,proto=%d,src='%s',tos=%d,total_length=%d,ttl=%d,version=4)",
			h.Checksum, h.Destination, h.Flags, h.HeaderWords, h.Identification, h.FragmentOffset, h.Protocol, h.Source, h.TOS, h.TotalLength, h.TTL)
	}
	if h := packet.IPv6; h != nil {
		text = fmt.Appendf(text,
			"ipv6(dst='%s',ext_hdrs=[],flow_label=%d,hop_limit=%d,nxt=%d,payload_length=%d,src='%s',traffic_class=%d,version=6)",
			h.Destination, h.FlowLabel, h.HopLimit, h.NextHeader, h.PayloadLength, h.Source, h.TrafficClass)
	}
	if h := packet.TCP; h != nil {
		text = fmt.Appendf(text, "tcp(ack=%d,bits=%d,csum=%d,dst_port=%d,offset=%d,option=None,seq=%d,src_port=%d,urgent=%d,window_size=%d)",
			h.Acknowledgment, h.Flags&tcpFlagsBeforeECN, h.Checksum, h.DestinationPort, h.HeaderWords, h.Sequence, h.SourcePort, h.Urgent, h.Window)
	}
	if h := packet.UDP; h != nil {
		text = fmt.Appendf(text, "udp(csum=%d,dst_port=%d,src_port=%d,total_length=%d)", h.Checksum, h.DestinationPort, h.SourcePort, h.Length)
	}
	if h := packet.ICMP; h != nil && packet.IPv6 != nil {
		isEcho := h.Type == uint8(ipv6.ICMPTypeEchoRequest) || h.Type == uint8(ipv6.ICMPTypeEchoReply)
		text = fmt.Appendf(text, "icmpv6(code=%d,csum=%d,data=%s,type_=%d)", h.Code, h.Checksum, icmpData(h, isEcho), h.Type)
	} else if h != nil {
		isEcho := h.Type == uint8(ipv4.ICMPTypeEcho) || h.Type == uint8(ipv4.ICMPTypeEchoReply)
		text = fmt.Appendf(text, "icmp(code=%d,csum=%d,data=%s,type=%d)", h.Code, h.Checksum, icmpData(h, isEcho), h.Type)
	}
	return string(text)
}

// tcpFlagsBeforeECN are those that the stock agent shows, so that a SYN is always bits=2.
const tcpFlagsBeforeECN = 0x3f

func icmpData(h *guest.ICMPHeader, isEcho bool) string {
	if !isEcho {
		return "None"
	}
	return fmt.Sprintf("echo(data=None,id=%d,seq=%d)", h.Identifier, h.Sequence)
}
