//go:build e2e

// Package systemd moves a host between the stock agents' units and netagent's, with Debian's systemd, units and dpkg.
package systemd

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"netagent/test/internal/kit"
)

// emulated runs all in the virtual machine. To spare the emulator, the stock agents' units then run a program
// that only has their name and arguments.
var emulated = os.Getenv("LAB_DATAPATH") == "kernel"

const native = "OS_DEFAULT__DHCP_DRIVER=native"

func TestMain(m *testing.M) {
	kit.Main(m, kit.Lab{Suite: "trixie", Datapath: os.Getenv("LAB_DATAPATH")})
}

func sorted(words string) string {
	return strings.Join(slices.Sorted(strings.FieldsSeq(words)), " ")
}

func mustSay(t *testing.T, text, want string) {
	t.Helper()
	if !strings.Contains(text, want) {
		t.Fatalf("want %q in:\n%s", want, text)
	}
}

// site is the machine with its tenant. The steps build on each other.
type site struct {
	*machine
	// owner is the test that the tenant lasts for.
	owner  *testing.T
	tenant *kit.Tenant
}

func TestUnits(t *testing.T) {
	if os.Getenv("NETAGENT_PACKAGES") == "" {
		t.Fatal("NETAGENT_PACKAGES must name the packages: run `make real-systemd`")
	}
	s := &site{machine: &machine{Host: kit.Hosts()[0]}, owner: t}
	s.boot(t)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(s.try("journalctl --output=short-monotonic --lines=80; tail -n 5 /var/log/neutron/* || :"))
		}
		s.powerOff(t)
	})
	kit.Nova(t)
	s.startStock(t)
	for _, step := range []struct {
		name string
		run  func(*testing.T)
		// emulate is false where the virtual machine would only add minutes.
		emulate bool
	}{
		{"an install changes nothing", s.firstInstall, true},
		{"a bad setting stops nothing", s.refused("OS_DEFAULT__DEBUG=maybe", "must be true or false"), false},
		{"nor a bad login", s.refused("OS_DEFAULT__TRANSPORT_URL=rabbit://no:body@198.51.100.1/", "reaching neutron-server"), true},
		{"nor another host name", s.refused("OS_DEFAULT__HOST=elsewhere", "host differs"), false},
		{"nor a bad address", s.refused("OS_DEFAULT__METRICS_ADDRESS=192.0.2.1:9698", "cannot assign requested address"), false},
		{"a failed start brings the stock agents back", s.failedStart, true},
		{"one role", s.oneRole, false},
		{"switch", s.switchOver, true},
		{"a later crash is a restart", s.crash, false},
		{"a refused upgrade", s.refusedUpgrade, false},
		{"upgrade", s.upgrade, true},
		{"hand-back", s.handBack, true},
		{"reboot", s.reboot, true},
		{"removal", s.removal, false},
		{"rpm", s.rpm, false},
		{"upgrade from the release", s.upgradeFromRelease, false},
	} {
		if (step.emulate || !emulated) && !t.Run(step.name, step.run) {
			return
		}
	}
}

func (s *site) startStock(t *testing.T) {
	if emulated {
		s.run(t, `for agent in `+stock+`; do
			printf '#!/bin/bash\nexec -a "%s ($0 $*)" sleep infinity\n' $agent >/usr/bin/$agent; done`)
	}
	since := time.Now()
	s.run(t, "systemctl start "+stock)
	if !emulated {
		s.AwaitAgents(t, kit.Stock, since)
		s.tenant = kit.NewTenant(t, kit.RouterKind{}, s.Host, "10.50.0.0/24")
	}
}

// awaitStockAtWork proves that the stock agents have the ports, and act on news.
func (s *site) awaitStockAtWork(t *testing.T) {
	t.Helper()
	s.awaitAgents(t, stock)
	s.AwaitGuestServices(t, 0)
	if !emulated {
		s.tenant.Grow(t).AwaitIdentified(t)
	}
}

func (s *site) awaitSynced(t *testing.T) {
	t.Helper()
	kit.Await(t, "the trial is over", func() error {
		return kit.Expect(s.run(t, "readlink /run/netagent/unit/synced || :"), s.property(t, "InvocationID", "netagent"))
	})
}

