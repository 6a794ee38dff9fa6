package process

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/psx"
)

// Capability is one that the roles with namespaces use.
type Capability struct {
	Name, Purpose string
	// Essential is set for those without which the roles do not start.
	Essential bool
	number    int
}

var capabilities = []Capability{
	{"CAP_SYS_ADMIN", "network namespaces", true, unix.CAP_SYS_ADMIN},
	{"CAP_NET_ADMIN", "devices, routes and the firewall", true, unix.CAP_NET_ADMIN},
	{"CAP_NET_RAW", "DHCP, announcements and VRRP", true, unix.CAP_NET_RAW},
	{"CAP_NET_BIND_SERVICE", "the ports of DHCP, DNS and metadata", true, unix.CAP_NET_BIND_SERVICE},
	{"CAP_SETUID", "the sandbox", true, unix.CAP_SETUID},
	{"CAP_SETGID", "the sandbox", true, unix.CAP_SETGID},
	{"CAP_SETPCAP", "the sandbox", true, unix.CAP_SETPCAP},
	{"CAP_CHOWN", "files of other users", true, unix.CAP_CHOWN},
	{"CAP_DAC_OVERRIDE", "files of other users", true, unix.CAP_DAC_OVERRIDE},
	{"CAP_FOWNER", "files of other users", false, unix.CAP_FOWNER},
	{"CAP_KILL", "reloading and ending child processes", false, unix.CAP_KILL},
	{"CAP_SYS_PTRACE", "keepalived's configuration, and seeing other users' processes", false, unix.CAP_SYS_PTRACE},
	{"CAP_NET_BROADCAST", "prompt repairs", false, unix.CAP_NET_BROADCAST},
}

// capabilitySets holds the low and the high 32 capabilities.
type capabilitySets [2]unix.CapUserData

func ownCapabilities() (sets capabilitySets) {
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) // a failure leaves none
	return sets
}

func (s capabilitySets) has(capability int) bool {
	return s[capability/32].Effective&(1<<(capability%32)) != 0
}

// Has reports whether this process may use all these capabilities.
func Has(wanted ...int) bool {
	own := ownCapabilities()
	return !slices.ContainsFunc(wanted, func(capability int) bool { return !own.has(capability) })
}

// MissingCapabilities lists those that this process lacks.
func MissingCapabilities() []Capability {
	return slices.DeleteFunc(slices.Clone(capabilities), func(c Capability) bool { return Has(c.number) })
}

// RequireCapabilities names the essential ones that this process lacks.
func RequireCapabilities() error {
	var names []string
	for _, capability := range MissingCapabilities() {
		if capability.Essential {
			names = append(names, capability.Name)
		}
	}
	if len(names) > 0 {
		return fmt.Errorf("this needs root, or the capabilities that it lacks: %s", strings.Join(names, ", "))
	}
	return nil
}

// RaiseCapabilities lets a user other than root use its permitted capabilities, and pass them on to iptables and the like.
//
// A file's capabilities cannot be marked effective instead: such a file does not run at all where one is withheld.
func RaiseCapabilities() error {
	sets := ownCapabilities()
	if os.Geteuid() == 0 || sets[0].Permitted|sets[1].Permitted == 0 {
		return nil
	}
	for i := range sets {
		sets[i].Effective = sets[i].Permitted
		sets[i].Inheritable = sets[i].Permitted
	}
	// Capabilities belong to a thread, and psx makes a call on all of them.
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	if _, _, errno := psx.Syscall3(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&sets)), 0); errno != 0 {
		return fmt.Errorf("raise the permitted capabilities: %w", errno)
	}
	for capability := range 32 * len(sets) {
		if !sets.has(capability) {
			continue
		}
		if _, _, errno := psx.Syscall6(unix.SYS_PRCTL, unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, uintptr(capability), 0, 0, 0); errno != 0 {
			return fmt.Errorf("make capability %d ambient: %w", capability, errno)
		}
	}
	return nil
}

// Access is access(2) by this process's capabilities. The plain call ignores those of a user other than root.
func Access(path string, mode uint32) error {
	return unix.Faccessat(unix.AT_FDCWD, path, mode, unix.AT_EACCESS)
}
