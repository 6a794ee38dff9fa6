package dns

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"netagent/pkg/guest/model"
)

// placeholderDomain is Neutron's default dns_domain, which is never a real zone.
const placeholderDomain = "openstacklocal"

// holds reports whether name is that of a guest's port, or the reverse name of its address.
func holds(names *model.Network, name string) bool {
	_, reverse := ownerOfReverse(names, name)
	return reverse || len(names.LookupName(name)) > 0
}

func ownerOfReverse(names *model.Network, name string) (model.Name, bool) {
	address, reverse := addressOfReverse(name)
	if !reverse {
		return model.Name{}, false
	}
	return names.LookupAddress(address)
}

// neverPublic reports whether a name is of a kind that only Neutron makes up, so that it may be denied on a network
// with no way out.
func neverPublic(names *model.Network, name string) bool {
	return names.Settings.Domain == placeholderDomain && inDomain(names, name) || generatedHere(names, name)
}

func hasRouter(names *model.Network) bool {
	return slices.ContainsFunc(names.Subnets, func(subnet model.Subnet) bool { return !subnet.Isolated })
}

// addressOfReverse reads a whole address from a name under in-addr.arpa or ip6.arpa.
func addressOfReverse(name string) (netip.Addr, bool) {
	if octets, found := strings.CutSuffix(name, ".in-addr.arpa"); found {
		backwards, err := netip.ParseAddr(octets)
		if err != nil || !backwards.Is4() {
			return netip.Addr{}, false
		}
		address := backwards.As4()
		slices.Reverse(address[:])
		return netip.AddrFrom4(address), true
	}
	const nibbleCount = 32
	nibbles, found := strings.CutSuffix(name, "ip6.arpa")
	if !found || len(nibbles) != 2*nibbleCount {
		return netip.Addr{}, false
	}
	var address [16]byte
	for i := range nibbleCount {
		nibble, err := strconv.ParseUint(nibbles[2*i:2*i+1], 16, 4)
		if err != nil || nibbles[2*i+1] != '.' {
			return netip.Addr{}, false
		}
		address[15-i/2] |= byte(nibble) << (4 * (i % 2))
	}
	return netip.AddrFrom16(address), true
}

// generatedHere reports whether name is the one that an unnamed port of this network would have.
func generatedHere(names *model.Network, name string) bool {
	label, domain, _ := strings.Cut(name, ".")
	return (domain == "" || domain == names.Settings.Domain) && names.SubnetContaining(model.AddressInLabel(label)) != nil
}

// ownZone reports whether a port of this network could have the name. An upstream may know it all the same, as when
// the cloud's domain is also a public one.
func ownZone(names *model.Network, name string) bool {
	if address, reverse := addressOfReverse(name); reverse {
		return names.SubnetContaining(address) != nil
	}
	return bare(name) || inDomain(names, name) || holds(names, name)
}

func inDomain(names *model.Network, name string) bool {
	domain := names.Settings.Domain
	return domain != "" && name != domain && within(name, domain)
}

func bare(name string) bool { return name != "" && !strings.Contains(name, ".") }

func within(name, domain string) bool {
	rest, found := strings.CutSuffix(name, domain)
	return found && (rest == "" || strings.HasSuffix(rest, "."))
}
