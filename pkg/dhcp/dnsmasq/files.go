package dnsmasq

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// localDomain is the default dns_domain, which is never a real zone.
const localDomain = "openstacklocal"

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

type namedFile struct {
	name string
	text []byte
}

func (f *files) list() []namedFile {
	return []namedFile{
		{serversFile, f.servers.Bytes()}, {namesFile, f.names.Bytes()}, {optsFile, f.opts.Bytes()}, {hostFile, f.host.Bytes()},
	}
}

func (f namedFile) current(store *state.Store, instance Instance) bool {
	found, err := store.ReadFile(instance.path(f.name))
	return err == nil && bytes.Equal(found, f.text)
}

// Describe returns the command line and the files of an instance, as text for people.
func (s Settings) Describe(instance Instance) string {
	text := strings.Join(s.commandLine(instance), "\n  ") + "\n"
	for _, file := range s.render(instance.Network).list() {
		text += "\n" + file.name + ":\n" + string(file.text)
	}
	return text
}

func (s Settings) render(network *model.Network) *files {
	f := &files{holders: make(map[netip.Addr]holder, network.Len())}
	hosts := network.Hosts()
	options, skipped := subnetOptions(network, hosts)
	f.skipped = skipped
	for i, subnet := range network.Subnets {
		f.addOptions("subnet-"+string(subnet.ID), options[i])
	}
	hasClientIDs := slices.ContainsFunc(hosts, func(h *model.Host) bool { return network.ClientID(h) != "" })
	for _, host := range hosts {
		if !host.Guest() {
			continue
		}
		for _, address := range host.Addresses {
			f.addName(address.IP, network.NameOf(address))
			if alias, aliased := network.AliasOf(host, address); aliased {
				f.addName(address.IP, alias)
			}
		}
		f.addHost(network, host, leaseGroups(network, host, s.Addr6List), hasClientIDs)
		f.addOptions("port-"+string(host.PortID), host.Options())
	}
	return f
}

func (f *files) addName(ip netip.Addr, name model.Name) {
	f.names.WriteString(ip.String() + "\t" + name.FQDN + " " + name.Hostname + "\n")
	// A line hides every other type of the name, and all names below it.
	if strings.HasSuffix(name.FQDN, "."+localDomain) {
		f.servers.WriteString("server=/" + name.FQDN + "/\n")
	}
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

// addHost writes a port's lines. dnsmasq tries lines with a "tag:" before those without, and among either a request's
// client id before its MAC. So only the lines that have a client id go without a tag, and a port's MAC wins over
// another's id. "id:*" keeps a guest's own id out of its lease, by which a clone's request would find that lease.
func (f *files) addHost(network *model.Network, host *model.Host, groups [][]model.Address, hasClientIDs bool) {
	const ipv4Only, ipv6Only = ",tag:!dhcpv6", ",tag:dhcpv6"
	var tagField string
	if len(host.Options()) > 0 {
		tagField = ",set:port-" + string(host.PortID)
	}
	mac := host.MAC.String()
	clientID := network.ClientID(host)
	isIPv6 := func(group []model.Address) bool { return group[0].IP.Is6() }
	isIPv4 := func(group []model.Address) bool { return group[0].IP.Is4() }
	stateless := tagField != "" && slices.ContainsFunc(host.Addresses, func(a model.Address) bool {
		return network.SubnetOf(a).Served() && !network.SubnetOf(a).Leases()
	})

	// Lines without an address come first, since dnsmasq prefers the last line of a MAC. Where ports have client ids,
	// they keep a guest that has no lease of a family from getting another's.
	switch leases6 := slices.ContainsFunc(groups, isIPv6); {
	case stateless && leases6 && clientID != "":
		f.host.WriteString(mac + tagField + "\n")
	case stateless || hasClientIDs && !leases6:
		f.host.WriteString(mac + ipv6Only + tagField + "\n")
	}
	if hasClientIDs && !slices.ContainsFunc(groups, isIPv4) {
		f.host.WriteString(mac + ipv4Only + "\n")
	}
	if clientID != "" {
		// An IPv4 lease takes its name from the last line that fits it.
		groups = slices.Concat(slices.DeleteFunc(slices.Clone(groups), isIPv4), slices.DeleteFunc(groups, isIPv6))
	}
	for _, group := range groups {
		addresses := make([]string, len(group))
		for i, address := range group {
			addresses[i] = address.IP.String()
			if address.IP.Is6() {
				addresses[i] = "[" + addresses[i] + "]"
			}
		}
		fields := "," + network.NameOf(group[0]).FQDN + "," + strings.Join(addresses, ",") + tagField
		// A stock agent that reads the file looks for the address right after the name.
		line := mac + fields + ipv4Only + ",id:*\n"
		owner := holder{mac: host.MAC}
		if isIPv6(group) {
			line = mac + ipv6Only + fields + "\n"
		}
		if clientID != "" {
			if withID := mac + ",id:" + clientID.Dnsmasq() + fields + "\n"; len(withID) <= maxLine {
				line = withID
				owner.clientID = clientID
			} else {
				f.skipped = append(f.skipped, fmt.Sprintf("port-%s: the client id is too long for the line of %s", host.PortID, group[0].IP))
			}
		}
		f.host.WriteString(line)
		for _, address := range group {
			f.holders[address.IP] = owner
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
