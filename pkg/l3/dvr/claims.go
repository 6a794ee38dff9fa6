package dvr

import (
	"bytes"
	"net/netip"
	"slices"

	"netagent/pkg/neutron"
)

// claim is who may use one address: the port whose own it is, and those that list it as an allowed address pair.
type claim struct {
	// macs is never empty, and never changed in place.
	macs []neutron.MAC
	// owner is zero if no fetch has shown the address as a port's own.
	owner neutron.MAC
	// paired is set if a fetch has shown it as an allowed address pair.
	paired bool
	// holder is the last that was found to hold a shared address.
	holder neutron.MAC
}

func (c claim) shared() bool { return len(c.macs) > 1 }

// mac is where the router sends the address's traffic.
func (c claim) mac() neutron.MAC {
	for _, preferred := range []neutron.MAC{c.holder, c.owner} {
		if slices.Contains(c.macs, preferred) {
			return preferred
		}
	}
	return c.macs[0]
}

func (c claim) with(mac neutron.MAC) claim {
	if !slices.Contains(c.macs, mac) {
		c.macs = append(slices.Clone(c.macs), mac)
	}
	return c
}

// heldBy takes the machines that say they hold the address. Of several, the owner wins, and then the present one.
func (c claim) heldBy(holders []neutron.MAC) claim {
	for _, mac := range slices.Concat([]neutron.MAC{c.owner, c.mac()}, holders) {
		if slices.Contains(holders, mac) && slices.Contains(c.macs, mac) {
			c.holder = mac
			break
		}
	}
	return c
}

// claims are one subnet's.
type claims map[netip.Addr]claim

// ownerLoadBalancer holds an address that another port answers for.
const ownerLoadBalancer = "neutron:LOADBALANCERV2"

func claimsOn(subnet neutron.Subnet, ports []neutron.Port) claims {
	all := claims{}
	for _, port := range ports {
		for _, pair := range port.AllowedAddressPairs {
			if address := pair.Prefix.Addr(); pair.Prefix.IsSingleIP() && subnet.CIDR.Contains(address) {
				paired := all[address].with(pair.MAC)
				paired.paired = true
				all[address] = paired
			}
		}
	}
	for _, port := range ports {
		for _, fixed := range port.FixedIPs {
			switch {
			case fixed.SubnetID != subnet.ID:
			case port.IsRouterInterface():
				delete(all, fixed.Address)
			case port.DeviceOwner != ownerLoadBalancer:
				owned := all[fixed.Address].with(port.MAC)
				owned.owner = port.MAC
				all[fixed.Address] = owned
			}
		}
	}
	for _, each := range all {
		slices.SortFunc(each.macs, func(a, b neutron.MAC) int { return bytes.Compare(a[:], b[:]) })
	}
	return all
}

// follow reports whether only the server can tell what the notice means. A notice does not say whether an address is
// a port's own or an allowed address pair, and none is sent when a pair is withdrawn.
func (all claims) follow(notice neutron.NeighbourChanged) (ambiguous bool) {
	before := all[notice.Address]
	if !notice.Removed {
		all[notice.Address] = before.with(notice.MAC)
		return len(before.macs) > 0 && !slices.Contains(before.macs, notice.MAC)
	}
	after := before
	after.macs = slices.DeleteFunc(slices.Clone(before.macs), func(mac neutron.MAC) bool { return mac == notice.MAC })
	if len(after.macs) == 0 {
		delete(all, notice.Address)
	} else {
		all[notice.Address] = after
	}
	// Another port may list the same pair, with the same MAC.
	return before.paired
}

func (all claims) addShared(to map[netip.Addr][]neutron.MAC) {
	for address, each := range all {
		if each.shared() {
			to[address] = each.macs
		}
	}
}

// continueFrom keeps each shared address where it was, unless that was a guess and the address now has an owner.
func (all claims) continueFrom(old claims) {
	for address, each := range all {
		before, known := old[address]
		if !known || !each.shared() {
			continue
		}
		each.holder = before.holder
		if i := slices.Index(each.macs, before.mac()); i > 0 {
			each.macs = slices.Concat(each.macs[i:], each.macs[:i])
		}
		all[address] = each
	}
}
