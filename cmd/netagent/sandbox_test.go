package main

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestTheGuestsProcessHasNothingOfTheDaemons(t *testing.T) {
	const metrics, secret = "OS_DEFAULT__METRICS_ADDRESS=" + metricsAddress, "OS_DEFAULT__METADATA_PROXY_SHARED_SECRET=hunter2"
	t.Run("dnsmasq_dns_servers", func(t *testing.T) { expectConfined(t, newForwardingCloud(t, metrics, secret)) })
	t.Run("dnsmasq_local_resolv", func(t *testing.T) {
		// The mount and the loopback device are the sealed box's own.
		box.Sh(t, "mount --bind %s /etc/resolv.conf", write(t, filepath.Join(t.TempDir(), "resolv.conf"), "nameserver 127.0.0.1\n"))
		t.Cleanup(func() { box.Sh(t, "umount /etc/resolv.conf") })
		mockUpstream(t, box, "127.0.0.1")
		c := newCloud(t, metrics, secret, "OS_DEFAULT__DNSMASQ_LOCAL_RESOLV=true")
		c.boot(t)
		expectConfined(t, c)
	})
}

// expectConfined gives the daemon a careless parent, and looks at its guest-services process at work.
func expectConfined(t *testing.T, c cloud) {
	leakedFile, fileErr := os.Open(c.topology)
	leakedSocket, socketErr := listen(t, box, "udp4", "127.0.0.1:0").(*net.UDPConn).File()
	if err := errors.Join(fileErr, socketErr); err != nil {
		t.Fatal(err)
	}
	defer leakedFile.Close()
	defer leakedSocket.Close()
	daemon := program(t, strings.Fields(c.flags)...)
	// More than the process's own first descriptors would replace.
	daemon.ExtraFiles = slices.Repeat([]*os.File{leakedFile, leakedSocket}, 8)
	c.stop(t)
	startAs(t, daemon, c.flags, c.environment...)
	pid := awaitOwnProcess(t)
	c.keepAsking(t)

	expectNoPrivilege(t, pid)
	if environment := read(t, procPath(pid, "environ")); environment != "" {
		t.Errorf("its environment is %q", environment)
	}
	if network := box.Sh(t, "nsenter -n -t %d sh -c 'ip -o link show up; ip -o address; ip route show table all'", pid); network != "" {
		t.Errorf("its network namespace has:\n%s", network)
	}
	expectOnlyGuestsSockets(t, pid)
}

func expectNoPrivilege(t *testing.T, pid int) {
	t.Helper()
	const none = "0000000000000000"
	user := box.Sh(t, "id -u netagent 2>/dev/null || echo 65529")
	group := box.Sh(t, "id -g netagent 2>/dev/null || echo 65529")
	want := []string{
		"CapAmb: " + none, "CapBnd: " + none, "CapEff: " + none, "CapInh: " + none, "CapPrm: " + none,
		"Gid:" + strings.Repeat(" "+group, 4), "Groups:", "NoNewPrivs: 1", "Seccomp: 2", "Uid:" + strings.Repeat(" "+user, 4),
	}
	// Each thread has privileges of its own.
	got := box.Sh(t, `grep -hsE '^(Cap...|[UG]id|Groups|NoNewPrivs|Seccomp):' %s | awk '{$1 = $1} 1' | LC_ALL=C sort -u`, procPath(pid, "task/*/status"))
	if got != strings.Join(want, "\n") {
		t.Errorf("its threads have:\n%s", got)
	}
}

func expectOnlyGuestsSockets(t *testing.T, pid int) {
	t.Helper()
	descriptors, listErr := os.ReadDir(procPath(pid, "fd"))
	pidfd, openErr := unix.PidfdOpen(pid, 0)
	own, socketErr := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err := errors.Join(listErr, openErr, socketErr); err != nil {
		t.Fatal(err)
	}
	defer unix.Close(pidfd)
	defer unix.Close(own)
	_, daemonsNamespace := describeSocket(t, own)
	var guestsSockets int
	for _, descriptor := range descriptors {
		// A socket that is not bound is in no table of /proc, so it is asked itself.
		fd, err := unix.PidfdGetfd(pidfd, decode[int](t, descriptor.Name()), 0)
		if errors.Is(err, unix.EBADF) {
			continue // its request is over
		} else if err != nil {
			t.Fatal(err)
		}
		defer unix.Close(fd)
		target := box.Sh(t, "readlink /proc/%d/fd/%d", os.Getpid(), fd)
		switch kind, _, _ := strings.Cut(target, ":"); {
		case kind == "socket":
			family, namespace := describeSocket(t, fd)
			if namespace == daemonsNamespace && family != unix.AF_UNIX {
				t.Errorf("descriptor %s is a socket of family %d in the daemon's namespace", descriptor.Name(), family)
			} else if family != unix.AF_UNIX {
				guestsSockets++
			}
		case kind == "pipe", kind == "anon_inode", target == os.DevNull:
		case strings.HasPrefix(target, "/sys/fs/cgroup/") && strings.HasPrefix(filepath.Base(target), "cpu."):
			// Go's runtime keeps the CPU limit open.
		default:
			t.Errorf("descriptor %s is %s", descriptor.Name(), target)
		}
	}
	if guestsSockets == 0 {
		t.Error("none of the guests' sockets was seen")
	}
}

func describeSocket(t *testing.T, fd int) (family int, namespace uint64) {
	t.Helper()
	family, familyErr := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN)
	namespace, namespaceErr := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if err := errors.Join(familyErr, namespaceErr); err != nil {
		t.Fatal(err)
	}
	return family, namespace
}
