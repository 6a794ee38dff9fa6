package ra

import (
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/mdlayher/ndp"
	"golang.org/x/net/ipv6"

	"netagent/pkg/guest"
)

const (
	// These are radvd's defaults, which guests of the stock agent know.
	guestHopLimit     = 64
	validLifetime     = 24 * time.Hour
	preferredLifetime = 4 * time.Hour

	// maxRouterLifetime is all that the field holds (RFC 8319).
	maxRouterLifetime = math.MaxUint16 * time.Second
	// advertsPerLifetime lets a guest miss two adverts.
	advertsPerLifetime = 3
	minimumMTU         = 1280
	maxResolvers       = 3
	// prefixesPerAdvert keeps an advert within the minimum MTU, since hosts drop fragmented ones (RFC 6980).
	prefixesPerAdvert = 30
)

// normalised returns a copy without what cannot be advertised.
func normalised(i guest.Advert) guest.Advert {
	var prefixes []guest.AdvertPrefix
	for _, prefix := range i.Prefixes {
		// A subnet that waits for its delegated prefix is ::/64.
		prefix.Prefix = prefix.Prefix.Masked()
		if isGlobalIPv6(prefix.Prefix.Addr()) {
			prefixes = append(prefixes, prefix)
		}
	}
	var resolvers []netip.Addr
	for _, resolver := range i.Resolvers {
		usable := isGlobalIPv6(resolver) || resolver.Is6() && !resolver.Is4In6() && resolver.IsLinkLocalUnicast()
		if usable && len(resolvers) < maxResolvers && !slices.Contains(resolvers, resolver) {
			resolvers = append(resolvers, resolver)
		}
	}
	i.Prefixes, i.Resolvers = prefixes, resolvers
	return i
}

func isGlobalIPv6(address netip.Addr) bool {
	return address.Is6() && !address.Is4In6() && address.IsGlobalUnicast()
}

// withdrawal is what was advertised once, and is now advertised with no lifetime.
type withdrawal struct {
	prefixes  []guest.AdvertPrefix
	resolvers []netip.Addr
}

// after returns the withdrawal that follows a change from old to wanted. The newest entries are kept.
func (w withdrawal) after(old, wanted guest.Advert) withdrawal {
	prefixes := slices.DeleteFunc(slices.Concat(old.Prefixes, w.prefixes), func(gone guest.AdvertPrefix) bool {
		return slices.ContainsFunc(wanted.Prefixes, func(p guest.AdvertPrefix) bool { return p.Prefix == gone.Prefix })
	})
	resolvers := slices.DeleteFunc(slices.Concat(old.Resolvers, w.resolvers), func(gone netip.Addr) bool {
		return slices.Contains(wanted.Resolvers, gone)
	})
	return withdrawal{
		prefixes:  prefixes[:min(len(prefixes), max(len(old.Prefixes), prefixesPerAdvert))],
		resolvers: resolvers[:min(len(resolvers), 2*maxResolvers)],
	}
}

// adverts encodes an interface as one packet or, with many prefixes, several. A lifetime of zero is a farewell.
func adverts(i guest.Advert, gone withdrawal, lifetime time.Duration) ([][]byte, error) {
	var prefixes []ndp.Option
	for n, prefix := range slices.Concat(i.Prefixes, gone.prefixes) {
		option := &ndp.PrefixInformation{
			Prefix: prefix.Prefix.Addr(), PrefixLength: uint8(prefix.Prefix.Bits()),
			OnLink: true, AutonomousAddressConfiguration: prefix.Autonomous,
		}
		if n < len(i.Prefixes) {
			option.ValidLifetime, option.PreferredLifetime = validLifetime, max(preferredLifetime, lifetime)
		}
		prefixes = append(prefixes, option)
	}
	common := []ndp.Option{&ndp.RouteInformation{Prefix: guest.MetadataIPv6, PrefixLength: 128, RouteLifetime: lifetime}}
	if len(i.Resolvers) > 0 {
		common = append(common, &ndp.RecursiveDNSServer{Servers: i.Resolvers, Lifetime: lifetime})
	}
	if len(gone.resolvers) > 0 {
		common = append(common, &ndp.RecursiveDNSServer{Servers: gone.resolvers})
	}
	if i.MTU >= minimumMTU {
		common = append(common, ndp.NewMTU(uint32(i.MTU)))
	}
	common = append(common, &ndp.LinkLayerAddress{Direction: ndp.Source, Addr: i.MAC[:]})

	var packets [][]byte
	for len(packets) == 0 || len(prefixes) > 0 {
		count := min(len(prefixes), prefixesPerAdvert)
		packet, err := ndp.MarshalMessage(&ndp.RouterAdvertisement{
			CurrentHopLimit: guestHopLimit, ManagedConfiguration: i.Managed, OtherConfiguration: i.Other,
			RouterLifetime: lifetime, Options: slices.Concat(prefixes[:count], common),
		})
		if err != nil {
			return nil, err
		}
		packets = append(packets, packet)
		prefixes = prefixes[count:]
	}
	return packets, nil
}

// isSolicitation applies RFC 4861, section 6.1.1. It decodes no option, since the answer depends on none.
func isSolicitation(packet []byte, source netip.Addr, hopLimit int) bool {
	const headerLength, optionUnit = 8, 8
	if hopLimit != ndp.HopLimit || len(packet) < headerLength || source.IsMulticast() ||
		packet[0] != byte(ipv6.ICMPTypeRouterSolicitation) || packet[1] != 0 {
		return false
	}
	for options := packet[headerLength:]; len(options) > 0; options = options[int(options[1])*optionUnit:] {
		if len(options) < optionUnit || options[1] == 0 || int(options[1])*optionUnit > len(options) ||
			options[0] == byte(ndp.Source) && source.IsUnspecified() {
			return false
		}
	}
	return true
}
