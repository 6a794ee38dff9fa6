package dhcp

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv6"

	"netagent/pkg/guest/model"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Heard reports whether a request from a MAC, a port's or not, is remembered.
func (s *Server) Heard(mac neutron.MAC) bool {
	_, heard4 := s.history.last(client{mac, false})
	_, heard6 := s.history.last(client{mac, true})
	return heard4 || heard6
}

// Explain tells, for each family that concerns a MAC, what it last asked and got, and what it would get now.
// It sends nothing.
func (s *Server) Explain(mac neutron.MAC) []inspect.Finding {
	endpoint := s.endpoint.Load()
	var findings []inspect.Finding
	add := func(ok bool, format string, args ...any) {
		findings = append(findings, inspect.Finding{Kind: "network", ID: endpoint.Network.ID, OK: ok, Text: fmt.Sprintf(format, args...)})
	}
	for _, ipv6 := range []bool{false, true} {
		protocol, dryRun := "DHCPv4", dryRun4
		if ipv6 {
			protocol, dryRun = "DHCPv6", dryRun6
		}
		last, heard := s.history.last(client{mac, ipv6})
		switch {
		case heard:
			outcome, at := last.result, time.Unix(last.unixTime, 0)
			add(meanings[outcome].good, "%s: the last request of %s was %s, %s ago; it got %s",
				protocol, mac, last.request, time.Since(at).Truncate(time.Second), describe(outcome, last.address))
		case endpoint.concerns(mac, ipv6):
			add(true, "%s: no request of %s has reached %s since this server started", protocol, mac, endpoint.Device)
		default:
			continue
		}
		if !s.hearsClients(ipv6) {
			add(false, "%s: nothing listens on %s", protocol, endpoint.Device)
			continue
		}
		outcome, details := dryRun(endpoint, mac)
		add(meanings[outcome.result].good, "%s: %s from %s would now get %s%s",
			protocol, outcome.request, mac, describe(outcome.result, outcome.address), details)
	}
	return findings
}

// concerns reports whether a guest would be expected to ask in a family.
func (e *Endpoint) concerns(mac neutron.MAC, ipv6 bool) bool {
	host := e.Network.ByMAC(mac)
	if host == nil {
		return !ipv6
	}
	return slices.ContainsFunc(host.Addresses, func(address model.Address) bool {
		return address.IP.Is6() == ipv6 && (!ipv6 || !e.distributed() && e.Network.SubnetOf(address).Served())
	})
}

func describe(outcome result, address netip.Addr) string {
	if address.IsValid() && meanings[outcome].good {
		return fmt.Sprintf("%s of %s", meanings[outcome].text, address)
	}
	return meanings[outcome].text
}

// remoteAddress returns a port's address on another segment, from which a relay would ask for it.
func (e *Endpoint) remoteAddress(mac neutron.MAC, ipv6 bool) netip.Addr {
	if host := e.Network.ByMAC(mac); host != nil && !e.distributed() {
		for _, address := range host.Addresses {
			if subnet := e.Network.SubnetOf(address); address.IP.Is6() == ipv6 && subnet.Served() && !subnet.Local {
				return address.IP
			}
		}
	}
	return netip.Addr{}
}

func dryRun4(endpoint *Endpoint, mac neutron.MAC) (verdict, string) {
	discover := dhcpv4.DHCPv4{
		OpCode: dhcpv4.OpcodeBootRequest, HWType: ethernet, ClientHWAddr: mac.HardwareAddr(),
		GatewayIPAddr: endpoint.remoteAddress(mac, false).AsSlice(),
		Options:       dhcpv4.OptionsFromList(dhcpv4.OptMessageType(dhcpv4.MessageTypeDiscover), dhcpv4.OptMaxMessageSize(maxPacket)),
	}
	reply := answer4(endpoint, discover.ToBytes(), false, make([]byte, maxPacket))
	offer, err := dhcpv4.FromBytes(reply.message)
	if err != nil {
		return reply.verdict, ""
	}
	details := []string{fmt.Sprintf("server %s, router %v, resolvers %v", offer.ServerIdentifier(), offer.Router(), offer.DNS())}
	if routes := offer.ClasslessStaticRoute(); len(routes) > 0 {
		details = append(details, fmt.Sprint(dhcpv4.Routes(routes)))
	}
	if offer.BootFileName != "" {
		details = append(details, fmt.Sprintf("boot file %q from %s", offer.BootFileName, offer.ServerIPAddr))
	}
	return reply.verdict, " (" + strings.Join(details, ", ") + ")"
}

func dryRun6(endpoint *Endpoint, mac neutron.MAC) (verdict, string) {
	request := request6{
		kind: dhcpv6.MessageTypeSolicit, transaction: make([]byte, 3), associations: []association{{id: make([]byte, 4)}},
	}
	if link := endpoint.remoteAddress(mac, true); link.IsValid() {
		request.relays = []relay6{{header: make([]byte, relayHeader)}}
		copy(request.relays[0].header[2:], link.AsSlice())
	}
	reply := answer6(endpoint, &request, mac)
	if reply.result == noAddress {
		request.kind = dhcpv6.MessageTypeInformationRequest
		request.associations = nil
		reply = answer6(endpoint, &request, mac)
	}
	return reply.verdict, ""
}
