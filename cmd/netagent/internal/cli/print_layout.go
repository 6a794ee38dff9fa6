package cli

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"netagent/pkg/inspect"
)

// addresses leaves out those that are not set.
func addresses(all ...netip.Addr) string {
	var words []string
	for _, address := range all {
		if address.IsValid() {
			words = append(words, address.String())
		}
	}
	return strings.Join(words, " ")
}

func printGateway(p *page, detail inspect.Detail) {
	gateway := detail.Gateway
	if gateway == nil {
		if detail.Kind == inspect.KindRouter && len(detail.Interfaces) > 0 {
			p.row("gateway", "none")
		}
		return
	}
	p.row("gateway", addresses(gateway.Addresses...))
	p.row("SNAT", cmp.Or(addresses(gateway.SNAT), "off"))
	if gateway.Host != "" {
		p.row("SNAT host", gateway.Host)
	}
	p.row("next hop", addresses(gateway.NextHops...))
}

func printLayout(p *page, detail inspect.Detail) {
	table(p, detail.Routes, []string{"ROUTE", "NEXT HOP", "DEVICE", "TABLE", "IN"}, func(route inspect.Route) []string {
		number := "main"
		if route.Table != 0 {
			number = strconv.FormatUint(uint64(route.Table), 10)
		}
		kind, _, _ := strings.Cut(route.Namespace, "-")
		return []string{route.Destination.String(), addresses(route.NextHops...), route.Device, number, kind}
	})
	table(p, detail.Subnets, []string{"SUBNET", "GATEWAY", "DHCP", "DNS", "HOST ROUTES", "NETWORK"}, func(subnet inspect.Subnet) []string {
		dhcp := ""
		if subnet.EnableDHCP != nil {
			dhcp = map[bool]string{true: "on", false: "off"}[*subnet.EnableDHCP]
		}
		var routes []string
		for _, route := range subnet.HostRoutes {
			routes = append(routes, fmt.Sprint(route.Destination, " via ", route.NextHop))
		}
		return []string{
			subnet.CIDR.String(), addresses(subnet.GatewayIP), dhcp, addresses(subnet.DNSNameservers...), strings.Join(routes, ", "),
			cmp.Or(shortName(subnet.NetworkName), string(subnet.NetworkID)),
		}
	})
	headings := []string{"PORT", "MAC", "ADDRESSES", "OWNER", "NAME"}
	if slices.ContainsFunc(detail.Ports, func(port inspect.Target) bool { return port.DNSName != "" || !port.LeaseExpiresAt.IsZero() }) {
		headings = append(headings, "DNS NAME", "LEASE ENDS")
	}
	table(p, detail.Ports, headings, func(port inspect.Target) []string {
		ends := ""
		if !port.LeaseExpiresAt.IsZero() {
			ends = port.LeaseExpiresAt.Local().Format("2006-01-02 15:04")
		}
		return []string{
			string(port.ID), port.MAC.String(), addresses(port.Addresses...), shortName(port.Owner), shortName(port.Name), port.DNSName, ends,
		}[:len(headings)]
	})
}
