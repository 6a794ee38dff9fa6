package model

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"netagent/pkg/neutron"
)

const (
	maxName         = 253
	maxLabel        = 63
	generatedPrefix = "host-"
)

// Name names an address. Both parts are in lower case without a final dot, hold only letters, digits, '-', '_' and
// '.'. The FQDN can be taken for no other field in dnsmasq's files.
type Name struct{ Hostname, FQDN string }

// dnsmasq tells the fields of a host line apart by their looks. These are keywords, lease times and addresses.
var otherField = regexp.MustCompile(`^(ignore|infinite|deprecated|[0-9]*[smhdw]|[0-9.]+)$`)

func validName(name string) bool {
	for label := range strings.SplitSeq(name, ".") {
		if label == "" || len(label) > maxLabel || !plainWord(label) {
			return false
		}
	}
	return len(name) <= maxName
}

func plainWord(word string) bool {
	return !strings.ContainsFunc(word, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '-' && r != '_'
	})
}

func hashOfName(name string) uint64 { return hashOf(name) ^ nameSalt }

// assignedName returns nil where the address has the name that is made from it.
func (n *Network) assignedName(port *neutron.Port, ip netip.Addr) (*Name, error) {
	at := slices.IndexFunc(port.DNSAssignments, func(a neutron.DNSAssignment) bool { return a.Address == ip })
	if at < 0 {
		return nil, nil
	}
	given := port.DNSAssignments[at]
	name := Name{canonicalName(given.Hostname), canonicalName(given.FQDN)}
	if name == n.generatedName(ip) {
		return nil, nil
	}
	if !validName(name.Hostname) || !validName(name.FQDN) || otherField.MatchString(name.FQDN) {
		return nil, fmt.Errorf("the name %.64q (%.64q) of %s is skipped: it is not a host name", given.Hostname, given.FQDN, ip)
	}
	return new(name), nil
}

var dashes = strings.NewReplacer(".", "-", ":", "-")

// GeneratedLabel is the host name that is made from an address.
func GeneratedLabel(ip netip.Addr) string { return generatedPrefix + dashes.Replace(ip.String()) }

// AliasOf returns the name that is made from an address, if that resolves beside another name.
func (n *Network) AliasOf(host *Host, address Address) (Name, bool) {
	if !host.aliased || address.name == nil {
		return Name{}, false
	}
	return n.generatedName(address.IP), true
}

// hasAlias reports whether a port lists a generated name after its first. Only a topology file's ports do.
func hasAlias(port *neutron.Port) bool {
	names := port.DNSAssignments
	return len(names) > 1 && names[1].Address == names[0].Address && AddressInLabel(names[1].Hostname) == names[1].Address
}

func (n *Network) generatedName(ip netip.Addr) Name {
	hostname := GeneratedLabel(ip)
	if n.Settings.Domain == "" {
		return Name{hostname, hostname}
	}
	full := hostname + "." + n.Settings.Domain
	return Name{full[:len(hostname)], full}
}

// AddressInLabel returns the address from which a host name was generated, or the zero address.
func AddressInLabel(label string) netip.Addr {
	digits, generated := strings.CutPrefix(label, generatedPrefix)
	if !generated {
		return netip.Addr{}
	}
	if ip, err := netip.ParseAddr(strings.ReplaceAll(digits, "-", ".")); err == nil {
		return ip
	}
	ip, _ := netip.ParseAddr(strings.ReplaceAll(digits, "-", ":"))
	return ip
}

// NameOf returns the name of an address of one of this snapshot's hosts.
func (n *Network) NameOf(address Address) Name {
	if address.name != nil {
		return *address.name
	}
	return n.generatedName(address.IP)
}

// LookupAddress returns the name of an address, if a guest's port has it. Others, such as floating IPs, may have
// their names in a real zone.
func (n *Network) LookupAddress(ip netip.Addr) (Name, bool) {
	host := n.ByAddress(ip)
	if host == nil || !host.Guest() {
		return Name{}, false
	}
	return n.NameOf(*host.Address(ip)), true
}

// LookupName returns the sorted addresses, of both families, of a short or full name in any letter case, with or
// without its final dot. It returns none for a name that is not a guest's.
func (n *Network) LookupName(name string) []netip.Addr {
	name = strings.ToLower(strings.TrimSuffix(name, "."))
	var found []netip.Addr
	for host := range n.index.find(hashOfName(name)) {
		for _, address := range host.Addresses {
			if host.Guest() && address.name != nil && (address.name.Hostname == name || address.name.FQDN == name) {
				found = append(found, address.IP)
			}
		}
	}
	// Generated names are not stored: such a name tells its address.
	label, _, _ := strings.Cut(name, ".")
	if ip := AddressInLabel(label); ip.IsValid() {
		own, ok := n.LookupAddress(ip)
		if ok && n.ByAddress(ip).aliased {
			own = n.generatedName(ip)
		}
		if ok && (own.Hostname == name || own.FQDN == name) {
			found = append(found, ip)
		}
	}
	slices.SortFunc(found, netip.Addr.Compare)
	return slices.Compact(found)
}
