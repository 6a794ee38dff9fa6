package alloc

import (
	"log/slog"
	"net/netip"
	"os"
	"testing"

	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const (
	first  neutron.ID = "aaaaaaaa-0000-4000-8000-000000000000"
	second neutron.ID = "bbbbbbbb-0000-4000-8000-000000000000"
	third  neutron.ID = "cccccccc-0000-4000-8000-000000000000"
)

func poolWith(t testing.TB, text string) *Pool[neutron.ID, netip.Prefix] {
	store, err := state.Open(t.TempDir(), "here", slog.Default())
	if err != nil {
		t.Fatal(err)
	}
	pool := LinkSubnets(store)
	if err := os.WriteFile(pool.path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return pool
}

func TestTheKernelComesFirstThenTheFileThenANewValue(t *testing.T) {
	pool := poolWith(t, "\ufeffAAAAAAAA-0000-4000-8000-000000000000, 169.254.64.0/31 \r\n\r\nnonsense\r\n"+string(second)+",169.254.70.2/31\r\n")
	for id, inUse := range map[neutron.ID]netip.Prefix{first: {}, second: netip.MustParsePrefix("169.254.99.4/31"), third: {}} {
		if _, err := pool.Get(id, inUse); err != nil {
			t.Fatal(err)
		}
	}
	want := string(first) + ",169.254.64.0/31\n" + string(second) + ",169.254.99.4/31\n"
	for _, step := range []struct {
		keepThird bool
		want      string
	}{{true, want + string(third) + ",169.254.64.2/31\n"}, {false, want}} {
		pool.Keep(func(id neutron.ID) bool { return id != third || step.keepThird })
		if err := pool.Save(); err != nil {
			t.Fatal(err)
		}
		if got, _ := os.ReadFile(pool.path); string(got) != step.want {
			t.Errorf("the file holds\n%swant\n%s", got, step.want)
		}
	}
}

func FuzzNoFileGivesTwoRoutersOneSubnet(f *testing.F) {
	f.Add(string(first) + ",169.254.64.0/31\n" + string(second) + ",169.254.64.1/31\n")
	f.Fuzz(func(t *testing.T, text string) {
		pool := poolWith(t, text)
		a, errA := pool.Get(first, netip.Prefix{})
		b, errB := pool.Get(second, netip.Prefix{})
		if errA != nil || errB != nil || a.Overlaps(b) || a.Bits() != 31 {
			t.Errorf("got %s (%v) and %s (%v)", a, errA, b, errB)
		}
	})
}
