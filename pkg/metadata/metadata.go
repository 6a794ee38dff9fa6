// Package metadata answers guests' metadata requests: it finds the guest's port and asks Nova in its name, or asks the
// stock metadata agent. Package guest/metadata reads the requests.
package metadata

import (
	"context"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Options configure a Service.
type Options struct {
	// Server gives the service the metadata role: it then finds each guest's port and asks Nova itself, and serves
	// Socket. When it is nil, requests are passed to the stock agent on Socket.
	Server neutron.MetadataServer
	// Instances, if set, answers for each port that it has a Login for, and for all others too if Nova is Absent.
	Instances Instances
	Nova      Nova
	Socket    Socket
	// Guests holds the listeners. The caller runs it.
	Guests *monitor.Monitor
	// ProxyConfig names the file of a stock agent's proxy. With it, a proxy's router or network needs that file or a
	// namespace on this host. It is nil where this agent may see neither, as with the metadata role alone.
	ProxyConfig func(neutron.ID) string
	Logger      *slog.Logger
}

// Service runs the listeners of all namespaces. Calls for different namespaces may run concurrently.
type Service struct {
	// Ask answers one request.
	Ask monitor.AskFunc

	options   Options
	startedAt time.Time
	transport *http.Transport
	// nova is options.Nova, with the latest secret.
	nova atomic.Pointer[Nova]
	// upstream names Nova or the stock agent.
	upstream string
	health   health

	neutronFault, upstreamFault, secretFault, senderFault *retry.Fault
}

// New returns a service that listens nowhere yet.
func New(options Options) *Service {
	s := &Service{options: options, startedAt: time.Now()}
	s.nova.Store(&options.Nova)
	upstream := "the metadata agent at " + options.Socket.Path
	s.Ask, s.transport = s.askStockAgent, options.Socket.transport()
	if options.Server != nil {
		upstream = options.Nova.String()
		s.Ask, s.transport = s.askNova, options.Nova.transport()
	}
	s.upstream, s.Ask = upstream, s.health.observe(s.Ask)
	if options.Instances != nil {
		s.Ask = s.askInstances(s.Ask)
	}
	s.senderFault = &retry.Fault{Log: options.Logger, Begins: "a metadata request is refused", MinInterval: time.Minute}
	s.neutronFault = s.newFault("neutron-server")
	s.upstreamFault, s.secretFault = s.newFault(upstream), s.newFault(upstream)
	return s
}

// SetSharedSecret has the requests from now on signed with another secret.
func (s *Service) SetSharedSecret(secret string) {
	nova := s.options.Nova
	nova.SharedSecret = secret
	s.nova.Store(&nova)
}

// newFault logs once a minute at most, since guests can make a fault flap.
func (s *Service) newFault(at string) *retry.Fault {
	return &retry.Fault{
		Log: s.options.Logger.With("at", at), Begins: "metadata requests fail", Ends: "metadata requests work again", MinInterval: time.Minute,
	}
}

// Run serves the stock agents' proxies, if the service has the metadata role, until ctx ends.
func (s *Service) Run(ctx context.Context) error {
	defer s.transport.CloseIdleConnections()
	if s.options.Server != nil && s.options.Socket.Path != "" {
		panics.Restart(ctx, "metadata_proxy_socket", func() { s.serveSocket(ctx) })
	}
	<-ctx.Done()
	return nil
}

// Serve makes the namespace's listeners those of the endpoint. A stock agent writes stockFiles before its own proxy
// needs their port.
func (s *Service) Serve(ns spec.Namespace, endpoint guest.MetadataEndpoint, stockFiles ...string) error {
	return s.options.Guests.Serve(monitor.Endpoint{
		Endpoint:   guest.Endpoint{Key: guest.Key{Service: guest.Metadata, Namespace: string(ns)}, Metadata: &endpoint},
		StockFiles: stockFiles, Ask: s.Ask,
	})
}

// Stop closes the namespace's listeners and connections, if it has any.
func (s *Service) Stop(ns spec.Namespace) { s.options.Guests.StopOthers(guest.Metadata, ns) }
