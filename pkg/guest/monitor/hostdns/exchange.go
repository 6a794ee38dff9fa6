package hostdns

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest/dns/dnsconn"
	"netagent/pkg/guest/socket"
)

const (
	timeout = 4 * time.Second

	idLength, headerLength = 2, 12
	// maxRequest is a header, a question with the longest name, and an OPT record without options.
	maxRequest = headerLength + 255 + 4 + 11
)

// Exchange returns a server's answer, of which it reads only the id. It trusts none of its arguments.
func (r *Resolvers) Exchange(ctx context.Context, transport socket.Kind, server netip.AddrPort, request []byte) ([]byte, error) {
	network := "udp"
	if transport == socket.TCP {
		network = "tcp"
	}
	const flagsAt, responseAndOpcode = 2, 0xf8
	switch {
	case transport != socket.UDP && transport != socket.TCP:
		return nil, fmt.Errorf("DNS does not go over %.32q", transport)
	case !slices.Contains(r.Servers(), server):
		return nil, fmt.Errorf("%.80q is none of the host's resolvers", server)
	case len(request) < headerLength || len(request) > maxRequest:
		return nil, fmt.Errorf("no DNS query has %d bytes", len(request))
	case request[flagsAt]&responseAndOpcode != 0:
		// A resolver may trust this host with more than its guests may have, such as updates.
		return nil, errors.New("only queries are passed on")
	}

	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, network, server.String())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { panics.Log("closing a connection", func() { _ = conn.Close() }) })
	defer stop()
	answer, err := exchange(conn, transport, request)
	if err != nil {
		return nil, fmt.Errorf("ask %s: %w", server, cmp.Or(ctx.Err(), err))
	}
	return answer, nil
}

func exchange(conn net.Conn, transport socket.Kind, request []byte) ([]byte, error) {
	if transport == socket.TCP {
		return dnsconn.ExchangeFrames(conn, request)
	}
	return dnsconn.ExchangeDatagrams(conn, request, func(message []byte) bool { return bytes.HasPrefix(message, request[:idLength]) })
}
