package firewall

import (
	"context"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Listing is all of one family's rules in one back end, whoever wrote them.
type Listing struct {
	// Program is such as "ip6tables" or "iptables-legacy".
	Program string
	// Ours is set for the back end that plans are written to.
	Ours bool
	// Saved is what iptables-save printed.
	Saved string
}

// Listings reads each back end that has tables in a namespace, since the kernel runs the rules of both.
func Listings(ctx context.Context, ns spec.Namespace, ipv6 bool) (listings []Listing, err error) {
	ours, err := hostIptables(ctx)
	if err != nil {
		return nil, err
	}
	for _, tools := range []iptablesTools{ours, ours.other()} {
		inUse, err := tools.inUse(ns, ipv6)
		if err != nil {
			return nil, err
		}
		if !inUse {
			continue
		}
		listing := Listing{Program: iptablesName(ipv6) + tools.variant, Ours: tools == ours}
		listing.Saved, err = runIptables(ctx, entering(ns), "", listing.Program+"-save")
		if err != nil {
			return nil, err
		}
		listings = append(listings, listing)
	}
	return listings, nil
}

func (t iptablesTools) inUse(ns spec.Namespace, ipv6 bool) (inUse bool, err error) {
	if !t.nftables {
		err := visitLegacyTables(ns, func(family int, _ []byte) { inUse = inUse || ipv6 == (family == 1) })
		return inUse, err
	}
	socket, err := namespace.OpenNetfilter(ns)
	if err != nil {
		return false, err
	}
	defer socket.Close()
	return hasTables(socket, ipv6), nil
}

// ProtocolNumber reads a protocol as iptables prints it.
func ProtocolNumber(name string) (uint8, bool) { return parseProtocol(name) }
