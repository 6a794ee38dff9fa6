package dns

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	mdns "github.com/miekg/dns"
)

// Upstream is one entry of dnsmasq_dns_servers.
type Upstream struct {
	// domains are those that the entry is for, or none for all. The empty domain stands for names without a dot.
	domains []string
	// address is unset where the domains are never forwarded or, with general, go to the entries for all.
	address netip.AddrPort
	general bool
}

// ParseUpstream reads dnsmasq's [/domain/.../][address[#port]].
func ParseUpstream(text string) (Upstream, error) {
	upstream, err := parseUpstream(strings.TrimSpace(text))
	if err != nil {
		return Upstream{}, fmt.Errorf("%.80q: %w", text, err)
	}
	return upstream, nil
}

func parseUpstream(text string) (upstream Upstream, err error) {
	if rest, scoped := strings.CutPrefix(text, "/"); scoped {
		fields := strings.Split(rest, "/")
		if len(fields) < 2 {
			return upstream, errors.New("a / must follow the domain")
		}
		for _, domain := range fields[:len(fields)-1] {
			domain = strings.ToLower(strings.Trim(domain, "."))
			if _, valid := mdns.IsDomainName(domain); domain != "" && !valid || strings.ContainsAny(domain, "* \\") {
				return upstream, fmt.Errorf("%.64q is not a domain", domain)
			}
			upstream.domains = append(upstream.domains, domain)
		}
		if slices.Contains(upstream.domains, "#") {
			upstream.domains = nil
		}
		text = fields[len(fields)-1]
		if text == "" || text == "#" {
			upstream.general = text == "#"
			return upstream, nil
		}
	}
	if strings.Contains(text, "@") {
		return upstream, errors.New("a source address or device cannot be chosen")
	}
	host, portText, hasPort := strings.Cut(text, "#")
	address, err := netip.ParseAddr(host)
	if err != nil || address.IsUnspecified() || address.IsMulticast() {
		return upstream, errors.New("not a server's IP address, with an optional #port")
	}
	number := uint64(port)
	if hasPort {
		number, err = strconv.ParseUint(portText, 10, 16)
		if err != nil || number == 0 {
			return upstream, errors.New("the port is not from 1 to 65535")
		}
	}
	upstream.address = netip.AddrPortFrom(address.Unmap(), uint16(number))
	return upstream, nil
}

// match is higher the more exactly the entry is for name. It is 0 for an entry for all names, and -1 if it is for others.
func (u Upstream) match(name string) int {
	if len(u.domains) == 0 {
		return 0
	}
	best := -1
	for _, domain := range u.domains {
		if domain == "" && bare(name) || domain != "" && within(name, domain) {
			best = max(best, 1+len(domain))
		}
	}
	return best
}

// route is where a name is forwarded.
type route struct {
	// domain tells the groups of servers apart. It is empty for those for all names, and else begins with a dot.
	domain  string
	servers []netip.AddrPort
	// localOnly is set if an entry says that the name must not leave. It counts only where there are no servers.
	localOnly bool
}

// upstreamsFor returns the route of the longest matching domain.
func (r *Resolver) upstreamsFor(name string, own []netip.Addr) (to route) {
	if r.host != nil {
		return route{servers: r.host.Servers()}
	}
	best := 0
	for _, upstream := range r.upstreams {
		best = max(best, upstream.match(name))
	}
	if slices.ContainsFunc(r.upstreams, func(u Upstream) bool { return u.general && u.match(name) == best }) {
		best = 0
	}
	for _, upstream := range r.upstreams {
		isSelf := func(address netip.Addr) bool { return upstream.address == netip.AddrPortFrom(address, port) }
		switch {
		case upstream.match(name) != best || upstream.general || slices.ContainsFunc(own, isSelf):
		case upstream.address.IsValid():
			to.servers = append(to.servers, upstream.address)
		default:
			to.localOnly = true
		}
	}
	if best > 0 {
		to.domain = "." + name[len(name)-(best-1):]
	}
	return to
}
