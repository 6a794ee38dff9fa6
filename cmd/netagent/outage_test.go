package main

import (
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
)

// unreachableCloud returns the flags of a host whose broker and OVSDB, both inside the sealed box, nobody serves.
func unreachableCloud(t *testing.T, more string) (flags, directory string) {
	t.Helper()
	nettest.NeedRoot(t)
	// A state_path can be longer than a socket's name.
	directory = filepath.Join(t.TempDir(), strings.Repeat("long", 30))
	if err := os.Mkdir(directory, 0o755); err != nil {
		t.Fatal(err)
	}
	return "--role=l3,dhcp,metadata --config-file " + write(t, filepath.Join(directory, "neutron.conf"), `[DEFAULT]
state_path = `+directory+`
transport_url = rabbit://neutron:hunter2@127.0.0.1:5999/
metadata_proxy_shared_secret = hunter2
metadata_proxy_socket = /run/metadata_proxy
dhcp_driver = native
cleanup_on_shutdown = true
`+more+`
[ovs]
ovsdb_connection = unix:/run/no-ovsdb.sock
ovsdb_timeout = 1
`), directory
}

func TestWithTheBrokerDownEveryCommandNamesIt(t *testing.T) {
	flags, _ := unreachableCloud(t, "debug = true\nmetrics_address = "+metricsAddress)
	daemon := start(t, flags)
	cause := []string{"the broker is not connected", "127.0.0.1:5999", "connection refused"}
	await(t, "status", 1, cause...)
	said := expect(t, "status --json", 1, `"connected": false`) +
		expect(t, "explain 10.0.0.5", 4, append(cause, "10.0.0.5 is unknown here")...) +
		expect(t, "resync", 1, cause...) +
		expect(t, "diff", 1, cause...) +
		expectPage(t, "/readyz", http.StatusServiceUnavailable, cause...) +
		expectPage(t, "/metrics", http.StatusOK, "netagent_broker_up 0", `netagent_sync_ready{role="l3"} 0`)
	expect(t, "show router 0", 4, "not on this host")
	expectPage(t, "/healthz", http.StatusOK, "ok")

	daemon.signal(t, unix.SIGHUP)
	nettest.Eventually(t, "SIGHUP is logged", func() bool { return strings.Contains(read(t, daemon.logPath), "SIGHUP") })
	daemon.stop(t)
	log := read(t, daemon.logPath)
	if !strings.Contains(log, "cleanup_on_shutdown") {
		t.Error("the log does not name the setting that is not honoured")
	}
	if strings.Contains(said+log, "hunter2") {
		t.Errorf("a secret is shown:\n%s", said)
	}
}

func TestCheckNamesWhatIsMissing(t *testing.T) {
	flags, _ := unreachableCloud(t, "[agent]\nextensions = fip_qos,conntrack_helper\n")
	type result struct{ Verdict, Kind, Subject, Detail string }
	verdicts := func() map[string]string {
		bySubject := map[string]string{}
		for _, r := range decode[[]result](t, expect(t, "check --json "+flags, 1)) {
			bySubject[r.Subject] = r.Verdict
		}
		return bySubject
	}
	const look = "ip -o link; ip rule; ip netns; iptables-save | awk '/^-/'"
	before := nettest.Place("").Sh(t, look)
	got := verdicts()
	if after := nettest.Place("").Sh(t, look); after != before {
		t.Errorf("check changed the host from\n%s\nto\n%s", before, after)
	}
	for subject, want := range map[string]string{
		"[DEFAULT] cleanup_on_shutdown": "warning", "127.0.0.1:5999": "FAILED", "unix:/run/no-ovsdb.sock": "FAILED",
		"iptables-save": "ok", "iptables nat": "ok", "ip6tables marks": "ok", "CT target": "ok", "ifb, HTB and u32": "ok",
	} {
		if got[subject] != want {
			t.Errorf("%s is %q, want %q", subject, got[subject], want)
		}
	}
	old := t.TempDir()
	write(t, filepath.Join(old, "iptables"), "#!/bin/sh\n[ -z \"$OS_DEFAULT__METADATA_PROXY_SHARED_SECRET\" ] && echo 'iptables v1.6.1'\n")
	t.Setenv("OS_DEFAULT__METADATA_PROXY_SHARED_SECRET", "hunter2")
	t.Setenv("PATH", old)
	if got := verdicts(); got["iptables-save"] != "FAILED" || got["keepalived"] != "warning" || got["[agent] use_random_fully"] != "warning" {
		t.Errorf("with only an old iptables: %v", got)
	}
}

