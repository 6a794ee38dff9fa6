package stock

import (
	"fmt"
	"log/slog"
	"os"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

func TestMain(m *testing.M) { nettest.Main(m) }

const router = neutron.ID("4295fa98-c21c-4aa2-9971-178213138ae0")

func TestChildrenEndWithoutWithdrawingWhatTheyAnnounced(t *testing.T) {
	place := nettest.NewPlace(t)
	store, err := state.Open(t.TempDir(), "host", slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	c := Children{Store: store, ExternalPIDs: store.Path("pids"), RAConfs: store.Path("ra"), PDConfs: store.Path("pd")}
	// Each stand-in leaves a file if it is given the chance to say goodbye.
	for program, pidFile := range map[string]string{
		"haproxy": "pids/$1.pid.haproxy", "radvd": "pids/$1.pid.radvd", "dibbler-client": "pd/$1:subnet/client.pid",
	} {
		script := fmt.Sprintf("trap 'touch %s.bye; exit' TERM; mkdir -p $(dirname %[2]s); echo $$ >%[2]s; while sleep 0.1; do :; done", program, pidFile)
		if err := store.WriteFile(store.Path(program), []byte(script), 0o644); err != nil {
			t.Fatal(err)
		}
		place.Start(t, "cd %s; exec sh %s %s", store.Path(), program, router)
	}
	nettest.Eventually(t, "all three run", func() bool {
		running := 0
		for _, l := range c.ofRouter(router) {
			if runs, _ := l.Running(); runs {
				running++
			}
		}
		return running == 3
	})
	if !c.Running(router) {
		t.Error("no child counts as running")
	}

	changes, err := c.End(t.Context(), router)
	want := []spec.Change{
		spec.Removed(spec.KindProcess, "haproxy"), spec.Removed(spec.KindProcess, "radvd"), spec.Removed(spec.KindProcess, "dibbler"),
	}
	if err != nil || fmt.Sprint(changes) != fmt.Sprint(want) || c.Running(router) {
		t.Errorf("the changes are %v, with the error %v", changes, err)
	}
	for name, wanted := range map[string]bool{
		"haproxy.bye": true, "radvd.bye": false, "dibbler-client.bye": false, "pd/" + string(router) + ":subnet": false,
	} {
		if _, err := os.Stat(store.Path(name)); (err == nil) != wanted {
			t.Errorf("%s exists: %v", name, !wanted)
		}
	}
}
