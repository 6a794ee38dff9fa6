package dhcp

import (
	"bytes"
	"log/slog"
	"os"
	"regexp"
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
	"netagent/pkg/state"
)

// The sample is a file as the first release wrote it for etc/topology.yaml.
func TestTheFirstReleasesFileTakesChangesAndIsLeftInItsFormat(t *testing.T) {
	const id, web = "00000002-0000-4000-8000-000000000000", "42449727-77ca-8b0a-a531-28a437b095cf"
	released, err := os.ReadFile("testdata/saved-by-first-release.json")
	check(t, err)
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	check(t, err)
	released = regexp.MustCompile(`"boot_id":"[^"]*"`).ReplaceAll(released, []byte(`"boot_id":"`+strings.TrimSpace(string(bootID))+`"`))
	files, err := state.Open(t.TempDir(), "localhost", slog.Default())
	check(t, err)
	path := files.Path("netagent", savedNetworks, id+".json")
	check(t, files.WriteFile(path, released, 0o600))

	known, saved := store.New(), state.Load[store.SavedNetwork](files, savedNetworks)[id]
	known.Restore(saved)
	saver := reconcile.NewJournalSaver(files, savedNetworks, slog.Default(), known.Saved, known.Unsaved)
	saver.Loaded(id, &saved)
	save := func() []byte {
		saver.Touch(id)
		saver.Flush()
		text, err := os.ReadFile(path)
		check(t, err)
		return text
	}
	equal(t, "the file after a start", string(save()), string(released))
	added := newPort(saved.Network, "10.0.0.50")
	known.PutPort(&added)
	equal(t, "the file's start after a change", bytes.HasPrefix(save(), released), true)
	equal(t, "the ports after a crash", len(state.Load[store.SavedNetwork](files, savedNetworks)[id].Network.Ports), 5)
	equal(t, "the report of a port", known.Port(id, web).Reported, true)

	known.RemovePort(id, added.ID)
	save()
	saver.Compact()
	equal(t, "the file after an exit", string(save()), string(released))
}

func TestAnAppendedPortIsServedAfterACrash(t *testing.T) {
	r := newRig(t, Native)
	network, gone, _ := r.served()
	path := r.Agent.options.Store.Path("netagent", savedNetworks, string(network.ID)+".json")
	var text []byte
	awaitSaved := func(words string) {
		nettest.Eventually(t, "the file has "+words, func() bool {
			text, _ = os.ReadFile(path)
			return bytes.Contains(text, []byte(words))
		})
	}
	awaitSaved(string(gone.ID))
	added := newPort(network, "10.0.0.51")
	r.removePort(gone)
	r.putPort(added)
	awaitSaved(`"change":{"id":"` + string(added.ID))
	r.release()
	check(t, os.WriteFile(path, append(text, `{"format":2,"change":{"id":"`...), 0o600))

	r.startAlone()
	newGuest(t, added).boot("10.0.0.51")
	equal(t, "the port that went", r.store.Port(network.ID, gone.ID).Port, (*neutron.Port)(nil))
}

func TestDnsmasqNeedsNoApplyForAChangeThatIsNotInItsFiles(t *testing.T) {
	r := newRig(t, Dnsmasq)
	network, p, g := r.served()
	release := r.loop.Hold(network.ID)
	p.BindingHost = "compute2"
	r.putPort(p)

	p.FixedIPs = newPort(network, "10.0.0.51").FixedIPs
	p.RevisionNumber = 100
	r.Notify(neutron.PortChanged{Port: p})
	equal(t, "the new address's service before a reload", r.store.Port(network.ID, p.ID).Served, false)
	release()
	g.boot("10.0.0.51")
}
