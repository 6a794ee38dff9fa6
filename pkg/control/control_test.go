package control

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"netagent/pkg/inspect"
)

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
