// Package metadata answers guests' metadata requests: it finds the guest's port and asks Nova in its name, or asks the
// stock metadata agent. Package guest/metadata reads the requests.
package metadata

import (
	"context"
	"log/slog"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	guestmetadata "netagent/pkg/guest/metadata"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// The limits on look-ups. docs/metadata.md lists them.
var (
	lookupSizes = budget.Sizes{Assured: 1, Each: 4, Shared: 16}
	// A request to the stock agent lasts through its look-up and Nova's answer.
	stockAgentSizes = budget.Sizes{Assured: 2, Each: 8, Shared: 32}
)

// Options configure a Service.
type Options struct {
	// Server gives the service the metadata role: it then finds each guest's port and asks Nova itself, and serves
	// Socket. When it is nil, requests are passed to the stock agent on Socket.
	Server neutron.MetadataServer
	Nova   Nova
	Socket Socket
	Logger *slog.Logger
}

// Service runs the listeners of all namespaces. Calls for different namespaces may run concurrently.
type Service struct {
	*guestmetadata.Server
	options   Options
	transport *http.Transport

	neutronFault, upstreamFault, secretFault *retry.Fault
}

// New returns a service that answers once Run is called. Serve may come first.
func New(options Options) *Service {
	s := &Service{options: options}
	ask, lookups, upstream := s.askStockAgent, stockAgentSizes, "the metadata agent at "+options.Socket.Path
	s.transport = options.Socket.transport()
	if options.Server != nil {
		ask, lookups, upstream = s.askNova, lookupSizes, "Nova at "+options.Nova.address()
		s.transport = options.Nova.transport()
	}
	s.Server = guestmetadata.New(guestmetadata.Options{Ask: ask, Lookups: lookups, Logger: options.Logger})
	s.neutronFault = s.newFault("neutron-server")
	s.upstreamFault, s.secretFault = s.newFault(upstream), s.newFault(upstream)
	return s
}

// newFault logs once a minute at most, since guests can make a fault flap.
func (s *Service) newFault(at string) *retry.Fault {
	return &retry.Fault{
		Log: s.options.Logger.With("at", at), Begins: "metadata requests fail", Ends: "metadata requests work again", MinInterval: time.Minute,
	}
}

// Run answers until ctx ends, and then closes every listener.
func (s *Service) Run(ctx context.Context) error {
	defer s.transport.CloseIdleConnections()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.Server.Run(ctx) })
	if s.options.Server != nil && s.options.Socket.Path != "" {
		panics.Restart(ctx, "metadata_proxy_socket", func() { s.serveSocket(ctx) })
	}
	return group.Wait()
}

// Serve makes the namespace's listeners those of the endpoint.
func (s *Service) Serve(ns spec.Namespace, endpoint guest.MetadataEndpoint) error {
	return s.Server.Serve(monitor.Namespace(ns), endpoint)
}

// Stop closes the namespace's listeners and connections, if it has any.
func (s *Service) Stop(ns spec.Namespace) { s.Server.Stop(monitor.Namespace(ns)) }
