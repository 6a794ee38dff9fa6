package metadata

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"time"

	"netagent/internal/addr"
	"netagent/internal/panics"
	"netagent/internal/wait"
	guestmetadata "netagent/pkg/guest/metadata"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
)

func refusal(status int, why guestmetadata.Result) guestmetadata.Response {
	return guestmetadata.Response{Status: status, Result: why}
}

// A request that has waited through a restart comes before the broker is connected.
const connectGrace, connectInterval = 10 * time.Second, 50 * time.Millisecond

func (s *Service) askNova(ctx context.Context, asked *guestmetadata.Request, lookedUp func()) guestmetadata.Response {
	port, err := s.findPort(ctx, asked.Origin, asked.Source)
	for rpc.IsOutage(err) && ctx.Err() == nil && time.Since(s.startedAt) < connectGrace {
		wait.For(ctx, connectInterval)
		port, err = s.findPort(ctx, asked.Origin, asked.Source)
	}
	lookedUp()
	if errors.Is(err, context.Canceled) {
		err = cmp.Or(context.Cause(ctx), err) // timeout_server is a fault, and an exit is none
	}
	s.neutronFault.Note(err)
	if err != nil {
		return refusal(http.StatusServiceUnavailable, guestmetadata.LookupFailed)
	}
	// A tenant chooses its ports' device_id. One with space around it would reach Nova as another.
	if port.DeviceID == "" || strings.ContainsFunc(port.DeviceID, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return refusal(http.StatusNotFound, guestmetadata.UnknownGuest)
	}
	request := upstreamRequest(ctx, asked)
	s.nova.Load().sign(request, port)
	return s.roundTrip(request)
}

// askStockAgent counts as a look-up until the agent has begun to answer.
func (s *Service) askStockAgent(ctx context.Context, asked *guestmetadata.Request, _ func()) guestmetadata.Response {
	request := upstreamRequest(ctx, asked)
	request.URL.Scheme, request.URL.Host = "http", "localhost"
	// Header.Set would change the spelling.
	if asked.Router != "" {
		request.Header[guestmetadata.HeaderRouter] = []string{string(asked.Router)}
	} else {
		request.Header[guestmetadata.HeaderNetwork] = []string{string(asked.Network)}
	}
	return s.roundTrip(request)
}

func upstreamRequest(ctx context.Context, asked *guestmetadata.Request) *http.Request {
	ctx = context.WithValue(ctx, connectTimeoutKey{}, asked.ConnectTimeout)
	// Only a method or a URL can be refused here. The transport checks the ones that are set below.
	request, _ := http.NewRequestWithContext(ctx, "", "", bytes.NewReader(asked.Body))
	request.Method = asked.Method
	request.URL, _ = asked.URL() // the monitor has checked it
	request.Header.Set(guestmetadata.HeaderForwardedFor, asked.Source.String())
	return request
}

// findPort returns the zero Port unless exactly one port is the guest's. It caches nothing: an address that moves to
// another machine must never fetch the former one's secrets.
func (s *Service) findPort(ctx context.Context, origin guestmetadata.Origin, source netip.Addr) (neutron.Port, error) {
	server := cmp.Or[neutron.MetadataServer](s.options.Server, s.options.Instances)
	filter := neutron.PortFilter{Address: source}
	if source.Is6() && source.IsLinkLocalUnicast() {
		mac, derived := addr.MACOfLinkLocal(source)
		if !derived || mac == (neutron.MAC{}) {
			return neutron.Port{}, nil
		}
		filter = neutron.PortFilter{MAC: mac}
	}
	if origin.Network != "" {
		filter.NetworkIDs = []neutron.ID{origin.Network}
	} else {
		interfaces, err := server.Ports(ctx, neutron.PortFilter{DeviceID: string(origin.Router), DeviceOwners: neutron.RouterInterfaceOwners})
		// Without networks the filter would search every tenant's ports.
		if err != nil || len(interfaces) == 0 {
			return neutron.Port{}, err
		}
		for _, port := range interfaces {
			filter.NetworkIDs = append(filter.NetworkIDs, port.NetworkID)
		}
	}
	ports, err := server.Ports(ctx, filter)
	if err != nil || len(ports) != 1 {
		return neutron.Port{}, err
	}
	return ports[0], nil
}

var errForbidden = errors.New("403 Forbidden: is metadata_proxy_shared_secret the same as Nova's?")

// roundTrip passes on a good answer, and of any other only the status: an error page may tell of the cloud's inside.
func (s *Service) roundTrip(request *http.Request) guestmetadata.Response {
	response, err := s.transport.RoundTrip(request)
	s.upstreamFault.Note(err)
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
		return refusal(http.StatusGatewayTimeout, guestmetadata.UpstreamFailed)
	} else if err != nil {
		return refusal(http.StatusServiceUnavailable, guestmetadata.UpstreamFailed)
	}
	status := response.StatusCode
	if status == http.StatusOK {
		s.secretFault.Note(nil)
		return guestmetadata.Response{Status: status, Result: guestmetadata.Answered, Header: response.Header, Body: response.Body}
	}
	_ = response.Body.Close()
	switch status {
	case http.StatusForbidden:
		s.secretFault.Note(errForbidden)
		return refusal(status, guestmetadata.UpstreamDenied)
	case http.StatusBadRequest, http.StatusNotFound, http.StatusConflict:
		return refusal(status, guestmetadata.UpstreamDenied)
	case http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return refusal(status, guestmetadata.UpstreamFailed)
	}
	return refusal(http.StatusInternalServerError, guestmetadata.UpstreamFailed)
}

type connectTimeoutKey struct{}

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// guarded holds a dial to the Connect of the request that needs it. A transport dials in a goroutine of its own, which
// keeps the values of the request's context, but not its deadline, and recovers no panic.
func guarded(dial dialFunc) dialFunc {
	return func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		timeout, _ := ctx.Value(connectTimeoutKey{}).(time.Duration)
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		err = panics.Catch(func() (err error) {
			conn, err = dial(ctx, network, address)
			return err
		})
		return conn, err
	}
}
