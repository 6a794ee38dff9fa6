package kit

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"
)

// MetadataAddress is, for a guest of the sealed lab, the listener of the agents under test.
var MetadataAddress = netip.MustParseAddrPort("169.254.169.254:80")

// Nova stands where Nova's metadata API would, until the test ends, and answers with the headers that it was sent.
func Nova(t testing.TB) {
	t.Helper()
	listener, err := Open(Controller, func() (net.Listener, error) { return net.Listen("tcp", ":8775") })
	Check(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(request.Header)
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
}

// Identified is a probe: a metadata request with these headers reaches Nova signed as this guest's.
func (g *Guest) Identified(header http.Header) error { return g.identified(header, 10*time.Second) }

// PatientlyIdentified is Identified for a guest that waits as long as the agents let it.
func (g *Guest) PatientlyIdentified() error { return g.identified(http.Header{}, awaitTimeout) }

func (g *Guest) identified(header http.Header, timeout time.Duration) error {
	request, err := http.NewRequest(http.MethodGet, "http://"+MetadataAddress.String()+"/openstack/latest/meta_data.json", nil)
	if err != nil {
		return err
	}
	request.Header = header
	client := http.Client{Timeout: timeout, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return g.Dial("tcp", MetadataAddress) },
	}}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	var seen http.Header
	if err := json.NewDecoder(response.Body).Decode(&seen); err != nil {
		return err
	}
	signature := hmac.New(sha256.New, []byte("lab-secret"))
	signature.Write([]byte(g.Port.DeviceID))
	all := func(name string) string { return strings.Join(seen.Values(name), ",") }
	return errors.Join(
		Expect(all("X-Instance-ID"), g.Port.DeviceID),
		Expect(all("X-Tenant-ID"), Project),
		Expect(strings.TrimPrefix(all("X-Forwarded-For"), "::ffff:"), g.Address.String()),
		Expect(all("X-Instance-ID-Signature"), hex.EncodeToString(signature.Sum(nil))))
}

// AwaitIdentified waits until metadata works for the guest.
func (g *Guest) AwaitIdentified(t testing.TB) {
	t.Helper()
	Await(t, "metadata for "+g.Address.String(), func() error { return g.Identified(http.Header{}) })
}
