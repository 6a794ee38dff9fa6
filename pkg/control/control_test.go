package control

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func TestParseSubject(t *testing.T) {
	mac := inspect.Subject{MAC: neutron.MAC{0xfa, 0x16, 0x3e, 0, 0, 1}}
	for text, want := range map[string]inspect.Subject{
		" 10.0.0.5 ":        {Address: netip.MustParseAddr("10.0.0.5")},
		"::ffff:10.0.0.5":   {Address: netip.MustParseAddr("10.0.0.5")},
		"FE80::1%eth0":      {Address: netip.MustParseAddr("fe80::1")},
		"FA:16:3E:00:00:01": mac,
		"fa-16-3e-00-00-01": mac,
		"fa16.3e00.0001":    mac,
		"FA163E00-00":       {Port: "fa163e00-00"},
		"10.0.0.256":        {},
		"fa:16:3e":          {},
		"web":               {},
		"":                  {},
	} {
		if got, err := ParseSubject(text); got != want || (err != nil) != (want == inspect.Subject{}) {
			t.Errorf("%q gives %v, %v; want %v", text, got, err, want)
		}
	}
}

func TestOneFailingRouterIsAProblemButLeavesTheHostReady(t *testing.T) {
	status := Status{Broker: &Broker{Connected: true}, Roles: []inspect.RoleStatus{
		{Role: "l3", Sync: inspect.Sync{Ready: true, Running: true}, Resources: []inspect.Resource{{State: inspect.Failing}, {State: inspect.OK}}},
	}}
	if diff := cmp.Diff([]string{"l3: 1 of 2 failing"}, status.Problems()); diff != "" || status.Unready() != nil {
		t.Error(diff, status.Unready())
	}
	status.Broker.ServerError = "no reply"
	status.Roles[0].Sync = inspect.Sync{Running: true, Done: 3, Total: 9}
	want := []string{"neutron-server does not accept state reports: no reply", "l3: first sync at 3 of 9"}
	if diff := cmp.Diff(want, status.Unready()); diff != "" {
		t.Error(diff)
	}
}

// routers is a role that has only IDs.
type routers struct {
	inspect.Role
	ids []neutron.ID
}

// routersDaemon has each router in two roles.
type routersDaemon struct {
	Daemon
	role routers
}

func (d routersDaemon) Roles() []inspect.Role { return []inspect.Role{d.role, d.role} }

func (r routers) Status() (status inspect.RoleStatus) {
	for _, id := range r.ids {
		status.Resources = append(status.Resources, inspect.Resource{Kind: "router", ID: id})
	}
	return status
}

func (r routers) Show(_ context.Context, id neutron.ID) (inspect.Detail, bool) {
	return inspect.Detail{Resource: inspect.Resource{ID: id}, Interfaces: make([]inspect.Interface, 1)}, true
}

func TestShowNeedsAPrefixThatFitsOneResource(t *testing.T) {
	daemon := routersDaemon{role: routers{ids: []neutron.ID{"ab1", "ab2"}}}
	if detail, err := show(t.Context(), daemon, "router", "AB2"); err != nil || detail.ID != "ab2" || len(detail.Interfaces) != 2 {
		t.Errorf("AB2 gives %v, %v", detail.ID, err)
	}
	if _, err := show(t.Context(), daemon, "router", "ab"); err == nil || !strings.Contains(err.Error(), "fits 2 routers") {
		t.Errorf("ab gives %v", err)
	}
	if _, err := show(t.Context(), daemon, "network", "ab1"); !errors.Is(err, ErrNotFound) {
		t.Errorf("a router's ID as a network's gives %v", err)
	}
}

func TestListenIsPrivateAndTakesNothingThatIsAnothers(t *testing.T) {
	t.Chdir(t.TempDir())
	listener, err := Listen("socket")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if info, err := os.Stat("socket"); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the socket is %v, %v", info, err)
	}
	if err := os.WriteFile("file", nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, taken := range []string{"socket", "file"} {
		if _, err := Listen(taken); err == nil {
			t.Errorf("Listen has replaced a live %s", taken)
		}
	}
	if _, err := Listen(filepath.Join(strings.Repeat("x", 100), "control.sock")); err == nil || !strings.Contains(err.Error(), "at most 107 bytes") {
		t.Errorf("a long path gives %v", err)
	}
}
