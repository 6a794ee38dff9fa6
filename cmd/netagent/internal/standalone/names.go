package standalone

import (
	"strings"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

// impliedDNSName returns a name as a DNS label, or "" if it cannot be one, or would answer for another machine.
func impliedDNSName(name string) string {
	label, err := parseDNSName(name)
	if err != nil || label == "localhost" || model.AddressInLabel(label).IsValid() {
		return ""
	}
	return label
}

// nameGuests gives each port without a dns_name its name, unless another port of the network has that too.
func (n *network) nameGuests() {
	uses := map[string]int{}
	for _, p := range n.ports {
		if p.dnsName != "" {
			uses[p.dnsName]++
		} else if p.DeviceOwner != neutron.OwnerDHCP {
			uses[impliedDNSName(p.Name)]++
		}
	}
	for _, p := range n.ports {
		if label := impliedDNSName(p.Name); p.dnsName == "" && p.DeviceOwner != neutron.OwnerDHCP && uses[label] == 1 {
			p.dnsName = label
		}
	}
}

func fullName(label, dnsDomain string) string {
	if domain := strings.Trim(dnsDomain, "."); domain != "" {
		return label + "." + domain + "."
	}
	return label + "."
}

// dnsAssignments names each address. The name that is made from an address goes on resolving too.
func dnsAssignments(label, dnsDomain string, addresses []neutron.FixedIP) (assignments []neutron.DNSAssignment) {
	if label == "" {
		return nil
	}
	for _, fixed := range addresses {
		for _, hostname := range []string{label, model.GeneratedLabel(fixed.Address)} {
			assignments = append(assignments, neutron.DNSAssignment{Address: fixed.Address, Hostname: hostname, FQDN: fullName(hostname, dnsDomain)})
		}
	}
	return assignments
}
