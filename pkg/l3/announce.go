package l3

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// announcePeriodically refreshes the tables of switches and neighbours that missed an announcement. Each router
// has its own jittered turn, so that a host's routers do not all speak at once.
func (t *routerTable) announcePeriodically(ctx context.Context) {
	interval := t.node.AnnounceInterval
	if interval <= 0 {
		return
	}
	const turnsPerInterval = 36
	ticker := time.NewTicker(max(interval/turnsPerInterval, 100*time.Millisecond))
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case now := <-ticker.C:
			for _, r := range t.all() {
				planned := r.planned.Load()
				if planned == nil || now.Before(r.announceAt) {
					continue
				}
				if !r.announceAt.IsZero() {
					reannounce(t.node.Host, planned)
				}
				r.announceAt = now.Add(interval*3/4 + rand.N(interval/2+1))
			}
		}
	}
}

func reannounce(host *netutil.Host, planned *plan.Router) {
	announce := func(ns spec.Namespace, device string, prefixes []netip.Prefix, addresses ...netip.Addr) {
		for _, prefix := range prefixes {
			if prefix.Addr().Is4() {
				addresses = append(addresses, prefix.Addr())
			}
		}
		if len(addresses) > 0 {
			host.Reannounce(ns, device, addresses...)
		}
	}
	for _, ns := range planned.Namespaces() {
		for _, link := range ns.Links {
			if link.Announce {
				announce(ns.Namespace, link.Name, link.Addresses)
			}
		}
	}
	if share := planned.FIPShare; share != nil {
		outer := plan.AgentGatewayLink(share.Port)
		announce(plan.FIPNamespace(share.Port.NetworkID), outer.Name, outer.Addresses, settledHere(planned)...)
	}
}

// settledHere lists the local floating IPs but for those of migrating machines, which two hosts answer for.
func settledHere(planned *plan.Router) (addresses []netip.Addr) {
	for _, floating := range planned.FloatingIPs {
		if !floating.SNATBound && floating.FixedAddress.IsValid() && !migrates(floating) {
			addresses = append(addresses, floating.Address)
		}
	}
	return addresses
}

func migrates(floating neutron.FloatingIP) bool {
	return floating.DestHost != "" && floating.DestHost != floating.Host
}

// announceArrivals speaks for the floating IPs whose migration has ended or failed, which changes nothing in the plan.
func announceArrivals(host *netutil.Host, before, planned *plan.Router) {
	if before == nil || before.FIPShare == nil || planned.FIPShare == nil {
		return
	}
	if port, arrived := planned.FIPShare.Port, arrivals(before, planned); len(arrived) > 0 {
		host.Announce(plan.FIPNamespace(port.NetworkID), plan.AgentGatewayLink(port).Name, arrived...)
	}
}

func arrivals(before, planned *plan.Router) []netip.Addr {
	migrating := map[netip.Addr]bool{}
	for _, floating := range before.FloatingIPs {
		if !floating.SNATBound && migrates(floating) {
			migrating[floating.Address] = true
		}
	}
	if len(migrating) == 0 {
		return nil
	}
	return slices.DeleteFunc(settledHere(planned), func(address netip.Addr) bool { return !migrating[address] })
}
