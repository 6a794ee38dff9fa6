package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/containertest"
	"netagent/internal/nettest"
)

// helmUser has no name in the box.
const helmUser = "42424"

func buildImage(t *testing.T) {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	box.Sh(t, "%s", containertest.Build(self))
}

// volume is a directory of helmUser's that dnsmasq can reach, and whose name leaves room for a socket's.
func volume(t *testing.T) string {
	t.Helper()
	directory := box.Sh(t, "mktemp -d")
	t.Cleanup(func() { _ = os.RemoveAll(directory) })
	box.Sh(t, "chmod 755 %[1]s; chown %[2]s:%[2]s %[1]s", directory, helmUser)
	return directory
}

// contained is a running container.
type contained struct {
	containertest.Container
	process
}

func runContainer(t *testing.T, container containertest.Container, line string) contained {
	t.Helper()
	buildImage(t)
	container.User = helmUser
	container.Environment = append(container.Environment, asProgram)
	argv := container.Run(strings.Fields(line)...)
	c := contained{container, spawn(t, exec.Command(argv[0], argv[1:]...))}
	// unshare ends only after all that is in the container.
	t.Cleanup(func() {
		if first := c.first(); c.ProcessState == nil && first != 0 {
			_ = unix.Kill(first, unix.SIGKILL)
			_ = c.Wait()
		}
	})
	nettest.Eventually(t, "the container has its first process", func() bool {
		commandLine, _ := os.ReadFile(procPath(c.first(), "cmdline"))
		return strings.HasPrefix(string(commandLine), strings.Fields(line)[0]+"\x00")
	})
	return c
}

func (c contained) first() int { return c.First(c.Process.Pid) }

func (c contained) exec(argv ...string) (int, string) {
	argv = c.Exec(c.first(), argv...)
	command := exec.Command(argv[0], argv[1:]...)
	output, _ := command.CombinedOutput()
	return command.ProcessState.ExitCode(), string(output)
}

func (c contained) await(t *testing.T, line string, code int, parts ...string) (output string) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Logf("%s last printed:\n%s", line, output)
		}
	}()
	nettest.Eventually(t, line, func() bool {
		var got int
		got, output = c.exec(strings.Fields(line)...)
		return got == code && containsAll(output, parts...)
	})
	return output
}

func (c contained) stop(t *testing.T) error {
	t.Helper()
	if err := unix.Kill(c.first(), unix.SIGTERM); err != nil {
		t.Fatal(err)
	}
	return c.Wait()
}

// dnsmasqCloud is the sample topology with no daemon yet.
func dnsmasqCloud(t *testing.T) cloud {
	t.Helper()
	c := cloud{statePath: volume(t), environment: []string{"OS_DEFAULT__DHCP_DRIVER=dnsmasq"}}
	c.topology = write(t, filepath.Join(c.statePath, "cloud.yaml"), read(t, samplePath))
	c.flags = "--topology " + c.topology + " --state-path " + c.statePath
	t.Cleanup(func() {
		// A container's record of having made the namespaces went with its /run.
		box.Sh(t, "mkdir -p /run/netagent; ln -sf topology /run/netagent/l3.source; ln -sf topology /run/netagent/dhcp.source")
		expect(t, c.flags+" cleanup", 0)
	})
	return c
}

func (c cloud) container(t *testing.T, prepare string) contained {
	t.Helper()
	return runContainer(t, containertest.Container{Volumes: []string{c.statePath}, Environment: c.environment, Prepare: prepare}, "netagent "+c.flags)
}

func (c *cloud) plugMachines(t *testing.T) {
	t.Helper()
	c.outside, c.web = plug(t, publicBridge, "02:00:00:00:00:01"), plug(t, privateBridge, webMAC)
	c.outside.Sh(t, "ip address add 203.0.113.1/24 dev eth0")
}

func (c cloud) pidFile() string { return filepath.Join(c.statePath, "dhcp", privateID, "pid") }

// dnsmasq is the private network's, by its number in the box, or empty.
func dnsmasq() string {
	pid, _ := box.Try("pgrep -of '^[/a-z]*dnsmasq .*%s'", privateID)
	return pid
}

