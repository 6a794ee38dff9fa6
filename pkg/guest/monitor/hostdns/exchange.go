package hostdns

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest/socket"
)

const (
	timeout        = 4 * time.Second
	resendInterval = time.Second

	idLength, headerLength = 2, 12
	// maxRequest is a header, a question with the longest name, and an OPT record without options.
	maxRequest = headerLength + 255 + 4 + 11
	// maxDatagram is a byte more than the resolver offers, so that it can tell an answer that was cut.
	maxDatagram = 1232 + 1
	// A few stray datagrams are passed over. More are an attempt to guess the id.
	maxStrays = 8
)

// Exchange returns a server's answer, of which it reads only the id. It trusts none of its arguments.
func (r *Resolvers) Exchange(ctx context.Context, transport socket.Kind, server netip.AddrPort, request []byte) ([]byte, error) {
	network, exchange := "udp", exchangeDatagrams
	if transport == socket.TCP {
		network, exchange = "tcp", exchangeFrames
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
	answer, err := exchange(conn, request)
	if err != nil {
		return nil, fmt.Errorf("ask %s: %w", server, cmp.Or(ctx.Err(), err))
	}
	return answer, nil
}

// exchangeDatagrams repeats the request until it is answered or conn is closed.
func exchangeDatagrams(conn net.Conn, request []byte) ([]byte, error) {
	buffer := make([]byte, maxDatagram)
	for strays, due := 0, true; strays < maxStrays; {
		if due {
			_ = conn.SetReadDeadline(time.Now().Add(resendInterval))
			if _, err := conn.Write(request); err != nil {
				return nil, err
			}
		}
		n, err := conn.Read(buffer)
		due = errors.Is(err, os.ErrDeadlineExceeded)
		switch {
		case due:
		case err != nil:
			return nil, err
		case bytes.HasPrefix(buffer[:n], request[:idLength]):
			return buffer[:n], nil
		default:
			strays++
		}
	}
	return nil, errors.New("too many answers with another id")
}

func exchangeFrames(conn net.Conn, request []byte) ([]byte, error) {
	frame := append(binary.BigEndian.AppendUint16(nil, uint16(len(request))), request...)
	if _, err := conn.Write(frame); err != nil {
		return nil, err
	}
	var length uint16
	if err := binary.Read(conn, binary.BigEndian, &length); err != nil {
		return nil, err
	}
	answer := make([]byte, length)
	_, err := io.ReadFull(conn, answer)
	return answer, err
}
