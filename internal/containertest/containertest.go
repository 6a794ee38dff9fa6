// Package containertest makes, out of unshare and setpriv, what a container's runtime would give netagent. Its commands
// are for a sealed box or a lab's host, whose /run is their own.
package containertest

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

// Image holds netagent with file capabilities, and its links.
const Image = "/run/image"

// Capabilities are those that docs/containers.md gives the file.
const Capabilities = "chown,dac_override,fowner,kill,setgid,setuid,setpcap,net_bind_service,net_broadcast,net_admin,net_raw," +
	"sys_module,sys_ptrace,sys_admin,sys_nice,sys_resource"

// Build is a script that makes Image from a binary, and makes /run/netns a mount that can be shared.
func Build(binary string) string {
	return `[ -e ` + Image + ` ] && exit
mkdir -p /run/netns ` + Image + `
mount --make-shared /run/netns 2>/dev/null || mount --rbind /run/netns /run/netns
mount --make-rshared /run/netns
cd ` + Image + `
install -m755 ` + binary + ` netagent
setcap cap_` + strings.ReplaceAll(Capabilities, ",", ",cap_") + `=p netagent
for role in l3 dhcp metadata; do ln -s netagent neutron-$role-agent; done`
}

// Container has a read-only root, a read-only /run of its own, the host's network, and the host's /run/netns.
type Container struct {
	// User is a name or a number. It has no capability but those of the image's file.
	User string
	// Unprivileged withholds even those.
	Unprivileged bool
	HostPIDs     bool
	// Volumes are the directories that stay writable.
	Volumes []string
	// Prepare is a script that changes the mounts further.
	Prepare string
	// Environment may set PATH.
	Environment []string
}

const mounts = `mount --make-slave /run
mkdir -p /run/stage
mount -t tmpfs -o mode=755 tmpfs /run/stage
cd /run/stage
mkdir netagent netagent-firewall netagent-dnsmasq
for kept in netns image openvswitch; do mkdir $kept; [ ! -e ../$kept ] || mount --rbind ../$kept $kept; done
cd /
mount --rbind /run/stage /run
`

// Run returns the command line that runs a program as the container's first process.
func (c Container) Run(argv ...string) []string {
	unshare := []string{"unshare", "--mount", "--propagation=unchanged"}
	if !c.HostPIDs {
		unshare = append(unshare, "--pid", "--fork", "--kill-child", "--mount-proc")
	}
	script := mounts
	for _, volume := range c.Volumes {
		script += fmt.Sprintf("mount --bind %[1]s %[1]s\n", volume)
	}
	script += c.Prepare + "\nmount -o remount,bind,ro /\nmount -o remount,bind,ro /run\nexec \"$@\""
	return slices.Concat(unshare, []string{"sh", "-ec", script, "sh"}, c.asUser(), argv)
}

// Exec returns the command line that runs a program beside a container's first process, as a health check is run.
func (c Container) Exec(first int, argv ...string) []string {
	return slices.Concat([]string{"nsenter", "-t", strconv.Itoa(first), "-m", "-n", "-p", "-u"}, c.asUser(), argv)
}

func (c Container) asUser() []string {
	words := []string{"setpriv", "--reuid", c.User, "--regid", c.User, "--clear-groups"}
	if c.Unprivileged {
		words = append(words, "--bounding-set=-all")
	}
	return slices.Concat(words, []string{"env", "PATH=" + Image + ":/usr/sbin:/usr/bin:/sbin:/bin"}, c.Environment)
}

// First returns the container's first process, given the one that Run's command line made, or zero before it exists.
func (c Container) First(started int) int {
	if c.HostPIDs {
		return started
	}
	children, _ := os.ReadFile(fmt.Sprintf("/proc/%[1]d/task/%[1]d/children", started))
	pid, _ := strconv.Atoi(strings.TrimSpace(string(children)))
	return pid
}

// Wrapper is a script like Kolla's, which returns at once and leaves a program running in the foreground, as root, with
// an empty /run.
func Wrapper(program string) string {
	return `#!/bin/sh
setsid unshare --mount sh -ec 'mount -t tmpfs tmpfs /run; exec "$@"' sh ` + program + ` "$@" </dev/null >/dev/null 2>&1 &
`
}

// HoldsConnection is a script that passes, as the deployments' health checks do, if a process with the program's name on
// its command line has a connection to the port. The script's own shell has none.
func HoldsConnection(program string, port int) string {
	return fmt.Sprintf(`for pid in $(pgrep -f %s); do ss -Hntp state established dport %d | grep -q "pid=$pid," && exit; done; exit 1`, program, port)
}