func TestAsProcessOneWithCapabilitiesOnAReadOnlyRoot(t *testing.T) {
	c := dnsmasqCloud(t)
	daemon := c.container(t, "")
	daemon.await(t, "netagent status", 0, "router")
	c.plugMachines(t)
	c.boot(t)
	daemon.await(t, "netagent diff", 0)

	expectNoPrivilege(t, guestServices(t)[0])
	if got := box.Sh(t, "ps -o user= -p %s; grep CapEff /proc/%[1]s/status", dnsmasq()); !containsAll(got, "nobody") ||
		box.Sh(t, "echo $((0x%s >> %d & 1))", got[len(got)-16:], unix.CAP_SYS_ADMIN) != "0" {
		t.Errorf("dnsmasq runs as %s", got)
	}
	if code, _ := daemon.exec("ls", "/run/netagent"); code == 0 {
		t.Error("a process of the daemon's user, without capabilities, can enter /run/netagent")
	}

	first := dnsmasq()
	box.Sh(t, "kill -KILL %s", first)
	nettest.Eventually(t, "dnsmasq is reaped, and started again", func() bool {
		_, err := os.Stat("/proc/" + first)
		return err != nil && dnsmasq() != ""
	})
	nettest.Eventually(t, "no zombie is left", func() bool {
		_, states := daemon.exec("ps", "-eo", "stat=")
		return !strings.Contains(states, "Z")
	})

	if err := unix.Kill(daemon.first(), unix.SIGHUP); err != nil {
		t.Fatal(err)
	}
	nettest.Eventually(t, "SIGHUP reaches the daemon", func() bool { return strings.Contains(read(t, daemon.logPath), "reloaded") })
	if err := daemon.stop(t); err != nil {
		t.Error("after SIGTERM:", err)
	}
	c.awaitPing(t, webFloating)
}

func TestAmbientCapabilitiesDoAndMissingOnesAreNamed(t *testing.T) {
	buildImage(t)
	c := dnsmasqCloud(t)
	plain := filepath.Join(volume(t), "netagent")
	box.Sh(t, "install -m755 %s/netagent %s", containertest.Image, plain)
	with := func(capabilities, line string) *exec.Cmd {
		set := "+" + strings.ReplaceAll(capabilities, ",", ",+")
		command := exec.Command("setpriv", append([]string{
			"--reuid", helmUser, "--regid", helmUser, "--clear-groups", "--inh-caps", set, "--ambient-caps", set, plain,
		}, strings.Fields(line)...)...)
		command.Env = append(os.Environ(), asProgram)
		return command
	}
	const enough = "chown,dac_override,fowner,kill,setgid,setuid,setpcap,net_bind_service,net_broadcast,net_admin,net_raw,sys_admin"
	for _, line := range []string{c.flags, "check " + c.flags} {
		output, err := with(strings.Replace(enough, ",setuid", "", 1), line).CombinedOutput()
		if err == nil || !strings.Contains(string(output), "CAP_SETUID") {
			t.Errorf("netagent %s: %v\n%s", line, err, output)
		}
	}
	if output, err := with(enough, "check "+c.flags).CombinedOutput(); err != nil {
		t.Errorf("check: %v\n%s", err, output)
	}
	daemon := startAs(t, with(enough, c.flags), c.flags, c.environment...)
	await(t, "status", 0, "router")
	expectNoPrivilege(t, awaitOwnProcess(t))
	daemon.stop(t)
}

