package metadata

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	guestmetadata "netagent/pkg/guest/metadata"
	"netagent/pkg/neutron"
)

// The tests in pkg/guest/metadata follow requests all the way from a guest to Nova.

func TestALiveAgentKeepsItsSocket(t *testing.T) {
	socket := Socket{Path: filepath.Join(t.TempDir(), "proxy")}
	stock, err := net.Listen("unix", socket.Path)
	if err != nil {
		t.Fatal(err)
	}
	defer stock.Close()
	if _, err := socket.listen(); !errors.Is(err, errSocketTaken) {
		t.Errorf("beside a live agent: %v", err)
	}
}

func TestSocketMode(t *testing.T) {
	for socket, want := range map[Socket]fs.FileMode{
		{}: 0o644, {Mode: "all"}: 0o666, {Mode: "user", User: "7"}: 0o644, {Mode: "deduce", User: "root"}: 0o644,
		{User: "123"}: 0o644, {User: "7"}: 0o664, {User: "7", Group: "456"}: 0o664, {User: "7", Group: "8"}: 0o666,
	} {
		if got := socket.permissions("123", "456"); got != want {
			t.Errorf("%+v: got %o, want %o", socket, got, want)
		}
	}
}

// FuzzRequest checks that nothing of a guest's request but its method, target and body can reach Nova.
func FuzzRequest(f *testing.F) {
	f.Add([]byte("GET /latest/meta-data?x=%20 HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: 1.2.3.4, ::1\r\nX-Neutron-Router-ID: cccccccc-0000-4000-8000-000000000000\r\n\r\n"))
	f.Add([]byte("POST http://other.test//a%0d%0aX-Tenant-ID:b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nX-Instance-ID: y\r\n\r\n"))
	f.Fuzz(func(t *testing.T, sent []byte) {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		received, err := http.ReadRequest(bufio.NewReader(bytes.NewReader(sent)))
		if err != nil {
			return
		}
		asked, _ := guestmetadata.ReadRequest(httptest.NewRecorder(), received)
		runtime.ReadMemStats(&after)
		if after.TotalAlloc-before.TotalAlloc > uint64(1<<20+100*len(sent)) {
			t.Fatalf("allocated %d bytes", after.TotalAlloc-before.TotalAlloc)
		}
		if asked == nil {
			return
		}
		asked.Source = netip.MustParseAddr("10.0.0.10")
		request := upstreamRequest(t.Context(), asked)
		Nova{Host: "nova.test", Port: 8775}.sign(request, neutron.Port{DeviceID: "vm", ProjectID: "project"})
		var wire bytes.Buffer
		if request.Write(&wire) != nil {
			return
		}
		rest := bufio.NewReader(&wire)
		seen, err := http.ReadRequest(rest)
		if err != nil {
			t.Fatalf("Nova cannot read it: %v", err)
		}
		if _, err := io.Copy(io.Discard, seen.Body); err != nil {
			t.Fatal(err)
		}
		seen.Header.Del("Content-Length")
		seen.Header.Del("User-Agent")
		if sources := seen.Header.Values("X-Forwarded-For"); !slices.Equal(sources, []string{"10.0.0.10"}) {
			t.Fatalf("Nova takes it to be from %q", sources)
		}
		seen.Header.Del("X-Forwarded-For")
		if seen.Host != "nova.test:8775" || len(seen.Header) != 3 || seen.Header.Get("X-Instance-ID") != "vm" || rest.Buffered() > 0 {
			t.Fatalf("Nova sees %+v, and %d more bytes", seen, rest.Buffered())
		}
	})
}