func (s *site) firstInstall(t *testing.T) {
	before := s.property(t, "MainPID", stock)
	s.install(t, ".")
	s.awaitAgents(t, stock)
	kit.Check(t, kit.Expect(s.property(t, "MainPID", stock), before))
	kit.Check(t, kit.Expect(s.property(t, "KillMode", stock), "process process control-group"))
}

func (s *site) refused(setting, cause string) func(*testing.T) {
	return func(t *testing.T) {
		before := s.property(t, "MainPID", stock)
		s.setDefaults(t, setting)
		said, err := s.try("systemctl start netagent")
		if err == nil {
			t.Fatalf("netagent starts with %s", setting)
		}
		mustSay(t, said, "journalctl")
		s.awaitAgents(t, stock)
		mustSay(t, s.journal(t), cause)
		kit.Check(t, kit.Expect(s.property(t, "MainPID", stock), before))
	}
}

// The broker is lost between the check and the sync. The stock agents are not enabled, and come back all the same.
func (s *site) failedStart(t *testing.T) {
	const rule = "OUTPUT -p tcp --syn --dport 5672 -j REJECT"
	s.setDefaults(t)
	s.run(t, `systemd-run --unit=cut --remain-after-exit --property=PartOf=`+l3+`.service --property=After=`+l3+`.service \
			--property=ExecStop='/usr/sbin/iptables -A `+rule+`' true
		systemctl start netagent`)
	s.awaitAgents(t, "netagent")
	s.run(t, "systemctl kill --kill-whom=main --signal=KILL netagent; iptables -D "+rule)
	s.awaitStockAtWork(t)
	mustSay(t, s.journal(t), "leaves the host to "+l3)
	s.run(t, "systemctl enable "+stock)
}

func (s *site) oneRole(t *testing.T) {
	others := s.property(t, "MainPID", dhcp+" "+metadata)
	s.setDefaults(t, "NETAGENT_FLAGS=--role=l3")
	s.run(t, "systemctl start netagent")
	s.awaitSynced(t)
	kit.Check(t, kit.Expect(s.property(t, "MainPID", dhcp+" "+metadata), others))

	daemon, guests := s.property(t, "MainPID", "netagent"), s.AwaitGuestServices(t, 1)[0]
	s.run(t, "systemctl restart "+dhcp)
	s.awaitAgents(t, "netagent "+dhcp+" "+metadata)
	kit.Check(t, kit.Expect(s.property(t, "MainPID", "netagent"), daemon))
	kit.Check(t, kit.Expect(s.AwaitGuestServices(t, 1)[0], guests))
}

func (s *site) switchOver(t *testing.T) {
	if !emulated {
		pings := kit.Outside.Watch(t, s.tenant.Floating.Address)
		defer pings.NoneLost(t, "the switch")
	}
	s.setDefaults(t, native)
	s.run(t, "systemctl restart netagent")
	s.awaitAgents(t, "netagent")
	s.awaitSynced(t)
	if emulated {
		s.tenant = kit.NewTenant(s.owner, kit.RouterKind{}, s.Host, "10.50.0.0/24")
		s.tenant.Guest.AwaitIdentified(t)
	} else {
		s.tenant.Grow(t).AwaitIdentified(t)
	}
}

func (s *site) crash(t *testing.T) {
	s.run(t, "systemctl kill --kill-whom=main --signal=KILL netagent")
	kit.Await(t, "systemd restarts netagent", func() error { return kit.Expect(s.property(t, "NRestarts", "netagent"), "1") })
	s.awaitAgents(t, "netagent")
	s.awaitSynced(t)
}

func (s *site) refusedUpgrade(t *testing.T) {
	daemon := s.property(t, "MainPID", "netagent")
	s.setDefaults(t, native, "OS_DEFAULT__DEBUG=maybe")
	mustSay(t, s.install(t, "next"), "the former version keeps running")
	kit.Check(t, kit.Expect(s.property(t, "MainPID", "netagent"), daemon))
	s.setDefaults(t, native)
}

