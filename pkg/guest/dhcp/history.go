package dhcp

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

// maxStrangers is how many MACs without a port a device remembers.
const maxStrangers = 16

// history remembers each client's last request, for `explain`. No answer depends on it.
type history struct {
	mu     sync.Mutex
	guests map[client]visit
	// strangers are in order of their last request.
	strangers []stranger
}

type client struct {
	mac  neutron.MAC
	ipv6 bool
}

type visit struct {
	unixTime int64
	request  string
	result   result
	address  netip.Addr
}

type stranger struct {
	client
	visit
}

func (h *history) record(network *model.Network, ipv6 bool, outcome verdict) {
	if outcome.mac == (neutron.MAC{}) {
		return
	}
	who := client{outcome.mac, ipv6}
	latest := visit{time.Now().Unix(), outcome.request, outcome.result, outcome.address}
	h.mu.Lock()
	defer h.mu.Unlock()
	if network.ByMAC(who.mac) == nil {
		h.strangers = slices.DeleteFunc(h.strangers, func(s stranger) bool { return s.client == who })
		if len(h.strangers) == maxStrangers {
			h.strangers = slices.Delete(h.strangers, 0, 1)
		}
		h.strangers = append(h.strangers, stranger{who, latest})
		return
	}
	if h.guests == nil {
		h.guests = map[client]visit{}
	}
	h.guests[who] = latest
}

func (h *history) last(who client) (visit, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	latest, heard := h.guests[who]
	for _, s := range h.strangers {
		if s.client == who && s.unixTime > latest.unixTime {
			latest, heard = s.visit, true
		}
	}
	return latest, heard
}

// forgetDeleted sweeps only once a good part of the entries must be stale, so that a port's change stays cheap.
func (h *history) forgetDeleted(network *model.Network) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.guests) > 3*network.Len() {
		maps.DeleteFunc(h.guests, func(who client, _ visit) bool { return network.ByMAC(who.mac) == nil })
	}
}