func TestADnsmasqOutsideThePIDNamespaceKeepsItsPIDFileAndItsGuests(t *testing.T) {
	c := dnsmasqCloud(t)
	c.process = start(t, c.flags, c.environment...)
	await(t, "status", 0)
	c.plugMachines(t)
	c.stop(t)
	expect(t, "release", 0)
	outsider := dnsmasq()
	const ours = "ln -s topology /run/netagent/l3.source; ln -s topology /run/netagent/dhcp.source; mount --bind /run/netagent /run/netagent"
	unharmed := func(when string) {
		t.Helper()
		if file := strings.TrimSpace(read(t, c.pidFile())); file != outsider || dnsmasq() != outsider {
			t.Fatalf("%s, the pid file has %q and dnsmasq is %q, want %s", when, file, dnsmasq(), outsider)
		}
		c.boot(t)
	}

	daemon := c.container(t, ours)
	daemon.await(t, "netagent status", 0, privateID)
	unharmed("in the container")
	if err := daemon.stop(t); err != nil {
		t.Fatal(err)
	}
	c.process = start(t, c.flags, c.environment...)
	await(t, "diff", 0)
	unharmed("back on the host")
	c.stop(t)
	expect(t, "release", 0)

	const newMAC = "fa:16:3e:00:00:99"
	write(t, c.topology, strings.Replace(read(t, c.topology), webMAC, newMAC, 1))
	daemon = c.container(t, ours)
	daemon.await(t, "netagent status", 1, "outside this PID namespace", "ip netns pids qdhcp-"+privateID)
	unharmed("with a change that it cannot be told of")
	box.Sh(t, "kill %s", outsider)
	c.web.Sh(t, "ip link set eth0 address %s", newMAC)
	nettest.Eventually(t, "the new port has its lease", func() bool { return lease(t, c.web) == webAddress })
}

func TestKollasWrapperForDnsmasq(t *testing.T) {
	c := dnsmasqCloud(t)
	wrappers := volume(t)
	write(t, filepath.Join(wrappers, "dnsmasq"), containertest.Wrapper("/usr/sbin/dnsmasq -k"))
	c.process = start(t, c.flags, append(c.environment, "KOLLA_NEUTRON_WRAPPERS=true", "PATH="+wrappers+":"+os.Getenv("PATH"),
		"OS_DEFAULT__DNSMASQ_CONFIG_FILE="+write(t, filepath.Join(wrappers, "dnsmasq.conf"), "log-async\n"))...)
	await(t, "diff", 0)
	c.plugMachines(t)
	first := dnsmasq()

	const newMAC = "fa:16:3e:00:00:99"
	c.edit(t, webMAC, newMAC)
	c.web.Sh(t, "ip link set eth0 address %s", newMAC)
	c.boot(t)
	await(t, "diff", 0)
	if now := dnsmasq(); now != first || !strings.Contains(read(t, "/proc/"+now+"/cmdline"), "\x00-k\x00") {
		t.Errorf("dnsmasq was process %s, and is %s", first, now)
	}
	c.stop(t)
}

func asStock(t *testing.T, role, line string) *exec.Cmd {
	t.Helper()
	command := program(t, strings.Fields(line)...)
	command.Args[0] = "/usr/bin/neutron-" + role + "-agent"
	return command
}

func TestOneProcessARoleUnderTheStockNames(t *testing.T) {
	statePath, logs := volume(t), t.TempDir()
	flags := "--topology " + samplePath + " --state_path " + statePath
	t.Cleanup(func() { expect(t, flags+" cleanup", 0) })
	daemons := map[string]process{}
	for role, own := range map[string]string{"l3": "--log-dir " + logs, "dhcp": "--logdir=" + logs + " -d", "metadata": "--log-f " + logs + "/m.log --nodebug"} {
		daemons[role] = startAs(t, asStock(t, role, flags+" "+own), flags+" --role="+role)
	}
	await(t, "status", 0, "router", "network", "metadata")
	if output := expect(t, "status --role=dhcp", 0, "network"); strings.Contains(output, "router") {
		t.Errorf("the DHCP role's daemon has a router:\n%s", output)
	}
	expect(t, "show network "+privateID, 0, "qdhcp-")
	expect(t, "show router ffff", 4)
	// No guest is plugged in.
	if output := expect(t, "explain "+webFloating, 1, "does not answer ARP"); strings.Contains(output, "unknown here") {
		t.Errorf("a daemon that does not know the address has its say:\n%s", output)
	}
	expect(t, "undrain", 0)
	expect(t, "pprof heap", 1, "--role")
	expect(t, flags+" --role=metadata", 1, "another netagent", "the metadata role on state_path")
	for file, line := range map[string]string{
		"neutron-l3-agent.log": " INFO netagent.l3 [-] ", "neutron-dhcp-agent.log": "roles=[dhcp]", "m.log": " INFO netagent [-] starting ",
	} {
		if log := read(t, filepath.Join(logs, file)); !strings.Contains(log, line) {
			t.Errorf("%s has no %q:\n%s", file, line, log)
		}
	}

	// A second metadata role has its own state_path, and leaves the first one's process alone.
	before := expect(t, "status --json --role=metadata", 0)
	otherFlags := "--role=metadata --topology " + samplePath + " --state-path " + volume(t)
	start(t, otherFlags).stop(t)
	after := expect(t, "status --json --role=metadata", 0)
	if was, is := decode[status](t, before).GuestServices, decode[status](t, after).GuestServices; is != was || is.PID == 0 {
		t.Errorf("the first one's guest-services process was %+v, and is %+v", was, is)
	}
	for _, daemon := range daemons {
		daemon.stop(t)
	}
}