func (s *site) upgrade(t *testing.T) {
	guests := s.AwaitGuestServices(t, 1)[0]
	asking, stop := context.WithCancel(t.Context())
	defer stop()
	unanswered := make(chan error, 1)
	go func() {
		var err error
		for err == nil && asking.Err() == nil {
			err = s.tenant.Guest.Renews(s.tenant.Guest.Resolver().Addr())
			time.Sleep(20 * time.Millisecond)
		}
		unanswered <- err
	}()
	s.install(t, "next")
	s.awaitSynced(t)
	if s.AwaitGuestServices(t, 1)[0] == guests {
		t.Error("the former guest-services process still serves")
	}
	stop()
	kit.Check(t, <-unanswered)
	s.expectVersion(t, debVersion)
}

const debVersion = "dpkg-query --show --showformat='${Version}' netagent"

// expectVersion fails unless netagent alone runs, in the version that a command prints.
func (s *site) expectVersion(t *testing.T, command string) {
	t.Helper()
	s.awaitAgents(t, "netagent")
	status, err := s.Control().Status(t.Context())
	kit.Check(t, err)
	kit.Check(t, kit.Expect(status.Version, s.run(t, command)))
}

func (s *site) handBack(t *testing.T) {
	if !emulated {
		pings := kit.Outside.Watch(t, s.tenant.Floating.Address)
		defer pings.NoneLost(t, "the hand-back")
	}
	// Only `netagent release` can have ended the process so early.
	s.run(t, "systemctl start "+dhcp)
	kit.Check(t, kit.Expect(len(s.GuestServices(t)), 0))
	s.awaitStockAtWork(t)
	kit.Check(t, kit.Expect(s.property(t, "Result", "netagent"), "success"))
}

// All four units are enabled.
func (s *site) reboot(t *testing.T) {
	s.run(t, "systemctl enable netagent")
	s.setDefaults(t, "OS_DEFAULT__DEBUG=maybe")
	s.powerOff(t)
	s.boot(t)
	s.awaitAgents(t, stock)

	s.setDefaults(t, native)
	s.powerOff(t)
	s.boot(t)
	s.awaitAgents(t, "netagent")
	kit.Check(t, kit.Expect(s.property(t, "ExecMainStartTimestampMonotonic", stock), "0 0 0"))
	s.awaitSynced(t)
	s.tenant.Guest.AwaitLease(t)
}

func (s *site) removal(t *testing.T) {
	s.run(t, "dpkg --purge --no-triggers netagent")
	s.awaitAgents(t, stock)
	s.AwaitGuestServices(t, 0)
	kit.Check(t, kit.Expect(s.run(t, "find /etc /usr/lib -maxdepth 4 -name 'netagent*'"), ""))
}

func (s *site) rpm(t *testing.T) {
	upgrade := "rpm --upgrade --nodeps " + os.Getenv("NETAGENT_PACKAGES")
	s.run(t, upgrade+"/netagent-*.x86_64.rpm")
	s.awaitAgents(t, stock)
	s.run(t, "systemctl start netagent")
	s.run(t, upgrade+"/next/netagent-*.x86_64.rpm")
	s.expectVersion(t, "rpm --query --queryformat '%{VERSION}' netagent")
	s.run(t, "rpm --erase netagent")
	s.awaitAgents(t, stock)
}

func (s *site) upgradeFromRelease(t *testing.T) {
	s.install(t, "released")
	s.run(t, "systemctl daemon-reload; systemctl start netagent")
	s.tenant.Guest.AwaitLease(t)
	s.install(t, ".")
	s.expectVersion(t, debVersion)
	s.awaitSynced(t)
	s.tenant.Guest.AwaitLease(t)

	// After a refused upgrade, the released daemon runs under the new unit, and must hand back all the same.
	s.install(t, "released")
	s.run(t, "systemctl restart netagent")
	s.setDefaults(t, "OS_DEFAULT__DEBUG=maybe")
	mustSay(t, s.install(t, "."), "the former version keeps running")
	s.run(t, "rm -r /run/netagent/unit; systemctl start "+metadata)
	s.awaitStockAtWork(t)
}
