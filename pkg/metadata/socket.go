package metadata

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	xnetutil "golang.org/x/net/netutil"

	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/neutron"
)

// Socket is the metadata agent's Unix socket, to which the stock agents' proxies connect.
type Socket struct {
	Path string // metadata_proxy_socket
	// Mode is metadata_proxy_socket_mode: "user", "group", "all", or else deduced from User and Group.
	Mode        string
	User, Group string // metadata_proxy_user, metadata_proxy_group
}

// socketCheckInterval is how soon the socket is taken up after another process leaves it.
const socketCheckInterval = 5 * time.Second

func (s Socket) transport() *http.Transport {
	return &http.Transport{
		DialContext: guarded(func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", s.Path)
		}),
		DisableKeepAlives:      true,
		DisableCompression:     true,
		MaxResponseHeaderBytes: maxResponseHeaderBytes,
	}
}

// permissions are those that the stock agent would choose if it ran as this user and group.
func (s Socket) permissions(uid, gid string) fs.FileMode {
	if mode, named := map[string]fs.FileMode{"user": 0o644, "group": 0o664, "all": 0o666}[s.Mode]; named {
		return mode
	}
	proxyUser, proxyGroup := s.User, s.Group
	if found, err := user.Lookup(proxyUser); err == nil {
		proxyUser = found.Uid
	}
	if found, err := user.LookupGroup(proxyGroup); err == nil {
		proxyGroup = found.Gid
	}
	switch {
	case proxyUser == "" || proxyUser == "0" || proxyUser == uid:
		return 0o644
	case proxyGroup == "" || proxyGroup == gid:
		return 0o664
	default:
		return 0o666
	}
}

var errSocketTaken = errors.New("another process serves it")

// listen gives the socket to the owner of its directory, which is the user that the stock agents and their proxies
// run as.
func (s Socket) listen() (*net.UnixListener, error) {
	if conn, err := net.DialTimeout("unix", s.Path, time.Second); err == nil {
		_ = conn.Close()
		return nil, errSocketTaken
	} else if errors.Is(err, syscall.EAGAIN) {
		return nil, errSocketTaken
	}
	if err := os.MkdirAll(filepath.Dir(s.Path), 0o755); err != nil {
		return nil, err
	}
	directory, err := os.OpenRoot(filepath.Dir(s.Path))
	if err != nil {
		return nil, err
	}
	defer directory.Close()
	info, err := directory.Stat(".")
	if err != nil {
		return nil, err
	}
	name, owner := filepath.Base(s.Path), info.Sys().(*syscall.Stat_t)
	if stale, err := directory.Lstat(name); err == nil && stale.Mode().Type() != fs.ModeSocket {
		return nil, fmt.Errorf("%s is not a socket", s.Path)
	}
	_ = directory.Remove(name)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: s.Path, Net: "unix"})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false) // by then the name may be another process's
	uid, gid := int(owner.Uid), int(owner.Gid)
	err = directory.Chmod(name, s.permissions(strconv.Itoa(uid), strconv.Itoa(gid)))
	if err == nil && os.Geteuid() == 0 {
		err = directory.Lchown(name, uid, gid)
	}
	if err != nil {
		_ = listener.Close()
		return nil, err
	}
	return listener, nil
}

