package hostdns

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/guest/socket"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func write(t *testing.T, path, text string) {
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

func TestServersFollowTheFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "resolv.conf")
	synctest.Test(t, func(t *testing.T) {
		r := New(path)
		if got := r.Servers(); got != nil {
			t.Errorf("with no file: %v", got)
		}
		for _, step := range []struct {
			text  string
			after time.Duration
			want  string
		}{
			{"# stub\r\nnameserver 127.0.0.53 \r\n", emptyResolvConfMaxAge, "[127.0.0.53:53]"},
			{"", resolvConfMaxAge, "[127.0.0.53:53]"},
			{"nameserver 192.0.2.1\n", resolvConfMaxAge / 2, "[127.0.0.53:53]"},
			{"nameserver ::ffff:192.0.2.1\nnameserver bad\nnameserver fe80::1%eth0\n", resolvConfMaxAge, "[192.0.2.1:53 [fe80::1%eth0]:53]"},
		} {
			write(t, path, step.text)
			time.Sleep(step.after)
			if got := fmt.Sprint(r.Servers()); got != step.want {
				t.Errorf("%q: got %s, want %s", step.text, got, step.want)
			}
		}
	})
}

var (
	listed  = netip.MustParseAddrPort("127.0.0.53:53")
	request = []byte("id\x01 and the rest of a query")
)

func resolvers(t *testing.T) *Resolvers {
	nettest.NeedRoot(t)
	path := filepath.Join(t.TempDir(), "resolv.conf")
	write(t, path, "nameserver "+listed.Addr().String())
	return New(path)
}

func serve(t *testing.T, address netip.AddrPort, replies func(nth int) []string) {
	conn := must(net.ListenPacket("udp", address.String()))
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for nth := 1; ; nth++ {
			_, from, err := conn.ReadFrom(make([]byte, maxRequest))
			if err != nil {
				return
			}
			for _, reply := range replies(nth) {
				_, _ = conn.WriteTo([]byte(reply), from)
			}
		}
	}()
}

func TestALostRequestIsRepeatedAndStraysArePassedOver(t *testing.T) {
	r := resolvers(t)
	serve(t, listed, func(nth int) []string {
		if nth == 1 {
			return nil
		}
		return []string{"", "i", "another id", "id: first", "id: second"}
	})
	if answer, err := r.Exchange(t.Context(), socket.UDP, listed, request); string(answer) != "id: first" {
		t.Errorf("got %q: %v", answer, err)
	}
}

func TestGuessingTheIDEndsTheExchange(t *testing.T) {
	r := resolvers(t)
	serve(t, listed, func(int) []string { return []string{"1", "2", "3", "4", "5", "6", "7", "8", "id"} })
	if answer, err := r.Exchange(t.Context(), socket.UDP, listed, request); err == nil {
		t.Errorf("got %q", answer)
	}
}

func TestTCP(t *testing.T) {
	r := resolvers(t)
	listener := must(net.Listen("tcp", listed.String()))
	defer listener.Close()
	go func() {
		conn := must(listener.Accept())
		defer conn.Close()
		_, _ = io.Copy(conn, conn)
	}()
	if answer, err := r.Exchange(t.Context(), socket.TCP, listed, request); !bytes.Equal(answer, request) {
		t.Errorf("got %q: %v", answer, err)
	}
}

func TestBadArgumentsAreRefused(t *testing.T) {
	r := resolvers(t)
	otherHost, otherPort := netip.MustParseAddrPort("127.0.0.54:53"), netip.MustParseAddrPort("127.0.0.53:54")
	for _, address := range []netip.AddrPort{listed, otherHost, otherPort} {
		serve(t, address, func(int) []string { return []string{"id"} })
	}
	sized := func(length int) []byte { return bytes.Repeat(request, length)[:length] }
	for name, c := range map[string]struct {
		transport socket.Kind
		server    netip.AddrPort
		request   []byte
		allowed   bool
	}{
		"the shortest":   {socket.UDP, listed, sized(headerLength), true},
		"the longest":    {socket.UDP, listed, sized(maxRequest), true},
		"empty":          {socket.UDP, listed, nil, false},
		"too short":      {socket.UDP, listed, sized(headerLength - 1), false},
		"too long":       {socket.UDP, listed, sized(maxRequest + 1), false},
		"another host":   {socket.UDP, otherHost, request, false},
		"another port":   {socket.UDP, otherPort, request, false},
		"an update":      {socket.UDP, listed, []byte("id\x28 and the rest"), false},
		"no server":      {socket.UDP, netip.AddrPort{}, request, false},
		"another socket": {socket.Unix, listed, request, false},
	} {
		if _, err := r.Exchange(t.Context(), c.transport, c.server, c.request); (err == nil) != c.allowed {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestSilenceEnds(t *testing.T) {
	r := resolvers(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	serve(t, listed, func(int) []string {
		cancel()
		return nil
	})
	if _, err := r.Exchange(ctx, socket.UDP, listed, request); !errors.Is(err, context.Canceled) {
		t.Errorf("with the context: %v", err)
	}
	listener := must(net.Listen("tcp", listed.String()))
	defer listener.Close()
	if _, err := r.Exchange(t.Context(), socket.TCP, listed, request); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("by itself: %v", err)
	}
}
