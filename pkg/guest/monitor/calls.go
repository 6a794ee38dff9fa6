package monitor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"netagent/internal/wait"
	"netagent/pkg/guest"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/metadata"
	"netagent/pkg/guest/monitor/listen"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// The spare sockets that are opened, at once and in a second.
const maxSpares, sparesOnNetwork, sparesOnHost = 32, 500, 10_000

// These leave the link room for other calls, however slow the host's resolvers and the firewall log's disk are.
const maxHostQueries, maxLogCalls, maxClaimCalls = 4096, 1024, 256

// handlers answer a process that a guest may have taken over. Each checks its question against what the roles want.
func (m *Monitor) handlers(p *process) link.Handlers {
	handlers := link.Handlers{}
	link.AskMetadata.Handle(handlers, func(_ context.Context, request metadata.Request) (link.Files, error) {
		return m.askMetadata(p, request)
	})
	link.Spares.Handle(handlers, m.openSpares)
	if m.options.Settings.HostResolver {
		link.HostResolvers.Handle(handlers, func(context.Context, link.None) ([]netip.AddrPort, error) { return m.resolvers.Servers(), nil })
		link.AskHostResolver.Handle(handlers, atMost(maxHostQueries, func(ctx context.Context, query link.Query) ([]byte, error) {
			// The process's list may be older than ours.
			if servers := m.resolvers.Servers(); len(servers) > 0 && !slices.Contains(servers, query.Server) {
				query.Server = servers[0]
			}
			return m.resolvers.Exchange(ctx, query.Transport, query.Server, query.Message)
		}))
	}
	if m.options.Claimed != nil {
		link.Claimed.Handle(handlers, atMost(maxClaimCalls, func(ctx context.Context, news link.Claims) (link.None, error) {
			return m.claimed(ctx, p, news)
		}))
	}
	// Our own process finds these again.
	if !p.isPredecessor {
		link.Delegated.Handle(handlers, m.delegated)
		link.FoundHolders.Handle(handlers, m.foundHolders)
		link.Logged.Handle(handlers, atMost(maxLogCalls, m.logged))
	}
	return handlers
}

// atMost refuses a call while so many of its kind are under way.
func atMost[Question, Answer any](limit int64, answer func(context.Context, Question) (Answer, error)) func(context.Context, Question) (Answer, error) {
	running := semaphore.NewWeighted(limit)
	return func(ctx context.Context, question Question) (none Answer, _ error) {
		if !running.TryAcquire(1) {
			return none, errors.New("too many such calls are under way")
		}
		defer running.Release(1)
		return answer(ctx, question)
	}
}

// wanted returns the entry and the endpoint of a key, if that is of the service and a role wants it.
func (m *Monitor) wanted(key guest.Key, service guest.Service) (*entry, *Endpoint, error) {
	if e := m.table.find(key); e != nil && key.Service == service {
		if wanted := e.wanted.Load(); wanted != nil {
			return e, wanted, nil
		}
	}
	return nil, nil, fmt.Errorf("%.200q is not served here", key)
}

func (m *Monitor) openSpares(ctx context.Context, asked link.SparesWanted) (link.Files, error) {
	e, _, err := m.wanted(asked.Key, guest.NativeDHCP)
	if err == nil && (asked.Count < 1 || asked.Count > maxSpares) {
		err = fmt.Errorf("%d sockets cannot be had at once", asked.Count)
	}
	if err != nil {
		return link.Files{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if e.spares.WaitN(ctx, asked.Count) != nil || m.spares.WaitN(ctx, asked.Count) != nil {
		return link.Files{}, errors.New("too many sockets were asked for")
	}
	fds, err := listen.Spares(spec.Namespace(asked.Namespace), asked.Spare, asked.Count)
	return link.Files{FDs: fds}, err
}

func (m *Monitor) delegated(_ context.Context, news link.DelegatedPrefix) (link.None, error) {
	const subnetBits = 64
	_, wanted, err := m.wanted(news.Key, guest.Delegating)
	if err != nil {
		return link.None{}, err
	}
	prefix := news.Prefix
	usable := prefix.Addr().Is6() && !prefix.Addr().Is4In6() && prefix.Addr().IsGlobalUnicast() && prefix.Bits() == subnetBits && prefix == prefix.Masked()
	asked := slices.ContainsFunc(wanted.Delegations, func(d guest.Delegation) bool { return d.Subnet == news.Subnet })
	if !asked || !usable && prefix != (netip.Prefix{}) {
		return link.None{}, fmt.Errorf("%s cannot be delegated to subnet %s", prefix, news.Subnet)
	}
	wanted.Delegated(news.Subnet, prefix)
	return link.None{}, nil
}

func (m *Monitor) foundHolders(_ context.Context, news link.Holders) (changed bool, _ error) {
	_, wanted, err := m.wanted(news.Key, guest.Holders)
	if err != nil {
		return false, err
	}
	claimants := wanted.SharedAddresses.Claims[news.Address]
	if len(news.MACs) == 0 || slices.ContainsFunc(news.MACs, func(mac neutron.MAC) bool { return !slices.Contains(claimants, mac) }) {
		return false, errors.New("not every one of these MACs may hold the address")
	}
	return wanted.FoundHolders(news.Address, news.MACs), nil
}

func (m *Monitor) claimed(ctx context.Context, p *process, news link.Claims) (link.None, error) {
	if news.Service != guest.NativeDHCP || len(news.Claims) > guest.MaxClaims {
		return link.None{}, errors.New("no DHCP server can have heard these claims")
	}
	wanted, err := m.awaitWanted(ctx, p, news.Key)
	if err != nil {
		return link.None{}, err
	}
	m.options.Claimed(wanted.Network.Network.ID, news.Claims)
	return link.None{}, nil
}

func (m *Monitor) logged(ctx context.Context, news link.LoggedPackets) (link.None, error) {
	_, wanted, err := m.wanted(news.Key, guest.FirewallLog)
	if err != nil {
		return link.None{}, err
	}
	if len(news.Packets) == 0 || len(news.Packets) > guest.MaxLoggedPackets || slices.ContainsFunc(news.Packets, hasFalseAddress) {
		return link.None{}, errors.New("the kernel cannot have logged these packets")
	}
	return link.None{}, wanted.Logged(ctx, news.Packets)
}

// hasFalseAddress keeps out a zone above all, which is free text.
func hasFalseAddress(packet guest.LoggedPacket) bool {
	is6 := func(address netip.Addr) bool { return address.Is6() && address.Zone() == "" }
	v4, v6 := packet.IPv4, packet.IPv6
	return v4 != nil && (!v4.Source.Is4() || !v4.Destination.Is4()) || v6 != nil && (!is6(v6.Source) || !is6(v6.Destination))
}

// awaitWanted is wanted for a request that a predecessor kept through a restart, which may come before its endpoint.
func (m *Monitor) awaitWanted(ctx context.Context, p *process, key guest.Key) (*Endpoint, error) {
	const interval = 20 * time.Millisecond
	for {
		waits := p.isPredecessor && ctx.Err() == nil && (!m.settled.Load() || key.Service == guest.MetadataProxies)
		if _, wanted, err := m.wanted(key, key.Service); err == nil || !waits {
			return wanted, err
		}
		wait.For(ctx, interval)
	}
}
