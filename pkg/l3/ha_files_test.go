package l3

import (
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// stockKeepalived is started as the stock agent does it, and as an earlier release did: on files in ha_confs.
const stockKeepalived = `cd /run/ha; printf '#!/bin/sh\n' >%[1]s/ha_check_script_7.sh; chmod 520 %[1]s/*.sh
	sed -i 's|script ".*|script "/run/ha/%[1]s/ha_check_script_7.sh"|; /user root/d; s/priority 240/priority 50/' %[1]s/keepalived.conf
	rm -rf /run/netagent/ha/%[1]s %[1]s.pid*
	keepalived -P -f $PWD/%[1]s/keepalived.conf -p $PWD/%[1]s.pid.keepalived -r $PWD/%[1]s.pid.keepalived-vrrp >/dev/null 2>&1`

func checkedOptions(t *testing.T, server *cloud) hostOptions {
	options := haOptions(t, server)
	options.HA.HealthCheckInterval = options.HA.AdvertInterval
	newGuest(t, outerNetwork, "203.0.113.7/24").Sh(t, "ip address add 203.0.113.1/24 dev eth0")
	return options
}

func TestKeepalivedReadsOnlyRootsFilesUntilTheHandBack(t *testing.T) {
	agent, stop := start(t, checkedOptions(t, newCloud(haPeer(1))))
	nettest.Eventually(t, "it is active", shownAs(agent, 1, "active"))
	nettest.Eventually(t, "no pass is due", idle(agent))
	undisturbed := neverResigns(t, 1)
	if !keepalivedKnows(1, "script .*/sh /run/netagent/ha/")() {
		t.Fatal("the health check is not root's")
	}

	// What the stock agent does for a new floating IP, and all that the owner of its folder could do.
	const reconfigure = `cd /run/ha; sed -i '/virtual_ipaddress_excluded/a 203.0.113.66/32 dev %s no_track' %s/keepalived.conf
		kill -HUP $(cat %[2]s.pid.keepalived); kill -0 $(cat %[2]s.pid.keepalived-vrrp)`
	box.Sh(t, "echo 'global_defs {\nrouter_id reloaded\n}' >>/run/netagent/ha/%s/keepalived.conf", id(1))
	box.Sh(t, reconfigure, id(101).Device("qg-"), id(1))
	nettest.Eventually(t, "keepalived reads root's file", keepalivedKnows(1, "router_id reloaded"))
	if keepalivedKnows(1, "203.0.113.66")() {
		t.Fatal("keepalived has read a file of the owner of state_path")
	}

	stop()
	box.Sh(t, reconfigure, id(101).Device("qg-"), id(1))
	nettest.Eventually(t, "the stock agent's change holds", succeeds(peerPlace(1), "ip address | grep -q 203.0.113.66"))
	undisturbed()
	box.Sh(t, "conntrackd -C /run/ha/%s/conntrackd.conf -k", id(1))
	nettest.Eventually(t, "the stock agent can end conntrackd", not(runs(1, "conntrackd")))
}

func TestATakeoverMovesTheDaemonsToRootsFilesWithNoFailover(t *testing.T) {
	server := newCloud(haPeer(1), haPeer(2))
	options := checkedOptions(t, server)
	_, stop := start(t, options)
	nettest.Eventually(t, "both run", func() bool { return runs(1, "keepalived")() && runs(2, "keepalived")() })
	stop()
	for _, n := range []int{1, 2} {
		box.Sh(t, "kill %s %s", daemonOf(n, "keepalived"), daemonOf(n, "conntrackd"))
	}
	for _, n := range []int{1, 2} {
		nettest.Eventually(t, "the daemons end", func() bool { return !runs(n, "keepalived")() && !runs(n, "conntrackd")() })
		peerPlace(n).Sh(t, stockKeepalived, id(n))
		peerPlace(n).Sh(t, `cd /run/ha/%s; rm conntrackd.ctl; sed -i 's/NOTRACK/FTFW/; s|/run/netagent/ha|/run/ha|' conntrackd.conf
			conntrackd -d -C $PWD/conntrackd.conf >/dev/null 2>&1; pgrep -nf "^conntrackd .*$PWD" >conntrackd.pid`, id(n))
		nettest.Eventually(t, "the first is active", isActive(1))
	}
	nettest.Eventually(t, "the second runs", keepalivedKnows(2, "ha_check_script_7"))
	undisturbed := neverResigns(t, 1)

	agent, _ := start(t, options)
	for _, n := range []int{1, 2} {
		nettest.Eventually(t, "the health check is root's", keepalivedKnows(n, "script .*/sh /run/netagent/ha/"))
	}
	box.Sh(t, "! pgrep -af '^conntrackd .*/run/ha/' && ! pgrep -af '^keepalived .*/run/ha/%s'", id(2))
	nettest.Eventually(t, "no pass is due", idle(agent))
	// Twice, so that the first run is over.
	nettest.Eventually(t, "root's check runs", succeeds(box, `script=/run/netagent/ha/%s/check.sh
		grep -q /run/checks $script || sed -i '2i echo >>/run/checks' $script; test $(wc -l </run/checks) -ge 2`, id(1)))
	undisturbed()
	nettest.Eventually(t, "all is as planned", func() bool { return len(agent.Diff(t.Context())) == 0 })
}

func TestADiskThatTakesNoWritesStopsNoRouter(t *testing.T) {
	router := haPeer(1)
	server := newCloud(router)
	options := haOptions(t, server)
	options.HA.ConfsPath = options.Store.Path("ha_confs")
	box.Sh(t, "mount -t tmpfs -o ro tmpfs %s", options.Store.Path())
	t.Cleanup(func() { box.Sh(t, "umount %s", options.Store.Path()) })
	agent, stop := start(t, options)
	nettest.Eventually(t, "it is active", shownAs(agent, 1, "active"))
	router.FloatingIPs = []neutron.FloatingIP{floating(11, "10.0.0.10")}
	server.put(agent, router)
	nettest.Eventually(t, "keepalived has the change", keepalivedKnows(1, "203.0.113.11"))
	if !runs(1, "conntrackd")() || inState(agent, inspect.Failing)() {
		t.Errorf("conntrackd does not run, or the router fails: %+v", agent.Status().Resources)
	}

	box.Sh(t, "mount -o remount,rw %s", options.Store.Path())
	stop()
	box.Sh(t, "test -s %s.json", options.Store.Path("netagent", savedKind, string(id(1))))
}
