// Package hostdns asks the host's resolvers on behalf of the guests' process, which must never hold an IP socket of the
// host's namespace.
package hostdns

import (
	"net/netip"
	"sync"
	"time"

	mdns "github.com/miekg/dns"
)

const (
	port = 53

	resolvConfMaxAge      = 5 * time.Second
	emptyResolvConfMaxAge = 100 * time.Millisecond
)

// Resolvers follows a resolv.conf, reading it only when asked. It is safe for concurrent use.
type Resolvers struct {
	path string

	mu        sync.Mutex
	readAt    time.Time
	addresses []netip.AddrPort
}

// New takes the path of resolv.conf, which need not exist yet.
func New(path string) *Resolvers { return &Resolvers{path: path} }

// Servers returns those that the file last named. The caller must not change the list.
func (r *Resolvers) Servers() []netip.AddrPort {
	r.mu.Lock()
	defer r.mu.Unlock()
	maxAge := resolvConfMaxAge
	if len(r.addresses) == 0 {
		maxAge = emptyResolvConfMaxAge
	}
	if time.Since(r.readAt) < maxAge {
		return r.addresses
	}
	r.readAt = time.Now()
	config, err := mdns.ClientConfigFromFile(r.path)
	if err != nil || len(config.Servers) == 0 {
		return r.addresses // the file may be in the middle of being replaced or written
	}
	r.addresses = nil
	for _, server := range config.Servers {
		if address, err := netip.ParseAddr(server); err == nil {
			r.addresses = append(r.addresses, netip.AddrPortFrom(address.Unmap(), port))
		}
	}
	return r.addresses
}
