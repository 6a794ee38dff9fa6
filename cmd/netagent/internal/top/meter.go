package top

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/sniff"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// maxEntries bounds each of the kernel's tables. Only those in use take memory.
const maxEntries = 1 << 18

var linkLocal = netip.MustParsePrefix("fe80::/64")

// meter has the kernel count by guest, on the devices that face guests. All that it made ends with this process.
type meter struct {
	byGuest, subnets *ebpf.Map
	// programs holds the one that each device's stub calls.
	programs *ebpf.Map
	sockets  []int
	// devices are by their number.
	devices []meteredDevice
}

type meteredDevice struct {
	owner *inspect.Layout
	*inspect.Device
}

// sender is a guest as the wire shows it, by an address or else by a MAC. With neither, it is all that is no known guest's.
type sender struct {
	address netip.Addr
	mac     neutron.MAC
}

// metered is one entry of a reading.
type metered struct {
	device meteredDevice
	guest  sender
}

type meterReading struct {
	at     time.Time
	counts map[metered]counts
}

func newMeter(layouts []inspect.Layout) (_ *meter, err error) {
	m := new(meter)
	defer func() {
		if err != nil {
			m.close()
		}
	}()
	if err := m.load(); err != nil {
		return nil, err
	}
	for i := range layouts {
		for j, device := range layouts[i].Devices {
			if device.Side != inspect.Inside {
				continue
			}
			fd, err := sniff.Open(spec.Namespace(device.Namespace), device.Name, func(fd int) error {
				return m.attach(fd, meteredDevice{&layouts[i], &layouts[i].Devices[j]})
			})
			if err == nil {
				m.sockets = append(m.sockets, fd)
			} else if namespace.IgnoreMissing(err) != nil {
				return nil, err
			}
		}
	}
	return m, nil
}

func (m *meter) load() (err error) {
	// Kernels before 5.11 count the tables against this limit.
	_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY})
	m.byGuest, err = ebpf.NewMap(&ebpf.MapSpec{
		Type: ebpf.Hash, KeySize: uint32(unsafe.Sizeof(key{})), ValueSize: uint32(unsafe.Sizeof(counts{})),
		MaxEntries: maxEntries, Flags: unix.BPF_F_NO_PREALLOC,
	})
	if err != nil {
		return err
	}
	m.subnets, err = ebpf.NewMap(&ebpf.MapSpec{
		Type: ebpf.LPMTrie, KeySize: uint32(unsafe.Sizeof(subnetKey{})), ValueSize: 1, MaxEntries: maxEntries, Flags: unix.BPF_F_NO_PREALLOC,
	})
	if err != nil {
		return err
	}
	m.programs, err = ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.ProgramArray, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	if err != nil {
		return err
	}
	counter, err := loadFilter(program(m.byGuest, m.subnets))
	if err != nil {
		return err
	}
	defer counter.Close()
	return m.programs.Put(uint32(0), counter)
}

func loadFilter(instructions asm.Instructions) (*ebpf.Program, error) {
	return ebpf.NewProgram(&ebpf.ProgramSpec{Name: "netagent_top", Type: ebpf.SocketFilter, Instructions: instructions})
}

func (m *meter) attach(fd int, device meteredDevice) error {
	number := uint64(len(m.devices))
	m.devices = append(m.devices, device)
	filter, err := loadFilter(stub(int32(number), m.programs))
	if err != nil {
		return err
	}
	defer filter.Close()
	err = m.byGuest.Put(&key{Device: number}, &counts{})
	for _, subnet := range append([]netip.Prefix{linkLocal}, device.Subnets...) {
		entry := subnetKey{Bits: uint32(deviceBits + 128 - subnet.Addr().BitLen() + subnet.Bits()), Prefix: subnet.Addr().As16()}
		binary.NativeEndian.PutUint64(entry.Device[:], number)
		err = errors.Join(err, m.subnets.Put(&entry, uint8(0)))
	}
	return errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ATTACH_BPF, filter.FD()))
}

func (m *meter) read() (meterReading, error) {
	reading := meterReading{at: time.Now(), counts: map[metered]counts{}}
	const batch = 4096
	keys, values := make([]key, batch), make([]counts, batch)
	for cursor := new(ebpf.MapBatchCursor); ; {
		read, err := m.byGuest.BatchLookup(cursor, keys, values, nil)
		for i, k := range keys[:read] {
			entry := metered{m.devices[k.Device], senderOf(k)}
			reading.counts[entry] = reading.counts[entry].plus(values[i], 1)
		}
		if errors.Is(err, ebpf.ErrKeyNotExist) {
			return reading, nil
		} else if err != nil {
			return reading, fmt.Errorf("read the guests' counters: %w", err)
		}
	}
}

func senderOf(k key) sender {
	address := netip.AddrFrom16(k.Guest).Unmap()
	if mac, derived := addr.MACOfLinkLocal(address); derived {
		return sender{mac: mac}
	} else if k.Guest[0] == macMark {
		return sender{mac: neutron.MAC(k.Guest[10:])}
	} else if k.Guest == [16]byte{} {
		return sender{}
	}
	return sender{address: address}
}

// plus adds other or, with a sign of -1, subtracts it.
func (c counts) plus(other counts, sign int) counts {
	factor := uint64(sign)
	return counts{
		c.SentBytes + factor*other.SentBytes, c.SentPackets + factor*other.SentPackets,
		c.ReceivedBytes + factor*other.ReceivedBytes, c.ReceivedPackets + factor*other.ReceivedPackets,
		c.DHCP + factor*other.DHCP, c.DNS + factor*other.DNS, c.Metadata + factor*other.Metadata, c.Guests + factor*other.Guests,
	}
}

func (m *meter) close() {
	sniff.Close(m.sockets)
	_ = errors.Join(m.programs.Close(), m.byGuest.Close(), m.subnets.Close())
}