func TestCheckFindsALogThatWouldStopTheStart(t *testing.T) {
	nettest.NeedRoot(t)
	directory := t.TempDir()
	logs := filepath.Join(directory, "logs")
	flags := "--role=dhcp --topology ../../etc/topology.yaml --state-path " + directory +
		" --config-file " + write(t, filepath.Join(directory, "log.conf"), "[DEFAULT]\nlog_dir = "+logs)
	expect(t, flags, 2, "log_file or log_dir")
	expect(t, "check "+flags, 1, "FAILED", logs+"/netagent.log")
	if err := os.Mkdir(logs, 0o755); err != nil {
		t.Fatal(err)
	}
	expect(t, "check "+flags, 0, logs+"/netagent.log")
	if made, _ := os.ReadDir(logs); len(made) > 0 {
		t.Errorf("check made %v", made)
	}
}

func TestOneDaemonAStatePathAndRole(t *testing.T) {
	flags, directory := unreachableCloud(t, "")
	flags = strings.Replace(flags, "l3,dhcp", "dhcp", 1)
	first := start(t, flags)
	expect(t, flags+" --state-path "+t.TempDir(), 1, "another netagent", "runs the dhcp role on this host")
	expect(t, flags, 1, "another netagent", directory)
	expect(t, flags+" cleanup", 1, "another netagent")
	expect(t, "status", 1, "ROLE")

	other := start(t, strings.Replace(flags, "dhcp,metadata", "l3", 1)+" --state-path "+t.TempDir())
	expect(t, "status", 1, "several daemons run")
	expect(t, flags+" status", 1, "ROLE")
	other.stop(t)

	// A daemon that is killed leaves its socket behind.
	first.signal(t, unix.SIGKILL)
	await(t, "status", 3)
	start(t, flags)
}

func TestSystemdHearsOfReadinessStatusAndLife(t *testing.T) {
	flags, _ := unreachableCloud(t, "")
	systemd, err := net.ListenPacket("unixgram", "/run/notify.sock")
	if err != nil {
		t.Fatal(err)
	}
	defer systemd.Close()
	daemon := start(t, flags, "NOTIFY_SOCKET=/run/notify.sock", "WATCHDOG_USEC=300000")
	hear := func(parts ...string) {
		t.Helper()
		_ = systemd.SetReadDeadline(time.Now().Add(time.Minute))
		for message := make([]byte, 4096); ; {
			n, _, err := systemd.ReadFrom(message)
			if err != nil {
				t.Fatalf("waiting for %q: %v", parts, err)
			} else if containsAll(string(message[:n]), parts...) {
				return
			}
		}
	}
	hear("READY=1")
	hear("WATCHDOG=1", "STATUS=the broker is not connected")
	daemon.signal(t, unix.SIGTERM)
	hear("STOPPING=1")
}

func TestEachRoleLogsWhereItsFileSaysAndFollowsRotation(t *testing.T) {
	flags, directory := unreachableCloud(t, "log_dir = $state_path\nuse_json = true")
	daemon := start(t, flags+" --dhcp-config-file "+write(t, filepath.Join(directory, "dhcp.ini"), "[DEFAULT]\nlog_file = dhcp.log"))
	path := filepath.Join(directory, "netagent.log")
	first, _, _ := strings.Cut(read(t, path), "\n")
	if line := decode[struct{ Msg string }](t, first); line.Msg == "" {
		t.Errorf("the first line is %s", first)
	}
	read(t, filepath.Join(directory, "dhcp.log"))
	if err := os.Rename(path, path+".1"); err != nil {
		t.Fatal(err)
	}
	daemon.stop(t)
	if log, stderr := read(t, path), read(t, daemon.logPath); !strings.Contains(log, "stopped") || stderr != "" {
		t.Errorf("the new file has %q, and standard error %q", log, stderr)
	}
}