func TestEveryFlagOfTheStockAgentsIsTaken(t *testing.T) {
	flags, directory := unreachableCloud(t, "")
	write(t, filepath.Join(directory, "dhcp_agent.ini"), "[DEFAULT]\ndebug = a file that the stock agent would not read\n")
	output, _ := asStock(t, "dhcp", "check "+strings.TrimPrefix(flags, "--role=l3,dhcp,metadata")+" --config-dir "+t.TempDir()+
		" -d --debug --nodebug --log-config-append /missing/logging.conf --log-config /missing/logging.conf --log_config /missing/logging.conf"+
		" --log-date-format %c --log-dir /tmp --logdir /tmp --log-file a --logfile a --syslog-log-facility LOG_LOCAL0 --use-json --nouse-json"+
		" --use-journal --nouse-journal --nouse-syslog --use-syslog --watch-log-file --nowatch-log-file --state_path "+directory).CombinedOutput()
	if text := string(output); !containsAll(text, "dhcp_driver", "--use-syslog", "--syslog-log-facility", "/missing/logging.conf") ||
		strings.Contains(text, "agent_mode") || strings.Contains(text, "dhcp_agent.ini") || strings.Contains(text, "--nouse-journal") {
		t.Errorf("check printed:\n%s", output)
	}
}

// silentBroker accepts connections on the port of unreachableCloud, in the box.
func silentBroker(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:5999")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func neutronConf(t *testing.T, statePath, more string) string {
	t.Helper()
	file := write(t, filepath.Join(volume(t), "neutron.conf"), "[DEFAULT]\nstate_path = "+statePath+
		"\ntransport_url = rabbit://127.0.0.1:5999/\n"+more+"\n[ovs]\novsdb_connection = unix:/run/no-ovsdb.sock\novsdb_timeout = 1\n")
	box.Sh(t, "chown %s %s", helmUser, file)
	return " --config-file " + file + " --config-dir " + filepath.Dir(file)
}

func TestHealthChecksSeeTheConnectionWithoutCapabilities(t *testing.T) {
	for _, role := range []string{"l3", "metadata"} {
		t.Run(role, func(t *testing.T) {
			statePath, name := volume(t), "neutron-"+role+"-agent"
			broker := silentBroker(t)
			daemon := runContainer(t, containertest.Container{Volumes: []string{statePath}, Unprivileged: role == "metadata"}, name+neutronConf(t, statePath, ""))
			healthy := func() bool {
				code, _ := daemon.exec("sh", "-c", containertest.HoldsConnection(name, 5999))
				return code == 0
			}
			nettest.Eventually(t, "the check passes", healthy)
			daemon.await(t, name+" status --state-path "+statePath, 1, "broker")
			_ = broker.Close()
			nettest.Eventually(t, "the check fails, and no witness is left", func() bool {
				code, _ := daemon.exec("pgrep", "-x", "sh")
				return code == 1 && !healthy()
			})
		})
	}
}

