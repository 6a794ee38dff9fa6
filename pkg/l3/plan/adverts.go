package plan

import (
	"slices"

	"netagent/pkg/guest"
	"netagent/pkg/neutron"
)

const maxResolvers = 3

// adverts has every interface with an IPv6 subnet advertise the router, even where no prefix goes with it.
func adverts(interfaces []neutron.RouterPort) []guest.Advert {
	var all []guest.Advert
	for _, port := range interfaces {
		advert := guest.Advert{Device: port.ID.Device("qr-"), MAC: port.MAC, MTU: port.MTU}
		routesIPv6 := false
		for _, subnet := range port.Subnets {
			if !subnet.CIDR.Addr().Is6() || awaitsDelegation(subnet.CIDR) {
				continue
			}
			routesIPv6 = true
			switch subnet.IPv6RAMode {
			case neutron.SLAAC:
				for _, resolver := range subnet.DNSNameservers {
					usable := resolver.Is6() && !resolver.IsUnspecified()
					if usable && len(advert.Resolvers) < maxResolvers && !slices.Contains(advert.Resolvers, resolver) {
						advert.Resolvers = append(advert.Resolvers, resolver)
					}
				}
			case neutron.DHCPv6Stateless:
				advert.Other = true
			case neutron.DHCPv6Stateful:
				advert.Managed = true
			default:
				continue
			}
			advert.Prefixes = append(advert.Prefixes, guest.AdvertPrefix{Prefix: subnet.CIDR, Autonomous: subnet.IPv6RAMode != neutron.DHCPv6Stateful})
		}
		if routesIPv6 {
			all = append(all, advert)
		}
	}
	return all
}
