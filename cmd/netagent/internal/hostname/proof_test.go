package hostname

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
	"netagent/pkg/state"
)

const portHere neutron.ID = "11111111-1111-4111-8111-111111111111"

// machine is what outlasts a restart of the daemon: one router with one port, and the files.
type machine struct {
	*testing.T
	run, statePath string
	empty          bool
	ports          []neutron.Port
}

func newMachine(t *testing.T) *machine {
	return &machine{T: t, run: t.TempDir(), statePath: t.TempDir()}
}

func (m *machine) store(path, host string) *state.Store {
	store, err := state.Open(path, host, slog.New(slog.DiscardHandler))
	if err != nil {
		m.Fatal(err)
	}
	return store
}

func (m *machine) start(host string) roleGuard {
	proof := NewProof(slog.New(slog.DiscardHandler), func(context.Context, []neutron.MAC) ([]neutron.Port, error) { return m.ports, nil })
	proof.hasNamespaces = func(config.Role) bool { return !m.empty }
	proof.pluggedPorts = func(config.Role) []pluggedPort { return []pluggedPort{{idPrefix: string(portHere[:11])}} }
	proof.Add(host, Records{config.L3, m.store(m.run, host), m.store(m.statePath, host)})
	return roleGuard{proof, config.L3}
}

// report fails the test unless the role may report, and tells whether it may then sync.
func (m *machine) report(guard roleGuard, registration rpc.Registration) bool {
	m.Helper()
	m.wantDoubt(guard, "")
	guard.AwaitReport(m.Context())
	return guard.Reported(registration)
}

func (m *machine) wantDoubt(guard roleGuard, want string) {
	m.Helper()
	settled := false
	select {
	case <-guard.settled:
		settled = true
	default:
	}
	if doubt := guard.Doubt(); !strings.Contains(doubt, want) || (doubt == "") != (want == "") || settled != (want == "") {
		m.Fatalf("the doubt is %q and settled is %v, want %q", doubt, settled, want)
	}
}

func TestANewNameIsDoubtedThroughRestartsUntilConfirmed(t *testing.T) {
	m := newMachine(t)
	guard := m.start("wrong")
	if m.report(guard, rpc.NewAgent) || (roleGuard{guard.Proof, config.Metadata}).Reported(rpc.KnownAgent) {
		t.Error("a role may go on")
	}
	m.wantDoubt(guard, "no l3 agent")
	m.run = t.TempDir() // as in a new container
	m.wantDoubt(m.start("wrong"), "not proven")
	guard = m.start("wrong")
	if err := guard.Confirm(); err != nil || !m.report(guard, rpc.KnownAgent) || guard.Confirm() == nil {
		t.Errorf("after the confirmation: %v", err)
	}
	m.wantDoubt(m.start("wrong"), "")
}

func TestAKnownHostSweepsThoughAllItsPortsHaveMoved(t *testing.T) {
	m := newMachine(t)
	m.ports = []neutron.Port{{ID: portHere, BindingHost: "elsewhere"}}
	m.report(m.start("wrong"), rpc.NewAgent)
	if !m.report(m.start("right"), rpc.KnownAgent) {
		t.Error("the corrected name is not trusted")
	}
	guard := m.start("right")
	m.report(guard, rpc.Unanswered)
	if !m.report(guard, rpc.KnownAgent) {
		t.Error("an outage raised a doubt")
	}
	m.statePath = t.TempDir() // the file that was missed may have set that too
	m.wantDoubt(m.start("wrong"), `last ran here as "right"`)
}

func TestAnEmptyHostTakesAnyName(t *testing.T) {
	m := newMachine(t)
	m.empty = true
	if !m.report(m.start("first"), rpc.NewAgent) || !m.report(m.start("second"), rpc.NewAgent) {
		t.Error("a name is not trusted")
	}
}

func TestALostFirstAnswerIsNoProof(t *testing.T) {
	m := newMachine(t)
	m.start("crashed").AwaitReport(t.Context())
	m.wantDoubt(m.start("crashed"), "not proven")
	guard := m.start("slow")
	m.report(guard, rpc.NotDelivered)
	m.report(guard, rpc.Unanswered)
	m.wantDoubt(guard, "was lost")
}

func TestOnlyPortsThatAreHereProveAName(t *testing.T) {
	m := newMachine(t)
	if err := state.Save(m.store(m.statePath, "former"), savedKinds[config.L3], portHere, struct{}{}); err != nil {
		t.Fatal(err)
	}
	guard := m.start("now")
	ours, twin := neutron.Port{ID: portHere, BindingHost: "now"}, neutron.Port{ID: "2", BindingHost: "now"}
	for _, m.ports = range [][]neutron.Port{nil, {twin}, {{ID: portHere}}, {ours, {ID: portHere, BindingHost: "former"}}} {
		guard.checkPortBindings(t.Context())
		m.wantDoubt(guard, `last ran here as "former"`)
	}
	m.ports = []neutron.Port{ours}
	guard.checkPortBindings(t.Context())
	m.wantDoubt(guard, "")
	m.wantDoubt(m.start("now"), "")
}

func TestOneConfirmationCoversTheFirstReportUnderANewName(t *testing.T) {
	m := newMachine(t)
	m.report(m.start("former"), rpc.KnownAgent)
	if err := m.start("renamed").Confirm(); err != nil {
		t.Fatal(err)
	}
	guard := m.start("renamed")
	m.report(guard, rpc.Unanswered)
	if !m.report(guard, rpc.NewAgent) {
		t.Errorf("after the confirmation: %s", guard.Doubt())
	}
	if m.report(m.start("renamed"), rpc.NewAgent) {
		t.Error("the confirmation outlasts the agent that it was for")
	}
}

func TestRolesWithNothingHereReportOnlyUnderAProvenName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t)
		routers := m.start("untried")
		routers.hasNamespaces = func(role config.Role) bool { return role == config.L3 }
		routers.Add("untried", Records{config.DHCP, m.store(m.run, "untried"), m.store(m.statePath, "untried")})
		var reports atomic.Int32
		for _, role := range []config.Role{config.DHCP, config.Metadata} {
			go func() {
				roleGuard{routers.Proof, role}.AwaitReport(t.Context())
				reports.Add(1)
			}()
		}
		expect := func(when string, want int32) {
			synctest.Wait()
			if reports.Load() != want {
				t.Errorf("%s, %d other roles have reported, want %d", when, reports.Load(), want)
			}
		}
		expect("before the server's answer", 0)
		m.report(routers, rpc.NewAgent)
		expect("in doubt", 0)
		if err := routers.Confirm(); err != nil {
			t.Fatal(err)
		}
		expect("after the confirmation", 2)
	})
}

func TestARecordThatCouldNotBeWrittenIsWrittenLater(t *testing.T) {
	m := newMachine(t)
	obstacle := filepath.Join(m.statePath, "netagent")
	if err := os.WriteFile(obstacle, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	guard := m.start("right")
	m.report(guard, rpc.KnownAgent)
	if err := os.Remove(obstacle); err != nil {
		t.Fatal(err)
	}
	m.report(guard, rpc.KnownAgent)
	m.run = t.TempDir()
	m.wantDoubt(m.start("wrong"), `last ran here as "right"`)
}
