package metadata

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/guest"
	guestmetadata "netagent/pkg/guest/metadata"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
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
		DialContext:            guarded((&redialer{path: s.Path}).dial),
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
func (s *Service) serveSocket(ctx context.Context) {
	socket := s.options.Socket
	fault := retry.Fault{Log: s.options.Logger.With("path", socket.Path), Begins: "not serving metadata_proxy_socket for now"}
	for ctx.Err() == nil {
		listener, err := socket.listen()
		if err == nil {
			err = s.serveUntilReplaced(ctx, listener)
		}
		fault.Note(err)
		wait.For(ctx, socketCheckInterval)
	}
}

// serveUntilReplaced returns when the name is gone or another's: the stock agent unlinks it as it starts.
func (s *Service) serveUntilReplaced(ctx context.Context, listener *net.UnixListener) error {
	ours, err := os.Stat(s.options.Socket.Path)
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	err = s.options.Guests.ServeProxies(listener, s.askForProxy)
	for err == nil {
		wait.For(ctx, socketCheckInterval)
		if ctx.Err() != nil {
			return nil //nolint:nilerr // The requests under way are left for the next agent.
		}
		if now, err := os.Stat(s.options.Socket.Path); err != nil || !os.SameFile(ours, now) {
			break
		}
	}
	s.options.Guests.Stop(guest.Key{Service: guest.MetadataProxies})
	return err
}

// askForProxy takes the guest-services process's word on the origin only as far as it must.
func (s *Service) askForProxy(ctx context.Context, asked *guestmetadata.Request, lookedUp func()) guestmetadata.Response {
	if s.options.ProxyConfig != nil && !s.mayHaveProxy(asked.Origin) {
		return refusal(http.StatusNotFound, guestmetadata.UnknownGuest)
	}
	return s.Ask(ctx, asked, lookedUp)
}

// placeOf returns the router or else the network that a request came in by, and its namespace.
func placeOf(origin guestmetadata.Origin) (neutron.ID, spec.Namespace) {
	if origin.Router != "" {
		return origin.Router, spec.Namespace(spec.RouterPrefix + origin.Router)
	}
	return origin.Network, spec.Namespace(spec.DHCPPrefix + origin.Network)
}

// mayHaveProxy also looks for the file, since the proxy on a metadata network names a router that may be elsewhere.
func (s *Service) mayHaveProxy(origin guestmetadata.Origin) bool {
	id, ns := placeOf(origin)
	return slices.ContainsFunc([]string{namespace.Path(ns), s.options.ProxyConfig(id)}, func(path string) bool {
		_, err := os.Stat(path)
		return err == nil
	})
}
