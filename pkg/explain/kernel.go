package explain

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/foreign"
	"netagent/pkg/netutil/probe"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// memo does each piece of work once, however many ask for it at the same time.
type memo[K comparable, V any] struct {
	mu      sync.Mutex
	results map[K]func() (V, error)
}

func (m *memo[K, V]) get(key K, work func() (V, error)) (V, error) {
	m.mu.Lock()
	if m.results == nil {
		m.results = map[K]func() (V, error){}
	}
	if m.results[key] == nil {
		m.results[key] = sync.OnceValues(work)
	}
	result := m.results[key]
	m.mu.Unlock()
	return result()
}

type rulesKey struct {
	namespace spec.Namespace
	ipv6      bool
}

// kernel is what one run has read of the host, and heard on its links.
type kernel struct {
	observed memo[spec.Namespace, spec.Observed]
	foreign  memo[rulesKey, *foreign.Rules]
	holders  memo[probe.Question, []neutron.MAC]
	compared memo[neutron.ID, []string]
}

func (k *kernel) observe(ns spec.Namespace) (spec.Observed, error) {
	return k.observed.get(ns, func() (spec.Observed, error) { return netutil.Observe(ns) })
}

func (k *kernel) foreignRules(ctx context.Context, ns spec.Namespace, ipv6 bool) (*foreign.Rules, error) {
	return k.foreign.get(rulesKey{ns, ipv6}, func() (*foreign.Rules, error) { return foreign.Read(ctx, ns, plan.ChainPrefix, ipv6) })
}

func (k *kernel) ask(ctx context.Context, question probe.Question) ([]neutron.MAC, error) {
	return k.holders.get(question, func() (holders []neutron.MAC, _ error) {
		macs, err := probe.Ask(ctx, question)
		for _, mac := range macs {
			holders = append(holders, mac)
		}
		return holders, err
	})
}

// holds reports whether a device has an address now.
func (k *kernel) holds(ns spec.Namespace, device string, address netip.Addr) bool {
	observed, _ := k.observe(ns)
	link, _ := observed.Link(device)
	return slices.ContainsFunc(link.Addresses, func(held netip.Prefix) bool { return held.Addr() == address })
}

// asPlan returns a namespace's devices and routes as they are, with no firewall. It is nil if that cannot be read.
func (k *kernel) asPlan(ns spec.Namespace) *spec.Plan {
	observed, err := k.observe(ns)
	if err != nil {
		return nil
	}
	found := &spec.Plan{Namespace: ns, Routes: observed.Routes, Rules: observed.Rules}
	for _, link := range observed.Links {
		found.Links = append(found.Links, spec.Link{Name: link.Name, MAC: link.MAC, Addresses: link.Addresses})
	}
	return found
}

// advertised returns the IPv6 default routes, which a router may have learned from upstream.
func (k *kernel) advertised(ns spec.Namespace) (routes []spec.Route) {
	observed, _ := k.observe(ns)
	for _, route := range observed.Routes {
		if route.Destination == netip.PrefixFrom(netip.IPv6Unspecified(), 0) && route.Table == 0 {
			routes = append(routes, route)
		}
	}
	return routes
}
