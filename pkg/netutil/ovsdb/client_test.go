package ovsdb

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

// The client meets a real ovsdb-server in netutil's tests. These cover what that server cannot be made to do.

const plugged = `[null, {
	"Port": {"p1": {"new": {"name": "qr-1", "tag": 4095, "external_ids": ["map", [["netagent-namespace", "qrouter-1"]]]}}},
	"Interface": {"i1": {"new": {"name": "qr-1", "type": "internal", "error": ["set", []],
		"external_ids": ["map", [["attached-mac", "FA:16:3E:00:00:01"], ["iface-id", "one"]]]}}}}]`

const replaced = `[null, {
	"Port": {"p1": {"old": {}}, "p2": {"new": {"name": "qr-1", "tag": ["set", []], "external_ids": ["map", []]}}},
	"Interface": {"i1": {"old": {}}, "i2": {"new": {"name": "qr-1", "type": "", "error": "no device", "external_ids": ["map", []]}}}}]`

func TestCacheFollowsARowThatIsReplacedInOneUpdate(t *testing.T) {
	c := New(Options{})
	for _, step := range []struct {
		update string
		want   Port
	}{
		{plugged, Port{"qr-1", "qrouter-1", "one", "FA:16:3E:00:00:01", true, DeadVLAN, "", "p1", "i1"}},
		{replaced, Port{Name: "qr-1", Fault: "no device", portUUID: "p2", interfaceUUID: "i2"}},
	} {
		changes, err := decodeUpdate([]byte(step.update))
		if err != nil {
			t.Fatal(err)
		}
		c.cache.apply(changes)
		first := step.want.Owner != ""
		if got, _ := c.Port("qr-1"); got != step.want || c.HasMAC([6]byte{0xfa, 0x16, 0x3e, 0, 0, 1}) != first || (len(c.Owners()) == 1) != first {
			t.Errorf("got %+v and owners %v, want %+v", got, c.Owners(), step.want)
		}
	}
}

// FuzzUpdate checks that no update panics, and that deleting every row always leaves nothing behind.
func FuzzUpdate(f *testing.F) {
	f.Add([]byte(plugged), []byte(replaced))
	f.Add([]byte(`[{"error": "x"}, null, {"rows": [{"next_cfg": 3}]}]`), []byte(`[0, {"Port": {"a": {"new": {"tag": ["set", [1, 2]]}}}}]`))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		c, all := newCache(), update{Port: tableUpdate{}}
		for _, data := range [][]byte{first, second} {
			_, _ = decodeOutcomes(data)
			if changes, err := decodeUpdate(data); err == nil {
				for uuid := range changes.Port {
					delete(changes.Interface, uuid) // no server gives two rows one UUID
				}
				c.apply(changes)
			}
		}
		for uuid := range c.byUUID {
			all.Port[uuid] = all.Port[""]
		}
		c.apply(all)
		if len(c.byUUID)+len(c.ports)+len(c.owned)+len(c.macs) > 0 {
			t.Errorf("entries stay: %+v", c)
		}
	})
}

// against runs a client whose first connection is handed to script once the monitor has been answered.
func against(t *testing.T, timeout time.Duration, script func(conn net.Conn, requests *json.Decoder)) *Client {
	path := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", path)
	if err != nil {
		t.Fatal(err)
	}
	client := New(Options{
		Remote: "unix:" + path, Timeout: timeout, Logger: slog.New(slog.DiscardHandler), Connected: func() {},
		PortChanged: func(string) {}, PortWired: func(string) {},
	})
	ctx, stop := context.WithCancel(context.Background())
	var group sync.WaitGroup
	t.Cleanup(func() { stop(); group.Wait() })
	group.Go(func() { client.Run(ctx) })
	conn, err := listener.Accept()
	_ = listener.Close()
	if err != nil {
		t.Fatal(err)
	}
	group.Go(func() {
		defer conn.Close()
		requests := json.NewDecoder(conn)
		_ = requests.Decode(new(message))
		_, _ = io.WriteString(conn, `{"id": 0, "result": {}, "error": null}`)
		script(conn, requests)
		_, _ = io.Copy(io.Discard, conn)
	})
	<-client.tried
	return client
}

func TestAProbeIsAnswered(t *testing.T) {
	answer := make(chan message)
	against(t, time.Minute, func(conn net.Conn, requests *json.Decoder) {
		var reply message
		_, _ = io.WriteString(conn, `{"id": "echo", "method": "echo", "params": [7]}`)
		_ = requests.Decode(&reply)
		answer <- reply
	})
	if reply := <-answer; string(reply.ID) != `"echo"` || string(reply.Result) != "[7]" {
		t.Errorf("got %s, %s", reply.ID, reply.Result)
	}
}

func TestABrokenServerEndsTheConnection(t *testing.T) {
	for name, reply := range map[string]string{"silent": "", "garbage": "}{", "bad update": `{"method": "update", "params": [0, 1]}`} {
		client := against(t, time.Second, func(conn net.Conn, requests *json.Decoder) {
			_ = requests.Decode(new(message))
			_, _ = io.WriteString(conn, reply)
		})
		if err := client.Settle(t.Context()); !errors.Is(err, ErrUnreachable) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestACallIsBoundedWhateverTheTimeout(t *testing.T) {
	client := against(t, time.Hour, func(net.Conn, *json.Decoder) {})
	client.longestWait = 10 * time.Millisecond
	if err := client.Settle(t.Context()); !errors.Is(err, ErrSwitchSilent) {
		t.Errorf("got %v", err)
	}
}

func TestAPanicEndsOnlyTheConnection(t *testing.T) {
	begin := make(chan struct{})
	client := against(t, time.Minute, func(conn net.Conn, _ *json.Decoder) {
		<-begin
		_, _ = io.WriteString(conn, `{"method": "update", "params": `+plugged+`}`)
	})
	client.mu.Lock()
	client.cache.ports = nil // the update writes to this map, under the lock
	lost := client.lost
	client.mu.Unlock()
	close(begin)
	<-lost
	if err := client.Ready(t.Context()); !errors.Is(err, ErrUnreachable) {
		t.Errorf("got %v", err)
	}
}

func TestARefusedEditFailsAlone(t *testing.T) {
	client := against(t, time.Minute, func(conn net.Conn, requests *json.Decoder) {
		for request := new(message); requests.Decode(request) == nil; {
			time.Sleep(10 * gatherTime) // so that the other callers queue up for one batch
			result := `[{}]`
			if strings.Contains(string(request.Params), "refuse") {
				result = `[{"error": "constraint violation"}]`
			}
			_, _ = io.WriteString(conn, `{"id": 1, "error": null, "result": `+result+`}`)
		}
	})
	var group sync.WaitGroup
	for _, owner := range []string{"a", "b", "c", "refuse", "d", "e"} {
		group.Go(func() {
			if err := client.SetOwner(t.Context(), Port{}, owner); (err != nil) != (owner == "refuse") {
				t.Errorf("%s: %v", owner, err)
			}
		})
	}
	group.Wait()
}
