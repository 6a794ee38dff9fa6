package child

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// hide leaves a socket open in no process, as one outside the PID namespace would look: it waits in a message.
func hide(t *testing.T, socket int) (release func()) {
	t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = errors.Join(unix.Sendmsg(pair[0], []byte{0}, unix.UnixRights(socket), nil, 0), unix.Close(socket), unix.Close(pair[0]))
	}
	if err != nil {
		t.Fatal(err)
	}
	return func() { _ = unix.Close(pair[1]) }
}

func TestADaemonOutOfViewIsNeitherStoppedNorStarted(t *testing.T) {
	for program, open := range map[string]func() (int, error){
		"keepalived": func() (int, error) { return unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 112) },
		"radvd": func() (int, error) {
			return unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMPV6)
		},
		"haproxy": func() (int, error) {
			socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
			return socket, errors.Join(err, unix.Bind(socket, &unix.SockaddrInet4{Port: 9697}), unix.Listen(socket, 1))
		},
	} {
		t.Run(program, func(t *testing.T) {
			const ns = spec.Namespace("qrouter-unseen")
			nettest.Place("").Sh(t, "ip netns add %s", ns)
			defer nettest.Place("").Sh(t, "ip netns delete %s", ns)
			var socket int
			if err := namespace.Do(ns, func() (err error) { socket, err = open(); return err }); err != nil {
				t.Fatal(err)
			}
			daemon := Process{PIDFile: filepath.Join(t.TempDir(), "pid"), Program: program, Marker: "unseen"}
			supervisor := Supervisor{Own: daemon}
			if _, err := supervisor.FindIn(ns); err != nil {
				t.Error("with the socket in view:", err)
			}
			release := hide(t, socket)

			_, findErr := supervisor.FindIn(ns)
			startErr := supervisor.Start(t.Context(), ns, []string{program, "unseen"})
			// Its number out there is that of another process in here.
			if err := os.WriteFile(daemon.PIDFile, []byte("1\n"), 0o644); err != nil {
				t.Fatal(err)
			}
			_, stopErr := supervisor.Stop(t.Context())
			for _, err := range []error{findErr, startErr, stopErr} {
				if !errors.Is(err, ErrUnseen) {
					t.Errorf("got %v, want ErrUnseen", err)
				}
			}
			ended, cancel := context.WithCancel(t.Context())
			cancel()
			if _, err := os.Stat(daemon.PIDFile); err != nil || daemon.Wait(ended) == nil {
				t.Fatal("it is taken for dead; its pid file:", err)
			}

			release()
			if err := daemon.Wait(t.Context()); err != nil {
				t.Fatal(err)
			}
			_, stopErr = supervisor.Stop(t.Context())
			if _, err := os.Stat(daemon.PIDFile); stopErr != nil || err == nil {
				t.Error("after its end, its pid file stays:", stopErr)
			}
		})
	}
}
