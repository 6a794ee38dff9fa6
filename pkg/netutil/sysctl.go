package netutil

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const sysctlDir = "/proc/sys/net/"

// Without this, removing a subnet's first address would take the others with it.
var promoteSecondaries = Sysctl{"ipv4/conf/all/promote_secondaries", 1}

func disableIPv6(device string) Sysctl { return Sysctl{"ipv6/conf/" + device + "/disable_ipv6", 1} }

// deviceMove is locked while a device moves to a namespace, which holds the kernel's RTNL lock for milliseconds.
// A write to a setting such as ip_forward does not sleep on that lock, but spins until it is free.
var deviceMove sync.RWMutex

// readProcFile reads a short file of /proc into the buffer. It avoids os.File, which triples the system calls.
func readProcFile(path string, buffer []byte) ([]byte, error) {
	file, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(file)
	length, err := unix.Read(file, buffer)
	if err != nil {
		return nil, err
	}
	return buffer[:length], nil
}

// loadSysctl reads a setting of the calling thread's namespace.
func loadSysctl(path string) (int, error) {
	text, err := readProcFile(sysctlDir+path, make([]byte, 32))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(bytes.TrimSpace(text)))
}

func (s Sysctl) store() error {
	file, err := unix.Open(sysctlDir+s.Path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(file)
	_, err = unix.Write(file, strconv.AppendInt(nil, int64(s.Value), 10))
	return err
}

// mayBeAbsent is true of conntrack's settings, which come with its module, and of IPv6's, which a host may have
// turned off and which a device with an MTU below 1280 lacks.
func (s Sysctl) mayBeAbsent() bool {
	return strings.HasPrefix(s.Path, "netfilter/") || strings.HasPrefix(s.Path, "ipv6/")
}

// metBy allows for proxy_delay, which is kept in clock ticks: at 250 or 300 a second, it can read back one lower.
func (s Sysctl) metBy(value int) bool {
	return value == s.Value || value == s.Value-1 && strings.HasSuffix(s.Path, "/proxy_delay")
}

func (p *pass) reconcileSysctls() error {
	p.setSysctls(append([]Sysctl{promoteSecondaries}, p.plan.Sysctls...))
	return nil
}

// setSysctls reads each value just before it would write it, since a setting for "all" changes others.
func (p *pass) setSysctls(sysctls []Sysctl) (ok bool) {
	if len(sysctls) == 0 || p.kernel == nil {
		return true
	}
	if p.write {
		deviceMove.RLock()
		defer deviceMove.RUnlock()
	}
	failures := len(p.errs)
	p.fail(p.plan.Namespace.Do(func() error {
		for _, sysctl := range sysctls {
			switch value, err := loadSysctl(sysctl.Path); {
			case errors.Is(err, fs.ErrNotExist) && sysctl.mayBeAbsent():
			case err != nil:
				p.fail(fmt.Errorf("read sysctl %s: %w", sysctl.Path, err))
			case !sysctl.metBy(value):
				detail := fmt.Sprintf("%s from %d to %d", sysctl.Path, value, sysctl.Value)
				p.do(step{Change{"sysctl", "change", detail}, sysctl.store})
			}
		}
		return nil
	}))
	return len(p.errs) == failures
}

// hasIPv6 reports whether a device can hold an IPv6 address.
func (n Namespace) hasIPv6(device string) bool {
	var disabled int
	err := n.Do(func() (err error) {
		disabled, err = loadSysctl(disableIPv6(device).Path)
		return err
	})
	return err == nil && disabled == 0
}
