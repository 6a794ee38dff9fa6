package dnsmasq

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/dhcp/internal/model"
	"netagent/pkg/neutron"
)

// files holds what dnsmasq reads at each reload. No text of a tenant's is copied into it: the model has parsed
// names, client ids and options, and spells them anew.
type files struct {
	host, names, opts, servers bytes.Buffer
	// holders says who may hold a lease of each address.
	holders map[netip.Addr]holder
	// skipped holds the subnets' options and the client ids that dnsmasq cannot read.
	skipped []string
}

type holder struct {
	mac      neutron.MAC
	clientID model.ClientID
}

func (s Settings) render(network *model.Network) *files {
	f := &files{holders: make(map[netip.Addr]holder, network.Len())}
	for _, subnet := range network.Subnets {
		f.addOptions("subnet-"+string(subnet.ID), subnet.Options)
	}
	for _, host := range network.Hosts() {
		if !host.Guest() {
			continue
		}
		for _, address := range host.Addresses {
			name := network.NameOf(address)
			fmt.Fprintf(&f.names, "%s\t%s %s\n", address.IP, name.FQDN, name.Hostname)
			// A line covers all names below it, so a port called "com" gets none.
			if strings.Contains(name.FQDN, ".") {
				fmt.Fprintf(&f.servers, "server=/%s/\n", name.FQDN)
			}
		}
		f.addHost(network, host, s.Addr6List)
		f.addOptions("port-"+string(host.PortID), host.Options())
	}
	return f
}

func (f *files) addOptions(tag string, options []model.Option) {
	for _, option := range options {
		if text, err := option.Dnsmasq(); err != nil {
			f.skipped = append(f.skipped, tag+": "+err.Error())
		} else {
			fmt.Fprintf(&f.opts, "tag:%s,%s\n", tag, text)
		}
	}
}

func (f *files) addHost(network *model.Network, host *model.Host, listIPv6 bool) {
	var tagField string
	if len(host.Options()) > 0 {
		tagField = ",set:port-" + string(host.PortID)
		// This line must come first: dnsmasq prefers the last line of a MAC, and this one has no address.
		if slices.ContainsFunc(host.Addresses, func(a model.Address) bool {
			return network.SubnetOf(a).Served() && !network.SubnetOf(a).Leases()
		}) {
			fmt.Fprintf(&f.host, "%s,tag:dhcpv6%s\n", host.MAC, tagField)
		}
	}
	for _, group := range leaseGroups(network, host, listIPv6) {
		familyField, addresses := "", make([]string, len(group))
		for i, address := range group {
			addresses[i] = address.IP.String()
			if address.IP.Is6() {
				familyField, addresses[i] = "tag:dhcpv6,", "["+addresses[i]+"]"
			}
		}
		head := host.MAC.String() + "," + familyField
		tail := network.NameOf(group[0]).FQDN + "," + strings.Join(addresses, ",") + tagField + "\n"
		clientID := network.ClientID(host)
		if clientID != "" {
			if withID := head + "id:" + clientID.Dnsmasq() + ","; len(withID)+len(tail) <= maxLine {
				head = withID
			} else {
				clientID = ""
				f.skipped = append(f.skipped, fmt.Sprintf("port-%s: the client id is too long for the line of %s", host.PortID, group[0].IP))
			}
		}
		f.host.WriteString(head + tail)
		for _, address := range group {
			f.holders[address.IP] = holder{host.MAC, clientID}
		}
	}
}

const (
	// maxLine includes the newline. dnsmasq takes the rest of a longer line for another line.
	maxLine = 1024
	// maxListed keeps a host line without a client id within maxLine.
	maxListed = 6
)

// leaseGroups returns the addresses of each of a port's host lines.
func leaseGroups(network *model.Network, host *model.Host, listIPv6 bool) (groups [][]model.Address) {
	for _, address := range host.Addresses {
		subnet := network.SubnetOf(address)
		if !subnet.Leases() {
			continue
		}
		at := slices.IndexFunc(groups, func(group []model.Address) bool {
			return network.SubnetOf(group[0]) == subnet && len(group) < maxListed
		})
		if at >= 0 && listIPv6 && subnet.IPv6AddressMode == neutron.DHCPv6Stateful {
			groups[at] = append(groups[at], address)
		} else {
			groups = append(groups, []model.Address{address})
		}
	}
	return groups
}
