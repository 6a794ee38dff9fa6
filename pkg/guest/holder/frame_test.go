package holder

import (
	"net/netip"
	"testing"

	"golang.org/x/net/bpf"

	"netagent/pkg/neutron"
)

// The agent's tests show real machines' frames being understood.
func FuzzParse(f *testing.F) {
	filter, err := bpf.NewVM(Filter)
	if err != nil {
		f.Fatal(err)
	}
	for _, address := range []string{"10.0.0.200", "2001:db8::200"} {
		frame := question(neutron.MAC{2, 5: 1}, neutron.MAC{2, 5: 2}, netip.MustParseAddr(address))
		if heard, ok := parse(frame); ok {
			f.Errorf("a question passes for %+v", heard)
		}
		f.Add(frame)
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		heard, ok := parse(frame)
		if !ok {
			return
		}
		passed, err := filter.Run(frame)
		if again, _ := parse(frame[:min(passed, len(frame))]); err != nil || again != heard {
			t.Errorf("the filter passes %d bytes of %+v: %v", passed, heard, err)
		}
	})
}
