package socket

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"testing"
)

// fakeNamespace has the devices in its map, and refuses to listen on TCP.
type fakeNamespace struct {
	Namespace
	devices map[string]int
}

func (n *fakeNamespace) Device(name string) (Device, error) {
	if n.devices[name] == 0 {
		return Device{}, fs.ErrNotExist
	}
	return Device{Index: n.devices[name]}, nil
}

func (n *fakeNamespace) Listen(binding Binding) (int, error) {
	if binding.Kind == TCP {
		return -1, fs.ErrPermission
	}
	return 0, nil
}

type fakeServer struct{ closed bool }

func (s *fakeServer) Close() { s.closed = true }

func startFake(Device) (*fakeServer, error) { return new(fakeServer), nil }

func TestAServerLastsAsLongAsItsDevice(t *testing.T) {
	var table Table[*fakeServer]
	ns := &fakeNamespace{devices: map[string]int{"tap0": 1}}
	first, _ := table.Serve(ns, "tap0", nil, startFake)
	if again, _ := table.Serve(ns, "tap0", nil, startFake); again != first || first.closed {
		t.Error("an unchanged device lost its server")
	}
	delete(ns.devices, "tap0")
	if _, err := table.Serve(ns, "tap0", nil, startFake); !errors.Is(err, fs.ErrNotExist) || first.closed {
		t.Errorf("without the device: %v, closed: %t", err, first.closed)
	}
	ns.devices["tap0"] = 2
	second, _ := table.Serve(ns, "tap0", nil, startFake)
	if !first.closed || second.closed {
		t.Error("a new device kept the old server")
	}
	_, err := table.Serve(ns, "tap0", func(*fakeServer) bool { return true }, func(Device) (*fakeServer, error) { return nil, fs.ErrPermission })
	if _, listed := table.Get(ns, "tap0"); !errors.Is(err, fs.ErrPermission) || !second.closed || listed {
		t.Errorf("after an outdated server's successor failed: %v, closed: %t, listed: %t", err, second.closed, listed)
	}
}

func TestATableStopsOnlyWhatItIsAskedTo(t *testing.T) {
	var table Table[*fakeServer]
	red, blue := &fakeNamespace{devices: map[string]int{"a": 1, "b": 2, "c": 3}}, &fakeNamespace{devices: map[string]int{"a": 1}}
	a, _ := table.Serve(red, "a", nil, startFake)
	b, _ := table.Serve(red, "b", nil, startFake)
	c, _ := table.Serve(red, "c", nil, startFake)
	other, _ := table.Serve(blue, "a", nil, startFake)
	if removed := table.RemoveOthers(red, "a", "b"); !slices.Equal(removed, []*fakeServer{c}) || c.closed {
		t.Errorf("RemoveOthers removed %v", removed)
	}
	table.StopOthers(red, "b")
	if !a.closed || b.closed || other.closed {
		t.Errorf("closed: a %t, b %t, the other namespace's %t", a.closed, b.closed, other.closed)
	}
	table.Close()
	late, err := table.Serve(red, "a", nil, startFake)
	if !b.closed || !other.closed || !late.closed || !errors.Is(err, os.ErrClosed) {
		t.Errorf("a closed table left a server running: %v", err)
	}
}

func TestASetKeepsWhatCouldBeOpened(t *testing.T) {
	var set Set
	var opened []*fakeServer
	listen := func(wanted ...Binding) error {
		return set.Listen(new(fakeNamespace), wanted, func(Binding, int) (Closer, error) {
			opened = append(opened, new(fakeServer))
			return opened[len(opened)-1], nil
		})
	}
	tcp, udp, icmp := Binding{Kind: TCP}, Binding{Kind: UDP}, Binding{Kind: ICMPv6}
	if err := listen(tcp, udp, icmp); !errors.Is(err, fs.ErrPermission) || set.Has(tcp) || !set.Has(udp) {
		t.Fatalf("with one binding refused: %v", err)
	}
	if err := listen(udp); err != nil || len(opened) != 2 || opened[0].closed || !opened[1].closed {
		t.Errorf("with fewer bindings: %v, after %d sockets", err, len(opened))
	}
	set.Close()
	if err := listen(udp); !errors.Is(err, os.ErrClosed) || !opened[0].closed {
		t.Errorf("after Close: %v", err)
	}
}
