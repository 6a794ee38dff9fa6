package container

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"netagent/internal/panics"
)

// witnessed is a connection of which another process holds a copy.
type witnessed struct {
	net.Conn
	dismiss func()
}

func (w witnessed) Close() error {
	w.dismiss()
	return w.Conn.Close()
}

// Witness has an idle shell, with the program's name on its command line, hold the connection until that is closed.
//
// Health checks look among the descriptors of such a process for a connection to the broker. They run as the
// container's user, to whom the kernel shows none of a process that has capabilities or forbids core dumps.
func Witness(conn *net.TCPConn, program string) (net.Conn, error) {
	socket, err := duplicate(conn)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	shell := &exec.Cmd{
		Path: "/bin/sh", Args: []string{"sh", "-c", "read closed", program, "(for health checks)"},
		Env: []string{}, Dir: "/", ExtraFiles: []*os.File{socket},
	}
	// The shell ends with this pipe, and so also when this process is killed.
	input, err := shell.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := startWithoutCapabilities(shell); err != nil {
		return nil, errors.Join(err, input.Close())
	}
	return witnessed{conn, sync.OnceFunc(func() {
		_ = input.Close()
		go panics.Log("the wait for a witness", func() { _ = shell.Wait() })
	})}, nil
}

// duplicate is not conn.File, whose result would make the connection a blocking one once it is passed to a child.
func duplicate(conn *net.TCPConn) (*os.File, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var copied int
	controlErr := raw.Control(func(own uintptr) { copied, err = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) })
	if err := errors.Join(controlErr, err); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(copied), "broker"), nil
}

func startWithoutCapabilities(command *exec.Cmd) error {
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		started <- panics.Catch(func() error {
			if err := unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0); err != nil {
				return err
			}
			return command.Start()
		})
	}()
	return <-started
}
