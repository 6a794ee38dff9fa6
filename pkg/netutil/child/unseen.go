package child

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/wait"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// ErrUnseen means that a daemon runs in another PID namespace, where it can be neither examined nor signalled.
var ErrUnseen = errors.New("runs outside this PID namespace")

const (
	// closeTime outlasts the moment in which a dying process has given its sockets up, and the kernel still lists them.
	closeTime = 100 * time.Millisecond
	// unseenInterval is between two looks at the sockets of an unseen daemon.
	unseenInterval = time.Second
)

// InOwnPIDNamespace reports whether the host may have processes that cannot be seen from here.
var InOwnPIDNamespace = sync.OnceValue(func() bool {
	const hostInode = 0xEFFFFFFC // the kernel's PROC_PID_INIT_INO
	var stat unix.Stat_t
	return unix.Stat("/proc/self/ns/pid", &stat) == nil && stat.Ino != hostInode
})

// InSideContainer reports whether the program is one of Kolla's wrappers. These start it in another container, which
// has the host's PID namespace and the same state_path, but a /run of its own.
func InSideContainer(program string) bool {
	if os.Getenv("KOLLA_NEUTRON_WRAPPERS") != "true" {
		return false
	}
	path, _ := exec.LookPath(program)
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	start, _ := io.ReadAll(io.LimitReader(file, 2))
	return string(start) == "#!"
}

// listening is a kind of socket: a table of /proc/net, and the port or, for a raw socket, the protocol.
type listening struct {
	table string
	port  int
}

// telltales are the sockets by which a program shows in its network namespace.
var telltales = map[string][]listening{
	"dnsmasq":        {{"udp", 67}, {"udp6", 547}, {"udp", 53}},
	"keepalived":     {{"raw", 112}},
	"haproxy":        {{"tcp", 80}, {"tcp", 9697}, {"tcp6", 80}, {"tcp6", 9697}},
	"charon":         {{"udp", 500}},
	"radvd":          {{"raw6", unix.IPPROTO_ICMPV6}},
	"dibbler-client": {{"udp6", 546}},
}

// socketSet holds sockets as /proc/PID/fd names them.
type socketSet map[string]bool

// unseenError has the sockets that gave the daemon away.
type unseenError struct {
	daemon  Process
	ns      spec.Namespace
	sockets socketSet
}

func (e *unseenError) Error() string {
	return fmt.Sprintf("a %s in %s %v, so it serves on but cannot be changed: end it on the host (`ip netns pids %[2]s` lists it), "+
		"or give this container the host's PID namespace", e.daemon.Program, e.ns, ErrUnseen)
}

func (e *unseenError) Unwrap() error { return ErrUnseen }

// unseen is unseenIn for each namespace of the daemon's router or network.
func (p Process) unseen() (err error) {
	for _, prefix := range []string{spec.DHCPPrefix, spec.RouterPrefix, spec.SNATPrefix} {
		if err == nil {
			err = p.unseenIn(spec.Namespace(prefix + p.Marker))
		}
	}
	return err
}

// unseenIn returns an error that matches ErrUnseen if the program's sockets are open, and no process in view has them.
func (p Process) unseenIn(ns spec.Namespace) error {
	if !InOwnPIDNamespace() || telltales[p.Program] == nil {
		return nil
	}
	sockets, err := p.socketsIn(ns)
	if len(sockets) == 0 {
		return err
	}
	dropHeld(sockets)
	if len(sockets) == 0 {
		return nil
	}
	time.Sleep(closeTime)
	found := &unseenError{p, ns, sockets}
	if open, err := found.stillOpen(); !open {
		return err
	}
	return found
}

func (p Process) socketsIn(ns spec.Namespace) (socketSet, error) {
	sockets := socketSet{}
	err := namespace.Do(ns, func() error {
		for _, telltale := range telltales[p.Program] {
			table, err := os.ReadFile("/proc/thread-self/net/" + telltale.table)
			if unlessGone(err) != nil {
				return err
			}
			telltale.collect(table, sockets)
		}
		return nil
	})
	if err != nil {
		return nil, unlessGone(err)
	}
	return sockets, nil
}

func (l listening) collect(table []byte, into socketSet) {
	const local, remote, inode = 1, 2, 9
	port := fmt.Sprintf(":%04X", l.port)
	for line := range bytes.Lines(table) {
		fields := strings.Fields(string(line))
		if len(fields) > inode && strings.HasSuffix(fields[local], port) && strings.HasSuffix(fields[remote], ":0000") {
			into["socket:["+fields[inode]+"]"] = true
		}
	}
}

func dropHeld(sockets socketSet) {
	folders, _ := filepath.Glob("/proc/[0-9]*/fd")
	for _, folder := range folders {
		descriptors, _ := os.ReadDir(folder)
		for _, descriptor := range descriptors {
			target, _ := os.Readlink(filepath.Join(folder, descriptor.Name()))
			delete(sockets, target)
			if len(sockets) == 0 {
				return
			}
		}
	}
}

func (e *unseenError) stillOpen() (bool, error) {
	now, err := e.daemon.socketsIn(e.ns)
	maps.DeleteFunc(now, func(socket string, _ bool) bool { return !e.sockets[socket] })
	return len(now) > 0, err
}

// wait returns nil once the daemon has ended.
func (e *unseenError) wait(ctx context.Context) error {
	for ctx.Err() == nil {
		if open, err := e.stillOpen(); !open {
			return err
		}
		wait.For(ctx, unseenInterval)
	}
	return ctx.Err()
}

// mayBeUnseen reports whether the pid file may be that of a daemon out of view which has no telltale.
func (p Process) mayBeUnseen() bool {
	if !InOwnPIDNamespace() || telltales[p.Program] != nil {
		return false
	}
	pid, _ := p.readPIDFile()
	return pid != 0 && (p.OnHost || Process{Program: "keepalived", Marker: p.Marker}.unseen() != nil)
}
