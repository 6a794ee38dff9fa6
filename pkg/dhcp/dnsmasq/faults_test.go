package dnsmasq

import (
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/guest/model"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

var largePorts = flag.Int("ports", 5000, "the size of the large network")

func pidOf(t *testing.T, s *Daemons, instance Instance) int {
	t.Helper()
	pid, err := s.Process(instance.Folder, networkID).Find()
	check(t, err)
	return pid
}

// hurry shortens the waits for a hung dnsmasq, and returns what the supervisor tells of it.
func hurry(s *Daemons) <-chan string {
	told := make(chan string, 1000)
	s.probeInterval, s.stallTimeout = 50*time.Millisecond, 500*time.Millisecond
	s.Revived = func(_ neutron.ID, changes []spec.Change, err error) { told <- fmt.Sprint(changes, " ", err) }
	return told
}

func next(t *testing.T, told <-chan string) string {
	t.Helper()
	nettest.Eventually(t, "the supervisor tells", func() bool { return len(told) > 0 })
	return <-told
}

func writeConfig(t *testing.T, text string, owner int) string {
	path := filepath.Join(t.TempDir(), "dnsmasq.conf")
	check(t, os.WriteFile(path, []byte(text), 0o644))
	check(t, os.Chown(path, owner, owner))
	return path
}

const hungReport = "[] dnsmasq is hung: it has neither answered nor run for 500ms"

func TestHungDnsmasqIsReplaced(t *testing.T) {
	for name, options := range map[string]string{"with DNS": "", "without DNS": "port=0\n"} {
		t.Run(name, func(t *testing.T) {
			nettest.NeedRoot(t)
			s, instance, guest := newDaemons(t, Settings{ConfigFile: writeConfig(t, options, 0)})
			told := hurry(s)
			serve(t, s, instance)
			lease := func() { guest.Sh(t, "busybox udhcpc -i eth0 -f -q -n -t 30 -T 1 -s /bin/true") }
			lease()
			check(t, syscall.Kill(pidOf(t, s, instance), syscall.SIGSTOP))
			same(t, "the report", next(t, told), hungReport)
			same(t, "the repair", next(t, told), "[add process dnsmasq: it was hung] <nil>")
			lease()
		})
	}
}

func TestHungDnsmasqIsReplacedByAReload(t *testing.T) {
	s, instance, _ := newDaemons(t, Settings{})
	hurry(s)
	s.probeInterval = 1000 * time.Hour
	serve(t, s, instance)
	check(t, syscall.Kill(pidOf(t, s, instance), syscall.SIGSTOP))
	instance.Network = instance.Network.WithoutPort(guestID)
	same(t, "the pass", serve(t, s, instance), "[add process dnsmasq: it was hung]")
}

func TestLoopingProcessCountsAsHung(t *testing.T) {
	loop := nettest.Place("").Start(t, "while :; do :; done")
	err := hangLimits{stall: time.Hour, cpu: 50 * time.Millisecond}.await(t.Context(), loop.Process.Pid, func() bool {
		time.Sleep(10 * time.Millisecond)
		return false
	})
	same(t, "the error", err.Error(), "dnsmasq is hung: it has run for 0s without answering")
}

func TestAdoptedDnsmasqIsNotEndedAndIsRevivedFromThePlan(t *testing.T) {
	s, instance, _ := newDaemons(t, Settings{TXTRecord: "foreign"})
	serve(t, s, instance)
	s.Close()
	s.Settings.TXTRecord = ""
	told := hurry(s)
	check(t, s.Adopt(t.Context(), instance))
	pid := pidOf(t, s, instance)
	check(t, syscall.Kill(pid, syscall.SIGSTOP))
	same(t, "the report", next(t, told), hungReport)
	same(t, "the next report", next(t, told), hungReport)
	same(t, "the pid", pidOf(t, s, instance), pid)

	check(t, syscall.Kill(pid, syscall.SIGKILL))
	nettest.Eventually(t, "another runs", func() bool { now := pidOf(t, s, instance); return now != 0 && now != pid })
	same(t, "the old flag's presence", strings.Contains(nettest.Place("").Sh(t, "cat /proc/%d/cmdline", pidOf(t, s, instance)), "foreign"), false)
}

func TestLargeNetworkOutlastsTheStallTimeout(t *testing.T) {
	s, instance, _ := newDaemons(t, Settings{})
	told := hurry(s)
	s.stallTimeout, s.Settings.LeaseMax = 200*time.Millisecond, 1<<24
	network := neutron.Network{ID: networkID, Subnets: []neutron.Subnet{{ID: subnet4, CIDR: netip.MustParsePrefix("10.0.0.0/16"), EnableDHCP: true}}}
	for i := range *largePorts {
		high, low := byte(i>>8), byte(i)
		network.Ports = append(network.Ports, neutron.Port{
			ID: neutron.ID(fmt.Sprintf("%08x-0000-4000-8000-000000000000", i)), MAC: neutron.MAC{0xfa, 0x16, 0x3e, 1, high, low},
			FixedIPs: []neutron.FixedIP{{SubnetID: subnet4, Address: netip.AddrFrom4([4]byte{10, 0, high + 1, low})}},
		})
	}
	instance.Network = model.New(network, neutron.Port{}, model.Settings{Domain: "example.test", LeaseDuration: 24 * time.Hour})
	same(t, "the start", serve(t, s, instance), "[add process dnsmasq: it did not run]")
	instance.Network = instance.Network.WithPort(guestPort())
	same(t, "the reload", serve(t, s, instance), "[]")
	same(t, "the reports of a hang", len(told), 0)
	state, err := statOf(pidOf(t, s, instance))
	check(t, err)
	t.Log("dnsmasq's processor time:", state.CPUTime())
}

func TestUnreadableFilesAreBlamedOnlyOnADnsmasqThatAnswers(t *testing.T) {
	s, instance, _ := newDaemons(t, Settings{})
	s.stallTimeout = 2 * time.Second
	serve(t, s, instance)
	pid := pidOf(t, s, instance)
	check(t, os.Chmod(instance.Folder, 0o700))
	instance.Network = instance.Network.WithoutPort(guestID)
	_, err := s.Serve(t.Context(), instance)
	same(t, "the error", fmt.Sprint(err),
		"dnsmasq answers, but has not read "+instance.path(optsFile)+": the user that it runs as must be able to")
	same(t, "the pid", pidOf(t, s, instance), pid)
}

func refusal(configFile string) error {
	_, err := CheckConfigFile(configFile)
	return err
}

func TestOnlyRootsConfigFileNamesALogFile(t *testing.T) {
	for name, owner := range map[string]int{"root": 0, "another user": 4321} {
		t.Run(name, func(t *testing.T) {
			nettest.NeedRoot(t)
			log := filepath.Join(t.TempDir(), "log")
			config := writeConfig(t, "log-async\ndhcp-lease-max=99\nlog-facility="+log+"\n", owner)
			warnings, err := CheckConfigFile(config)
			check(t, err)
			same(t, "the warning's presence", len(warnings) > 0, owner != 0)
			s, instance, _ := newDaemons(t, Settings{ConfigFile: config})
			serve(t, s, instance)
			_, err = os.Stat(log)
			same(t, "the log file's presence", err == nil, owner == 0)

			warnings, err = CheckConfigFile(writeConfig(t, "log-facility = local0 # ours\n", owner))
			check(t, err)
			same(t, "the warnings for a facility of syslog", len(warnings), 0)
		})
	}
}

func TestPipeAsConfigFileHoldsNoWorker(t *testing.T) {
	nettest.NeedRoot(t)
	pipe := filepath.Join(t.TempDir(), "pipe")
	check(t, syscall.Mkfifo(pipe, 0o644))
	check(t, os.Chown(pipe, 4321, 4321))
	s, instance, _ := newDaemons(t, Settings{ConfigFile: pipe})
	_, err := s.Serve(t.Context(), instance)
	same(t, "the error", fmt.Sprint(err), "dnsmasq_config_file: "+pipe+" is not a regular file")
}

func TestAnotherUsersConfigFileRunsNothing(t *testing.T) {
	nettest.NeedRoot(t)
	const user = 4321
	for _, text := range []string{
		"dhcp-script=/bin/true", ` "dhcp-"script = /bin/true`, "conf-file=/x", "conf-dir=/x", "conf-script=/bin/true", "dhcp-luascript=/x",
		strings.Repeat(" ", 2000) + "dhcp-script=/bin/true", "pid-file=/x", "dumpfile=/x", "dhcp-leasefile=/x", "dhcp-lease = /x",
	} {
		same(t, "the refusal of "+text, refusal(writeConfig(t, text, user)) != nil, true)
		check(t, refusal(writeConfig(t, text, 0)))
	}
	roots := writeConfig(t, "dhcp-script=/bin/true", 0)
	link := filepath.Join(t.TempDir(), "link")
	check(t, os.Symlink(roots, link))
	check(t, refusal(link))
	check(t, os.Chown(filepath.Dir(roots), user, user))
	same(t, "the refusal in another's folder", refusal(roots) != nil, true)
	same(t, "the refusal of a link into it", refusal(link) != nil, true)

	config := writeConfig(t, "# dhcp-script=/bin/true\nhost-record=own.example,192.0.2.7\n", user)
	s, instance, _ := newDaemons(t, Settings{ConfigFile: config})
	serve(t, s, instance)
	pid, inside := pidOf(t, s, instance), nettest.Place(instance.Namespace)
	same(t, "the file's own record", inside.Sh(t, "dig +short @127.0.0.1 own.example"), "192.0.2.7")
	same(t, "the file's place on the command line", strings.Contains(inside.Sh(t, "cat /proc/%d/cmdline", pid), config), false)
	same(t, "a second pass", serve(t, s, instance), "[]")

	check(t, os.WriteFile(config, []byte("dhcp-script=/bin/true\n"), 0o644))
	check(t, os.Chtimes(instance.path(pidFile), time.Time{}, time.Now().Add(-time.Hour)))
	_, err := s.Serve(t.Context(), instance)
	same(t, "the refusal at a restart", strings.Contains(fmt.Sprint(err), "acts as root"), true)
	same(t, "the pid", pidOf(t, s, instance), pid)
}

func TestAPortOwnsOnlyItsAddressesOutsideTheDefaultDomain(t *testing.T) {
	s, instance, upstream := newDaemons(t, Settings{DNSServers: []string{"10.0.0.53"}})
	upstream.Sh(t, "ip address add 10.0.0.53/24 dev eth0")
	upstream.Start(t, "exec dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/ "+
		"--txt-record=web.example.test,spf --txt-record=_acme.web.example.test,token --txt-record=db.openstacklocal,leak")
	guest := guestPort()
	guest.FixedIPs = []neutron.FixedIP{fixedIP(subnet4, "10.0.0.10"), fixedIP(subnet4, "10.0.0.11"), fixedIP(subnet4, "10.0.0.12")}
	for i, name := range []string{"web.example.test", "db.openstacklocal", "mail.example.test"} {
		hostname, _, _ := strings.Cut(name, ".")
		guest.DNSAssignments = append(guest.DNSAssignments, neutron.DNSAssignment{Address: guest.FixedIPs[i].Address, Hostname: hostname, FQDN: name})
	}
	instance.Network = sampleNetwork(guest)
	serve(t, s, instance)
	dig := func(question string) string {
		output, _ := upstream.Try("dig +time=5 @10.0.0.2 %s", question)
		return output
	}
	nettest.Eventually(t, "a name below a port's resolves", func() bool { return dig("+short _acme.web.example.test TXT") == `"token"` })
	same(t, "the address", dig("+short web.example.test"), "10.0.0.10")
	same(t, "another type", dig("+short web.example.test TXT"), `"spf"`)
	same(t, "NODATA for a name that upstream denies", strings.Contains(dig("mail.example.test MX"), "status: NOERROR"), true)
	same(t, "another type in the default domain", dig("+short db.openstacklocal TXT"), "")
}
