package l3

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"netagent/internal/logtest"
	"netagent/internal/nettest"
	"netagent/pkg/inspect"
)

// threePeers returns once the first is active, and the others stand by.
func threePeers(t *testing.T, options hostOptions, server *cloud) *Agent {
	t.Helper()
	agent, _ := start(t, options)
	server.put(agent, haPeer(1))
	nettest.Eventually(t, "the first is active", shownAs(agent, 1, "active"))
	for _, n := range []int{2, 3} {
		server.put(agent, haPeer(n))
		nettest.Eventually(t, "a peer stands by", runs(n, "keepalived"))
	}
	return agent
}

func TestConnectionsSurviveTwoFailoversOverThreeHosts(t *testing.T) {
	server := newCloud()
	agent := threePeers(t, haOptions(t, server), server)
	outside, machine := echoServer(t), newGuest(t, innerNetwork, "10.0.0.10/24")
	standbys := []int{2, 3}
	conns := connect(t, machine, outside, 20)
	// Flows that come and go put the first host's message numbers far ahead of its peers'.
	machine.Sh(t, `bash -c 'for port in $(seq 1000 3000); do echo >/dev/udp/203.0.113.7/$port; done'`)
	peerPlace(1).Sh(t, "conntrack -D -p udp")
	for active := 1; len(standbys) > 0; {
		for _, n := range standbys {
			nettest.Eventually(t, "each standby has all flows", tracks(n, len(conns)))
		}
		// The host dies: its daemons say nothing more, and its devices are cut off.
		peerPlace(active).Sh(t, `for device in $(ls /sys/class/net | grep -v '^lo$'); do
			ip -n %s link show $device | sed -n 's/.*@if\([0-9]*\):.*/\1/p'; done >/run/cut`, peerPlace(active))
		box.Sh(t, `for index in $(cat /run/cut); do
			bridge link set dev $(ip -o link | sed -n "s/^$index: \([^@]*\)@.*/\1/p") state 0; done`)
		nettest.Eventually(t, "a standby takes over", func() bool {
			active = 0
			for _, n := range standbys {
				if shownAs(agent, n, "active")() {
					active = n
				}
			}
			return active != 0
		})
		standbys = slices.DeleteFunc(standbys, func(n int) bool { return n == active })
		echoes(t, "after a failover", conns)
		conns = append(conns, connect(t, machine, outside, 5)...)
	}
}

// lateStandby returns once a second peer has the flows that the first had before it came.
func lateStandby(t *testing.T, options hostOptions, server *cloud) (*Agent, []net.Conn) {
	t.Helper()
	agent, _ := start(t, options)
	server.put(agent, haPeer(1))
	nettest.Eventually(t, "the first is active", shownAs(agent, 1, "active"))
	conns := connect(t, newGuest(t, innerNetwork, "10.0.0.10/24"), echoServer(t), 5)
	server.put(agent, haPeer(2))
	nettest.Eventually(t, "a late standby has the flows", tracks(2, len(conns)))
	return agent, conns
}

func TestAStandbyGetsLostFlowsAgainAndEndsNoneOnItsPeers(t *testing.T) {
	server := newCloud()
	options := haOptions(t, server)
	options.HA.ResendInterval = 300 * time.Millisecond
	_, conns := lateStandby(t, options, server)

	// This conntrackd starts with the flows in its kernel, as does that of a host which was active.
	old := daemonOf(2, "conntrackd")
	box.Sh(t, "kill %s", old)
	nettest.Eventually(t, "another conntrackd has emptied its cache", func() bool {
		cached, err := box.Try("conntrackd -C /run/ha/%s/conntrackd.conf -i", id(2))
		return daemonOf(2, "conntrackd") != old && err == nil && !strings.Contains(cached, "dport=7 ")
	})
	peerPlace(2).Sh(t, "conntrack -F")
	nettest.Eventually(t, "the flows come again", tracks(2, len(conns)))
	echoes(t, "after the standby's copies have ended", conns)
}

func TestConntrackdGetsTheBuffersThatAreSet(t *testing.T) {
	options := haOptions(t, newCloud(haPeer(1)))
	options.HA.ConntrackdEventBuffer, options.HA.ConntrackdEventBufferLimit = 300000, 900000
	options.HA.ConntrackdSendBuffer, options.HA.ConntrackdReceiveBuffer = 400000, 500000
	start(t, options)
	// The kernel doubles these two.
	nettest.Eventually(t, "the multicast buffers", succeeds(peerPlace(1), "ss -uam | grep -q tb800000; ss -uam | grep -q rb1000000"))
	nettest.Eventually(t, "the event buffer", succeeds(box, "conntrackd -C /run/ha/%s/conntrackd.conf -s runtime | grep -q 'buffer size.*300000'", id(1)))
}

func TestConntrackdRunsInAFolderTooLongForASocketsPath(t *testing.T) {
	server := newCloud()
	options := haOptions(t, server)
	options.HA.RunPath = filepath.Join(t.TempDir(), strings.Repeat("long", 20))
	t.Cleanup(func() { _, _ = Cleanup(context.Background(), options.Options, false) })
	agent, _ := lateStandby(t, options, server)
	nettest.Eventually(t, "no pass is due", idle(agent))
	if inState(agent, inspect.Failing)() {
		t.Errorf("the router fails: %+v", agent.Status().Resources)
	}
}

func TestAConntrackdThatEndsDuringThePassFailsTheRouter(t *testing.T) {
	var log logtest.Log
	server := newCloud()
	options := haOptions(t, server)
	options.Logger = log.Logger()
	// It lives long enough to be seen, and ends while keepalived starts.
	programs := t.TempDir()
	keepalived := box.Sh(t, "command -v keepalived")
	box.Sh(t, `cd %[1]s; printf '#!/bin/sh\nuntil test -e %[1]s/end; do sleep 0.05; done\n' >conntrackd
		printf '#!/bin/sh\ntouch %[1]s/end; while pgrep -f %[1]s/[c]onntrackd.-C; do sleep 0.05; done\nexec %[2]s "$@"\n' >keepalived
		chmod +x *`, programs, keepalived)
	t.Setenv("PATH", programs+":"+os.Getenv("PATH"))
	agent, _ := start(t, options)
	server.put(agent, haPeer(1))
	nettest.Eventually(t, "its end is the router's error", func() bool { return strings.Contains(log.String(), "conntrackd has ended") })
	log.Want(t, 0, "recovered")
}