func TestTheSandboxOfAMetadataRoleWithoutCapabilities(t *testing.T) {
	statePath := volume(t)
	daemon := runContainer(t, containertest.Container{Volumes: []string{statePath}, Unprivileged: true}, "neutron-metadata-agent"+neutronConf(t, statePath, ""))
	nettest.Eventually(t, "the process runs", func() bool { return strings.Contains(read(t, daemon.logPath), "the guest-services process runs") })
	got := box.Sh(t, `grep -hsE '^(Cap(Eff|Prm|Amb)|NoNewPrivs|Seccomp):' %s | awk '{print $2}' | sort -u`, procPath(guestServices(t)[0], "task/*/status"))
	if want := []string{"0000000000000000", "1", "2"}; !slices.Equal(strings.Fields(got), want) {
		t.Errorf("its threads have %q, want %q", got, want)
	}
}

func TestADrainOutlastsAPodsEmptyStatePath(t *testing.T) {
	statePath, hostPath := volume(t), volume(t)
	pod := containertest.Container{Prepare: fmt.Sprintf("mount -t tmpfs tmpfs %[1]s; mkdir %[1]s/openstack-helm; mount --bind %s %[1]s/openstack-helm", statePath, hostPath)}
	line := "neutron-l3-agent" + neutronConf(t, statePath, "metadata_proxy_socket = $state_path/openstack-helm/metadata_proxy")
	first := runContainer(t, pod, line)
	first.await(t, "netagent drain", 0)
	if err := first.stop(t); err != nil {
		t.Fatal(err)
	}
	second := runContainer(t, pod, line)
	nettest.Eventually(t, "the next pod is drained", func() bool { return strings.Contains(read(t, second.logPath), "this host is drained") })
}

func TestCheckNamesEachWrongMount(t *testing.T) {
	buildImage(t)
	statePath := volume(t)
	for prepare, want := range map[string]string{
		"":                                       "ok mounts",
		"mount --make-rprivate /run/netns":       "FAILED /run/netns",
		"mount --make-rslave /run/netns":         "FAILED /run/netns",
		"mount -o remount,bind,ro /run/netns":    "FAILED /run/netns",
		"rmdir /run/netagent":                    "FAILED /run/netagent",
		"mount --bind -o ro /proc/sys /proc/sys": "FAILED /proc/sys",
		"mount -t tmpfs tmpfs " + statePath:      "warning " + statePath,
	} {
		argv := containertest.Container{User: helmUser, Volumes: []string{statePath}, Prepare: prepare, Environment: []string{asProgram}}.
			Run("neutron-dhcp-agent", "check", "--json", "--topology", write(t, filepath.Join(t.TempDir(), "cloud.yaml"), read(t, samplePath)), "--state-path", statePath)
		output, err := exec.Command(argv[0], argv[1:]...).Output()
		var got []string
		for _, r := range decode[[]struct{ Verdict, Kind, Subject string }](t, string(output)) {
			// The box's temporary directory may itself be a tmpfs.
			if r.Kind == "container" && (r.Subject != statePath || strings.HasPrefix(want, "warning")) {
				got = append(got, r.Verdict+" "+r.Subject)
			}
		}
		if !slices.Contains(got, "note PID namespace") || prepare != "" && !slices.Contains(got, want) || (err != nil) != strings.HasPrefix(want, "FAILED") {
			t.Errorf("after %q: %v, with %q, want %q", prepare, err, got, want)
		}
	}
}

func TestInitStopsADaemonThatAScriptLeavesBehind(t *testing.T) {
	statePath := volume(t)
	script := write(t, filepath.Join(volume(t), "start"), "#!/bin/bash\nneutron-l3-agent"+neutronConf(t, statePath, "")+"\nexit\n")
	box.Sh(t, "chmod 755 %s", script)
	daemon := runContainer(t, containertest.Container{Volumes: []string{statePath}}, "netagent init -- "+script)
	daemon.await(t, "netagent status", 1, "broker")
	exit, _ := errors.AsType[*exec.ExitError](daemon.stop(t))
	if exit == nil || exit.ExitCode() != 128+int(unix.SIGTERM) || !strings.Contains(read(t, daemon.logPath), "stopped; forwarding goes on") {
		t.Errorf("it ended with %v", exit)
	}
}
