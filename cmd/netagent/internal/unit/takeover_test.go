package unit

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"netagent/cmd/netagent/internal/config"
)

// What `systemctl show` prints for each kind of unit. test/real/systemd has the same cases with systemd itself.
const (
	running = "LoadState=loaded\nActiveState=active\nUnitFileState=disabled\nJob=\n"
	booting = "LoadState=loaded\nActiveState=inactive\nUnitFileState=enabled\nJob=87\n"
	enabled = "LoadState=loaded\nActiveState=inactive\nUnitFileState=enabled\nJob=\n"
	stopped = "LoadState=loaded\nActiveState=failed\nUnitFileState=disabled\nJob=\n"
	absent  = "LoadState=not-found\nActiveState=inactive\nUnitFileState=\nJob=\n"
)

// manager stands in for systemctl, and notes its orders.
type manager struct {
	*testing.T
	Record
	folder string
}

func newManager(t *testing.T) manager {
	m := manager{t, Record(filepath.Join(t.TempDir(), "unit")), t.TempDir()}
	m.put("systemctl", "#!/bin/sh\ncd ${0%/*}\nif [ $1 = show ]; then cat $3; else echo \"$*\" >>orders; fi\n")
	m.put(name, running)
	t.Setenv("PATH", m.folder+":"+os.Getenv("PATH"))
	t.Setenv("INVOCATION_ID", "first")
	return m
}

func (m manager) must(err error) {
	m.Helper()
	if err != nil {
		m.Fatal(err)
	}
}

func (m manager) put(file, text string) {
	m.must(os.WriteFile(filepath.Join(m.folder, file), []byte(text), 0o700))
}

func (m manager) setStock(states ...string) {
	for i, role := range config.Roles {
		m.put(stockUnit(role), states[i])
	}
}

func (m manager) expectOrders(want string) {
	m.Helper()
	orders, _ := os.ReadFile(filepath.Join(m.folder, "orders"))
	short := strings.NewReplacer("neutron-", "", "-agent.service", "", ".service", "", " --no-block", "", "\n", "; ")
	if got := short.Replace(strings.TrimSpace(string(orders))); got != want {
		m.Fatalf("systemctl was told %q, want %q", got, want)
	}
	m.put("orders", "")
}

func (m manager) takeOver(roles ...config.Role) *Takeover {
	takeover, err := m.BeginTakeover(m.Context(), roles)
	m.must(err)
	m.expectOrders("")
	m.must(takeover.StopStock(m.Context()))
	return takeover
}

func (m manager) end(result, status string) {
	m.Setenv("SERVICE_RESULT", result)
	m.Setenv("EXIT_STATUS", status)
	_, err := m.FallBack(m.Context())
	m.must(err)
}

func TestOnlyTheRolesUnitsStopAndComeBack(t *testing.T) {
	m := newManager(t)
	m.setStock(running+"NeedDaemonReload=yes\n", running, absent)
	if takeover := m.takeOver(config.L3, config.Metadata); !takeover.Running || !takeover.OnTrial() {
		t.Errorf("the takeover is %+v", takeover)
	}
	m.expectOrders("daemon-reload; stop l3")

	// A restart does not end the trial.
	m.setStock(stopped, running, absent)
	m.end("success", "0")
	m.takeOver(config.L3, config.Metadata)
	m.expectOrders("")
	m.end("signal", "KILL")
	m.expectOrders("stop netagent; start l3")
}

func TestABootCancelsTheStockUnitsWithoutACheck(t *testing.T) {
	m := newManager(t)
	m.setStock(booting, booting, stopped)
	if m.takeOver(config.Roles...).Running {
		t.Error("units that wait for their start count as running")
	}
	m.expectOrders("stop l3 dhcp")
}

func TestAfterASyncOnlyAFailedStartBringsBackTheStockUnits(t *testing.T) {
	m := newManager(t)
	m.setStock(running, running, running)
	m.must(m.takeOver(config.L3, config.DHCP).Synced())
	m.expectOrders("stop l3 dhcp")
	m.setStock(stopped, enabled, enabled)
	m.end("watchdog", "ABRT")
	m.expectOrders("")

	t.Setenv("INVOCATION_ID", "second")
	m.end("exit-code", "2")
	m.expectOrders("start l3 dhcp")
}

func TestAFailedStartLeavesNoRoleWithoutAnAgent(t *testing.T) {
	for _, c := range []struct{ l3, status, orders string }{
		{stopped, "2", "start l3 metadata"},
		{stopped, "KILL", "stop netagent; start l3 metadata"},
		{absent, "2", "start metadata"},
		{absent, "KILL", ""},
	} {
		// netagent has had the routers for a while, and now gains a role.
		m := newManager(t)
		m.setStock(c.l3, absent, running)
		m.must(m.takeOver(config.L3).Synced())
		t.Setenv("INVOCATION_ID", "second")
		if got := m.takeOver(config.L3, config.Metadata).OnTrial(); got != (c.l3 != absent) {
			t.Errorf("%+v: on trial is %v", c, got)
		}
		m.expectOrders("stop metadata")
		m.end("signal", c.status)
		m.expectOrders(c.orders)
	}
}

func TestAHandBackNeedsNoRecord(t *testing.T) {
	m := newManager(t)
	m.setStock(stopped, stopped, stopped)
	_, err := m.HandBack(t.Context(), HandBack{Roles: config.Roles, Wait: true, Configured: func() ([]config.Role, error) {
		return []config.Role{config.L3, config.DHCP}, nil
	}})
	m.must(err)
	if orders, _ := os.ReadFile(filepath.Join(m.folder, "orders")); strings.Contains(string(orders), "--no-block") {
		t.Errorf("it does not wait: %s", orders)
	}
	m.expectOrders("stop netagent; start l3 dhcp")
}

func TestAHandBackIsForTheDaemonsRolesAndTakesThemAll(t *testing.T) {
	m := newManager(t)
	m.setStock(stopped, running, stopped)
	m.takeOver(config.L3, config.Metadata)
	for _, step := range []struct {
		role           config.Role
		daemon, orders string
	}{
		{config.DHCP, running, ""},
		{config.L3, stopped, ""},
		{config.Metadata, running, "stop netagent; start l3 metadata"},
	} {
		m.put(name, step.daemon)
		_, err := m.HandBack(t.Context(), HandBack{Roles: []config.Role{step.role}})
		m.must(err)
		m.expectOrders(step.orders)
	}
}
