package ha

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
)

// priority only sets how long a standby waits after the active host resigns: (256 - priority) / 256 s. Nobody
// preempts, so a stock peer's 50 mixes with it. The stock value would cost a planned move 0.8 s.
const priority = 240

type text struct{ strings.Builder }

func (t *text) line(format string, values ...any) { fmt.Fprintf(t, format+"\n", values...) }

// password is the part that keepalived would read, and so what a stock peer sends.
func (o Options) password() string {
	end := strings.IndexFunc(o.AuthPassword, func(r rune) bool { return r <= ' ' || strings.ContainsRune(`"#!`, r) })
	if end < 0 {
		return o.AuthPassword
	}
	return o.AuthPassword[:end]
}

// entryConfig is the file on which keepalived is started. While this process holds the folder open, it leads to
// root's configuration. Once it has ended, however it ended, it leads to the stock agent's, which after a hand-back
// only rewrites that file and sends SIGHUP. keepalived skips an include that matches nothing.
func (i *instance) entryConfig(folder *os.File) string {
	var t text
	t.line("$CONFIG=%s", i.stock.Path(keepalivedFile))
	t.line("include /proc/%d/fd/%d/%s", os.Getpid(), folder.Fd(), i.choiceFile())
	t.line("include $CONFIG")
	return t.String()
}

// choiceFile has a name that no other folder holds, since process ids and descriptors are reused.
func (i *instance) choiceFile() string { return string(i.router) + ".choice" }

func (i *instance) choiceConfig() string { return "$CONFIG=" + i.runPath(keepalivedFile) + "\n" }

// keepalivedConfig names the instance as the stock agent does: a reload that finds another name fails over.
func (i *instance) keepalivedConfig(vrrp *plan.VRRP) string {
	var t text
	t.line("global_defs {\n    router_id neutron\n}")
	if i.checksHealth(vrrp) {
		t.line("vrrp_script ha_health_check_%d {", vrrp.ID)
		// By way of the shell, because /run is often mounted noexec.
		t.line("    script \"%s %s\"\n    user root", shell(), i.runPath(scriptFile))
		t.line("    interval %g\n    fall 2\n    rise 2\n}", i.HealthCheckInterval.Seconds())
	}
	t.line("vrrp_instance VR_%d {", vrrp.ID)
	t.line("    state BACKUP\n    nopreempt\n    priority %d\n    garp_master_delay 60", priority)
	t.line("    interface %s\n    virtual_router_id %d\n    advert_int %g", vrrp.Device, vrrp.ID, i.AdvertInterval.Seconds())
	if password := i.password(); password != "" {
		t.line("    authentication {\n        auth_type %s\n        auth_pass %s\n    }", i.AuthType, password)
	}
	if i.checksHealth(vrrp) {
		t.line("    track_script {\n        ha_health_check_%d\n    }", vrrp.ID)
	}
	t.line("    virtual_ipaddress {\n        %s dev %s\n    }", vrrp.PrimaryVIP, vrrp.Device)

	if len(vrrp.Addresses) > 0 {
		t.line("    virtual_ipaddress_excluded {")
		for _, shared := range vrrp.Addresses {
			scope := ""
			if address := shared.Prefix.Addr(); address.Is6() && address.IsLinkLocalUnicast() {
				scope = " scope link"
			}
			t.line("        %s dev %s%s no_track", shared.Prefix, shared.Device, scope)
		}
		t.line("    }")
	}
	if len(vrrp.Routes) > 0 {
		t.line("    virtual_routes {")
		// Routes on the link come first, since others may need them.
		for _, route := range slices.SortedStableFunc(slices.Values(vrrp.Routes), func(a, b spec.Route) int {
			return cmp.Compare(len(a.Via), len(b.Via))
		}) {
			t.line("        %s no_track protocol static%s", route.Destination, nextHops(route))
		}
		t.line("    }")
	}
	t.line("}")
	return t.String()
}

func nextHops(route spec.Route) (hops string) {
	device := ""
	if route.Device != "" {
		device = " dev " + route.Device
	}
	switch len(route.Via) {
	case 0:
		return device + " scope link"
	case 1:
		return fmt.Sprintf(" via %s%s", route.Via[0], device)
	}
	for _, hop := range route.Via {
		hops += fmt.Sprintf(" nexthop via %s%s", hop, device)
	}
	return hops
}

func (i *instance) checksHealth(vrrp *plan.VRRP) bool {
	return i.HealthCheckInterval > 0 && len(vrrp.Gateways) > 0
}

// shell has no link among its folders, for which keepalived would disable the script.
func shell() string {
	folder, _ := filepath.EvalSymlinks("/bin")
	return filepath.Join(cmp.Or(folder, "/bin"), "sh")
}

// healthScript passes on a standby, which has no address to ping from.
func healthScript(vrrp *plan.VRRP) string {
	var t text
	t.line("#!/bin/sh")
	t.line("[ -n \"$(ip -o address show dev %s to %s)\" ] || exit 0", vrrp.Device, vrrp.PrimaryVIP.Addr())
	for _, gateway := range vrrp.Gateways {
		t.line("ping -n -c 1 -w 1 %s >/dev/null || exit 1", gateway)
	}
	return t.String()
}

// conntrackdConfig has a standby write its peer's flows straight into the kernel, so that a failover needs no
// step of the agent's, and works while the agent is down. The stock agent's mode, FTFW, is for two hosts: it keeps one
// sequence for all senders, and drops what comes from any that is behind.
func (i *instance) conntrackdConfig(vrrp *plan.VRRP) string {
	var t text
	t.line("General {")
	t.line("    HashSize %d\n    HashLimit %d\n    Syslog on\n    Systemd off", i.ConntrackdHashSize, i.ConntrackdHashLimit)
	t.line("    LockFile %s\n    UNIX {\n        Path %s\n    }", i.runPath(conntrackdLock), i.socketToBind())
	t.line("    NetlinkBufferSize %d\n    NetlinkBufferSizeMaxGrowth %d", i.ConntrackdEventBuffer, i.ConntrackdEventBufferLimit)
	t.line("    Filter From Kernelspace {\n        Address Ignore {")
	t.line("            IPv4_address 127.0.0.1\n            IPv4_address 169.254.0.0/16\n            IPv4_address %s", vrrp.Self)
	t.line("            IPv6_address ::1\n        }\n    }\n}")
	t.line("Sync {\n    Mode NOTRACK {\n        DisableExternalCache on\n        StartupResync on\n    }")
	t.line("    Multicast {\n        IPv4_address %s\n        Group %d", i.ConntrackdMulticast, i.ConntrackdGroup+vrrp.ID)
	t.line("        IPv4_interface %s\n        Interface %s", vrrp.Self, vrrp.Device)
	t.line("        SndSocketBuffer %d\n        RcvSocketBuffer %d", i.ConntrackdSendBuffer, i.ConntrackdReceiveBuffer)
	t.line("        Checksum on\n    }\n}")
	return t.String()
}
