package holder

import (
	"fmt"
	"net/netip"
	"os"
	"testing"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor/listen/listentest"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

// socketFilter reads back the filter that a watcher's socket comes with.
func socketFilter(t testing.TB) []bpf.Instruction {
	// The fuzzer's workers share the names of namespaces.
	place := nettest.Place(fmt.Sprint("filter", os.Getpid()))
	nettest.Place("").Sh(t, "ip netns add %s", place)
	defer nettest.Place("").Sh(t, "ip netns delete %s", place)
	bound := listentest.Open(t, guest.Holders, place, "lo")[0]
	defer socket.Close(bound)
	var program [64]bpf.RawInstruction
	length := uint32(len(program))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(bound.FD), unix.SOL_SOCKET, unix.SO_GET_FILTER,
		uintptr(unsafe.Pointer(&program)), uintptr(unsafe.Pointer(&length)), 0)
	if errno != 0 {
		t.Fatal(errno)
	}
	instructions, _ := bpf.Disassemble(program[:length])
	return instructions
}

// The agent's tests show real machines' frames being understood.
func FuzzParse(f *testing.F) {
	filter, err := bpf.NewVM(socketFilter(f))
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
