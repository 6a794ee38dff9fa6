package control

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"netagent/internal/sockpath"
)

// RunDirectory holds the sockets, and whatever else lasts until the next boot.
const RunDirectory = "/run/netagent"

const socketSuffix = ".sock"

var tagForm = regexp.MustCompile(`^[0-9a-f]{12}$`)

// ErrNoDaemon means that nothing answers on the socket.
var ErrNoDaemon = errors.New("no netagent is running")

// SocketFor returns the socket of the daemon that has several roles on a state_path, of which there can be only one. It is
// not under that path, which may be longer than a socket's name can be, and which belongs to another user.
func SocketFor(statePath string) string {
	return filepath.Join(RunDirectory, SocketName(statePath, nil))
}

// SocketName returns the name, in its run directory, of the socket of the daemon that has these roles on a state_path.
func SocketName(statePath string, roles []string) string {
	if len(roles) == 1 {
		return Tag(statePath) + "-" + roles[0] + socketSuffix
	}
	return Tag(statePath) + socketSuffix
}

// Tag stands for a state_path in a file's name.
func Tag(statePath string) string { return fmt.Sprintf("%.6x", sha256.Sum256([]byte(statePath))) }

// Find returns the daemons that may have any of the roles on a state_path, or on the host's only one if that is empty.
func Find(roles []string, statePath string, directories ...string) ([]Client, error) {
	// The key is the role that a daemon has alone, and empty for one with several.
	byTag := map[string]map[string]Client{}
	var denied error
	for _, directory := range directories {
		entries, err := os.ReadDir(directory)
		if errors.Is(err, fs.ErrPermission) {
			denied = explainDial(directory, err)
		}
		for _, entry := range entries {
			tag, role, _ := strings.Cut(strings.TrimSuffix(entry.Name(), socketSuffix), "-")
			if !tagForm.MatchString(tag) { // named by --socket
				tag, role = entry.Name(), ""
			}
			path := filepath.Join(directory, entry.Name())
			wanted := (role == "" || slices.Contains(roles, role)) && (statePath == "" || tag == Tag(statePath))
			if !wanted || entry.Type() != fs.ModeSocket || !answers(path) {
				continue
			}
			if byTag[tag] == nil {
				byTag[tag] = map[string]Client{}
			}
			byTag[tag][role] = Client(path)
		}
	}
	var found []Client
	var paths []string
	for _, tag := range slices.Sorted(maps.Keys(byTag)) {
		for _, role := range roles {
			if daemon := cmp.Or(byTag[tag][role], byTag[tag][""]); daemon != "" && !slices.Contains(found, daemon) {
				found = append(found, daemon)
				paths = append(paths, string(daemon))
			}
		}
	}
	switch {
	case len(byTag) > 1:
		return nil, fmt.Errorf("several daemons run (%s): choose with --role, --socket or --state-path", strings.Join(paths, ", "))
	case len(found) > 0:
		return found, nil
	case denied != nil:
		return nil, denied
	case statePath != "":
		return nil, fmt.Errorf("%w: no socket for state_path %s answers", ErrNoDaemon, statePath)
	}
	return nil, fmt.Errorf("%w: no socket in %s answers", ErrNoDaemon, RunDirectory)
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
	if len(path) > sockpath.Longest {
		return fmt.Errorf("socket %s: the kernel takes at most %d bytes for a socket's path", path, sockpath.Longest)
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

// ownerListener drops connections of other users than root and the daemon's, who could come before the mode is set.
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
		owner = err == nil && (peer.Uid == 0 || int(peer.Uid) == os.Geteuid())
	})
	return err == nil && owner
}
