package metadata

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"sync"

	xnetutil "golang.org/x/net/netutil"

	"netagent/internal/panics"
	"netagent/pkg/guest/socket"
)

// maxProxyConnections is twice what floods can hold of the shared parts, which leaves as much for the assured shares.
var maxProxyConnections = 2 * (connectionSizes.Shared + waitingSizes.Shared)

// Proxies is the socket to which the stock agents' proxies connect. It believes what they say of each guest.
type Proxies struct {
	listener net.Listener
	open     sync.WaitGroup
	stopped  context.Context
	stop     context.CancelFunc
}

// StartProxies takes over one listening Unix socket, also when it fails.
func (s *Server) StartProxies(sockets []socket.Bound) (*Proxies, error) {
	if len(sockets) != 1 {
		socket.Close(sockets...)
		return nil, fmt.Errorf("serve metadata proxies: need one socket, not %d", len(sockets))
	}
	file := os.NewFile(uintptr(sockets[0].FD), "metadata_proxy_socket")
	defer file.Close()
	listener, err := net.FileListener(file)
	if err != nil {
		return nil, fmt.Errorf("serve metadata proxies: %w", err)
	}
	p := &Proxies{listener: xnetutil.LimitListener(listener, maxProxyConnections)}
	p.stopped, p.stop = context.WithCancel(s.stopped)
	server := s.newHTTPServer(p.stopped, proxyTimeouts.HTTPRequest, s.answerProxy)
	// The server's own Shutdown would drop a connection whose request has not been read yet.
	server.ConnState = p.count
	go func() {
		defer p.stop()
		err := panics.Catch(func() error { return server.Serve(p.listener) })
		if unlessClosed(err) != nil {
			s.options.Logger.Error("no longer serving metadata_proxy_socket", "error", err)
		}
		p.open.Wait()
	}()
	return p, nil
}

func (p *Proxies) count(_ net.Conn, state http.ConnState) {
	switch state {
	case http.StateNew:
		p.open.Add(1)
	case http.StateClosed, http.StateHijacked:
		p.open.Done()
	}
}

// Finish closes the listening descriptor, and goes on serving the connections that were accepted. The channel is
// closed when the last of them has ended, or on Close.
func (p *Proxies) Finish() (done <-chan struct{}) {
	_ = p.listener.Close()
	return p.stopped.Done()
}

// Close cuts the open connections too.
func (p *Proxies) Close() {
	_ = p.listener.Close()
	p.stop()
}