// serveSocket serves the socket whenever no other process does. A failure here leaves our own listeners working.
func (s *Service) serveSocket(ctx context.Context) error {
	socket, lastFailure := s.options.Socket, ""
	for {
		listener, err := socket.listen()
		if err == nil {
			err = s.serveUntilReplaced(ctx, listener)
			lastFailure = ""
		}
		if err != nil && err.Error() != lastFailure {
			lastFailure = err.Error()
			s.log.Warn("not serving metadata_proxy_socket for now", "path", socket.Path, "reason", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(socketCheckInterval):
		}
	}
}

// serveUntilReplaced returns when the name is gone or another's: the stock agent unlinks it as it starts.
func (s *Service) serveUntilReplaced(ctx context.Context, listener net.Listener) error {
	defer listener.Close()
	ours, err := os.Stat(s.options.Socket.Path)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	served := make(chan error, 1)
	go func() {
		limited := xnetutil.LimitListener(listener, connectionSizes.Total+waitingSizes.Total)
		served <- panics.Catch(func() error { return s.serveHTTP(ctx, limited, DefaultTimeouts.HTTPRequest, s.answerProxy) })
	}()
	for {
		select {
		case err := <-served:
			return err
		case <-time.After(socketCheckInterval):
			if now, err := os.Stat(s.options.Socket.Path); err != nil || !os.SameFile(ours, now) {
				cancel()
			}
		}
	}
}

// proxiedTenant is the budget of a router or network behind a stock proxy, for as long as it has requests open.
type proxiedTenant struct {
	requests, waiting, lookups *budget.Slots
	open                       int
}

// admit takes one of requests, and waits for it if there is room to wait.
func (t *proxiedTenant) admit(ctx context.Context) bool {
	if t.requests.Take(1) {
		return true
	}
	if !t.waiting.Take(1) {
		return false
	}
	defer t.waiting.Release(1)
	return awaitTurn(ctx, t.requests, DefaultTimeouts)
}

// maxProxyWait bounds the wait for Nova on behalf of a stock proxy that does not hang up.
const maxProxyWait = 10 * time.Minute

// whileProxyWaits returns a context that ends when the proxy has hung up, but not before least has passed. The proxy
// keeps its own role's timeout_server. Until least, a guest that hangs up frees no slot while Nova still works for it.
func whileProxyWaits(ctx context.Context, r *http.Request, least time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	timer := panics.AfterFunc(least, "a metadata timeout", func() {
		<-r.Context().Done() // at the latest when the handler returns
		cancel(context.DeadlineExceeded)
	})
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}

func (s *Service) answerProxy(ctx context.Context, w http.ResponseWriter, r *http.Request) result {
	ctx, cancel := whileProxyWaits(ctx, r, DefaultTimeouts.Server)
	defer cancel()
	ctx, reply, finish := newTimedReply(ctx, w, withDefaults(guest.MetadataTimeouts{Server: maxProxyWait, Client: maxProxyWait}))
	defer finish()
	who, ok := proxiedGuest(r.Header)
	if !ok {
		return refuse(reply, http.StatusBadRequest, badRequest)
	}
	tenant := s.countProxied(who.origin, +1)
	defer s.countProxied(who.origin, -1)
	if !tenant.admit(ctx) {
		return refuse(reply, http.StatusServiceUnavailable, overloaded)
	}
	defer tenant.requests.Release(1)
	return s.answer(ctx, reply, r, who, tenant.lookups)
}

func (s *Service) countProxied(from origin, change int) *proxiedTenant {
	s.mu.Lock()
	defer s.mu.Unlock()
	tenant := s.proxied[from]
	if tenant == nil {
		tenant = &proxiedTenant{requests: s.connections.Tenant(), waiting: s.waiting.Tenant(), lookups: s.lookups.Tenant()}
		s.proxied[from] = tenant
	}
	if tenant.open += change; tenant.open == 0 {
		delete(s.proxied, from)
	}
	return tenant
}

// proxiedGuest reads what a stock proxy says of a guest. The proxy appends its X-Forwarded-For to any that the guest
// sent, so only the last counts.
func proxiedGuest(header http.Header) (who client, ok bool) {
	routers, networks := header.Values(headerRouter), header.Values(headerNetwork)
	forwarded := strings.Join(header.Values(headerForwardedFor), ",")
	address, err := netip.ParseAddr(strings.TrimSpace(forwarded[strings.LastIndexByte(forwarded, ',')+1:]))
	if err != nil || len(routers)+len(networks) != 1 {
		return who, false
	}
	who.address = address.Unmap().WithZone("")
	if len(routers) == 1 {
		who.router, err = neutron.ParseID(routers[0])
	} else {
		who.network, err = neutron.ParseID(networks[0])
	}
	return who, err == nil
}
