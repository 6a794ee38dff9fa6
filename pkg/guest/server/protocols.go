package server

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"

	"netagent/pkg/guest"
	"netagent/pkg/guest/dhcp"
	"netagent/pkg/guest/dns"
	"netagent/pkg/guest/holder"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/metadata"
	"netagent/pkg/guest/nflog"
	"netagent/pkg/guest/pd"
	"netagent/pkg/guest/ra"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

// protocols is what each service's endpoints share. It lasts as long as the process.
type protocols struct {
	agents            *agents
	dhcp, distributed *dhcp.Service
	dns               *dns.Resolver
	adverts           *ra.Server
	delegation        *pd.Client
	holders           *holder.Finder
	metadata          *metadata.Server
}

func newProtocols(c link.Configuration, agents *agents, log *slog.Logger) (*protocols, error) {
	resolver := dns.Options{Logger: log}
	for _, text := range c.DNSServers {
		upstream, err := dns.ParseUpstream(text)
		if err != nil {
			return nil, err
		}
		resolver.Upstreams = append(resolver.Upstreams, upstream)
	}
	if c.HostResolver {
		resolver.Host = &hostResolver{agents: agents, servers: c.HostResolvers}
	}
	p := &protocols{
		agents: agents, dhcp: dhcp.New(dhcp.Options{Logger: log}), distributed: dhcp.New(dhcp.Options{Logger: log}), dns: dns.New(resolver),
		adverts:    ra.New(ra.Options{MinInterval: c.MinAdvertInterval, MaxInterval: c.MaxAdvertInterval, Logger: log}),
		delegation: pd.New(pd.Options{VendorPEN: c.VendorPEN, Logger: log}),
		holders:    holder.New(c.HostName),
		metadata:   metadata.New(metadata.Options{Ask: agents.askMetadata, AsksNova: c.AsksNova, Logger: log}),
	}
	go func() { _ = p.metadata.Run(context.Background()) }()
	return p, nil
}

func (p *protocols) counters() map[guest.Service]link.Counters {
	return map[guest.Service]link.Counters{
		guest.NativeDHCP: {
			Outcomes: slices.Concat(p.dhcp.Outcomes(), p.dns.Outcomes()), Overloads: slices.Concat(p.dhcp.Overloads(), p.dns.Overloads()),
		},
		guest.DistributedDHCP: {Outcomes: p.distributed.Outcomes(), Overloads: p.distributed.Overloads()},
		guest.Advertising:     {Outcomes: p.adverts.Outcomes(), Overloads: p.adverts.Overloads()},
		guest.Metadata:        {Outcomes: p.metadata.Outcomes(), Overloads: p.metadata.Overloads()},
	}
}

// start takes the sockets over, also when it fails.
func (p *protocols) start(change link.Change, sockets []socket.Bound) (service, error) {
	key := change.Key
	switch key.Service {
	case guest.NativeDHCP, guest.DistributedDHCP:
		return p.startNetwork(change, sockets)
	case guest.Advertising:
		started, err := p.adverts.Start(*change.Adverts, sockets)
		return advertiser{started}, err
	case guest.Delegating:
		started, err := p.delegation.Start(change.Delegations, sockets, func(ctx context.Context, subnet neutron.ID, prefix netip.Prefix) {
			tell(ctx, p.agents, link.Delegated, link.DelegatedPrefix{Key: key, Subnet: subnet, Prefix: prefix})
		})
		return gateway{started}, err
	case guest.Holders:
		started, err := p.holders.Start(*change.SharedAddresses, sockets, func(ctx context.Context, address netip.Addr, macs []neutron.MAC) bool {
			return tell(ctx, p.agents, link.FoundHolders, link.Holders{Key: key, Address: address, MACs: macs})
		})
		return reader{started}, err
	case guest.FirewallLog:
		started, err := nflog.Start(sockets, func(ctx context.Context, packets []guest.LoggedPacket) error {
			_, err := ask(ctx, p.agents, link.Logged, link.LoggedPackets{Key: key, Packets: packets})
			return err
		})
		return reader{started}, err
	case guest.Metadata:
		started, err := p.metadata.Start(key.Namespace, *change.Metadata, sockets)
		return listener{started}, err
	case guest.MetadataProxies:
		started, err := p.metadata.StartProxies(sockets)
		return proxies{started}, err
	}
	socket.Close(sockets...)
	return nil, fmt.Errorf("there is no service %q", key.Service)
}

type withdrawer interface {
	Withdraw()
	Close()
}

// withdrawOrClose is for a server that has no requests to finish.
func withdrawOrClose(server withdrawer, ending link.Ending) <-chan struct{} {
	if ending == link.Withdraw {
		server.Withdraw()
	} else {
		server.Close()
	}
	return nil
}

type finisher interface {
	Finish() <-chan struct{}
	Close()
}

func finishOrClose(server finisher, ending link.Ending) <-chan struct{} {
	if ending == link.Finish {
		return server.Finish()
	}
	server.Close()
	return nil
}

type advertiser struct{ *ra.Advertiser }

func (a advertiser) update(change link.Change) error         { a.Update(*change.Adverts); return nil }
func (a advertiser) stop(ending link.Ending) <-chan struct{} { return withdrawOrClose(a, ending) }

type gateway struct{ *pd.Gateway }

func (g gateway) update(change link.Change) error         { return g.Update(change.Delegations) }
func (g gateway) stop(ending link.Ending) <-chan struct{} { return withdrawOrClose(g, ending) }

// reader takes no change: the watch of shared addresses is started anew for one, and a firewall's log has none.
type reader struct{ socket interface{ Close() } }

func (reader) update(link.Change) error           { return nil }
func (r reader) stop(link.Ending) <-chan struct{} { r.socket.Close(); return nil }

type listener struct{ *metadata.Listener }

func (l listener) update(change link.Change) error         { l.Update(*change.Metadata); return nil }
func (l listener) stop(ending link.Ending) <-chan struct{} { return finishOrClose(l, ending) }

type proxies struct{ *metadata.Proxies }

func (proxies) update(link.Change) error                  { return nil }
func (p proxies) stop(ending link.Ending) <-chan struct{} { return finishOrClose(p, ending) }
