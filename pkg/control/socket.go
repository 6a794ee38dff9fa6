package control

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// RunDirectory holds the sockets, and whatever else lasts until the next boot.
const RunDirectory = "/run/netagent"

const maxSocketPath = len(unix.RawSockaddrUnix{}.Path) - 1

// ErrNoDaemon means that nothing answers on the socket.
var ErrNoDaemon = errors.New("no netagent is running")

// SocketFor returns the socket of the daemon that has a state_path. It is not under that path, which may be longer
// than a socket's name can be, and which belongs to another user.
func SocketFor(statePath string) string {
	sum := sha256.Sum256([]byte(statePath))
	return filepath.Join(RunDirectory, fmt.Sprintf("%x.sock", sum[:6]))
}

// FindSocket returns the socket of the host's only daemon.
func FindSocket() (string, error) {
	entries, err := os.ReadDir(RunDirectory)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", explainDial(RunDirectory, err)
	}
	var live []string
	for _, entry := range entries {
		if path := filepath.Join(RunDirectory, entry.Name()); entry.Type() == fs.ModeSocket && answers(path) {
			live = append(live, path)
		}
	}
	switch len(live) {
	case 0:
		return "", fmt.Errorf("%w: no socket in %s answers", ErrNoDaemon, RunDirectory)
	case 1:
		return live[0], nil
	}
	return "", fmt.Errorf("several daemons run (%s): choose with --socket or --state-path", strings.Join(live, ", "))
}

func answers(path string) bool {
	conn, err := net.Dial("unix", path)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

func explainDial(path string, err error) error {
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("only root may use %s", path)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ECONNREFUSED):
		return fmt.Errorf("%w: nothing answers on %s", ErrNoDaemon, path)
	}
	return err
}

func checkLength(path string) error {
	if len(path) > maxSocketPath {
		return fmt.Errorf("socket %s: the kernel takes at most %d bytes for a socket's path", path, maxSocketPath)
	}
	return nil
}

// Listen opens the socket, in the place of one that a dead daemon left.
func Listen(path string) (net.Listener, error) {
	if err := checkLength(path); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket && !answers(path) {
		_ = os.Remove(path)
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return ownerListener{listener}, nil
}

// ownerListener drops connections of other users than the daemon's, who could come before the mode is set.
type ownerListener struct{ *net.UnixListener }

func (l ownerListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if fromOwner(conn) {
			return conn, nil
		}
		_ = conn.Close()
	}
}

func fromOwner(conn *net.UnixConn) (owner bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	err = raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		owner = err == nil && int(peer.Uid) == os.Geteuid()
	})
	return err == nil && owner
}
