package monitor

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"netagent/pkg/guest"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/metadata"
	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

const ours, theirs neutron.ID = "00000000-0000-4000-8000-000000000001", "00000000-0000-4000-8000-000000000002"

var (
	metadataKey   = guest.Key{Service: guest.Metadata, Namespace: "absent"}
	delegationKey = guest.Key{Service: guest.Delegating, Namespace: "absent", Device: "qg"}
	holdersKey    = guest.Key{Service: guest.Holders, Namespace: "absent", Device: "qr"}
	logKey        = guest.Key{Service: guest.FirewallLog, Namespace: "absent"}
	networkKey    = guest.Key{Service: guest.NativeDHCP, Namespace: "absent", Device: "tap"}
	shared        = netip.MustParseAddr("10.0.0.9")
	claimant      = neutron.MAC{0xfa, 1}
	delegable     = netip.MustParsePrefix("2001:db8:1::/64")
	honestRequest = metadata.Request{Origin: metadata.Origin{Router: ours}, Namespace: "absent", Source: shared, Method: "GET", Target: "/"}
)

// impostor returns the socket of a process, and the end of the monitor's reading from it. The monitor wants one endpoint
// of each kind, in a namespace that does not exist, and fails the test if a role hears what no honest process would say.
func impostor(t *testing.T) (*net.UnixConn, <-chan error) {
	t.Helper()
	m := New(Options{Logger: slog.New(slog.DiscardHandler)})
	for _, wanted := range []Endpoint{
		{Endpoint: guest.Endpoint{Key: networkKey}},
		{
			Endpoint: guest.Endpoint{Key: logKey},
			Logged: func(_ context.Context, packets []guest.LoggedPacket) error {
				zoned := func(p guest.LoggedPacket) bool {
					return p.IPv6 != nil && p.IPv6.Source.Zone()+p.IPv6.Destination.Zone() != ""
				}
				if len(packets) == 0 || len(packets) > guest.MaxLoggedPackets || slices.ContainsFunc(packets, zoned) {
					t.Errorf("%+v would be logged", packets)
				}
				return nil
			},
		},
		{
			Endpoint: guest.Endpoint{Key: metadataKey, Metadata: &guest.MetadataEndpoint{RouterID: ours}},
			Ask: func(_ context.Context, r *metadata.Request, _ func()) metadata.Response {
				if r.Origin != honestRequest.Origin || !strings.HasPrefix(r.Target, "/") || strings.ContainsAny(r.Method+r.Target, " \r\n") {
					t.Errorf("Nova is asked %+v", r)
				}
				return metadata.Response{Status: http.StatusTeapot}
			},
		},
		{
			Endpoint: guest.Endpoint{Key: delegationKey, Delegations: []guest.Delegation{{Subnet: ours}}},
			Delegated: func(subnet neutron.ID, prefix netip.Prefix) {
				if subnet != ours || prefix.IsValid() && (prefix.Bits() != 64 || !prefix.Addr().IsGlobalUnicast()) {
					t.Errorf("%s is reported for %s", prefix, subnet)
				}
			},
		},
		{
			Endpoint: guest.Endpoint{Key: holdersKey, SharedAddresses: &guest.SharedAddresses{Claims: map[netip.Addr][]neutron.MAC{shared: {claimant}}}},
			FoundHolders: func(address netip.Addr, holders []neutron.MAC) bool {
				if address != shared || !slices.Equal(slices.Compact(holders), []neutron.MAC{claimant}) {
					t.Errorf("%s is given to %v", address, holders)
				}
				return true
			},
		},
	} {
		e := m.table.lock(wanted.Key)
		e.wanted.Store(&wanted)
		m.table.unlock(e)
	}
	near, fd, nearErr := link.Pair()
	far, farErr := link.FromFD(fd)
	if err := errors.Join(nearErr, farErr); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = far.Close() })
	p, ended := &process{conn: link.New(near)}, make(chan error, 1)
	go func() { ended <- p.conn.Run(m.handlers(p), processLimits) }()
	return far, ended
}

func loggedFrom(source netip.Addr) link.LoggedPackets {
	return link.LoggedPackets{Key: logKey, Packets: []guest.LoggedPacket{{IPv6: &guest.IPv6Header{Source: source, Destination: delegable.Addr()}}}}
}

func refuses[Question, Answer any](t *testing.T, conn *link.Conn, name link.Call[Question, Answer], questions ...Question) {
	t.Helper()
	for _, question := range questions {
		if _, err := name.Do(t.Context(), conn, question); err == nil || strings.Contains(err.Error(), "panic") || errors.Is(err, link.ErrClosed) {
			t.Errorf("%s of %+v: %v", name, question, err)
		}
	}
}

func TestTheAgentDoesOnlyWhatItsEndpointsCallFor(t *testing.T) {
	far, _ := impostor(t)
	conn := link.New(far)
	go func() { _ = conn.Run(nil, processLimits) }()

	if _, err := link.Delegated.Do(t.Context(), conn, link.DelegatedPrefix{Key: delegationKey, Subnet: ours, Prefix: delegable}); err != nil {
		t.Error(err)
	}
	refuses(t, conn, link.Delegated,
		link.DelegatedPrefix{Key: delegationKey, Subnet: theirs, Prefix: delegable},
		link.DelegatedPrefix{Key: holdersKey, Subnet: ours, Prefix: delegable},
		link.DelegatedPrefix{Key: delegationKey, Subnet: ours, Prefix: netip.MustParsePrefix("2000::/3")},
		link.DelegatedPrefix{Key: delegationKey, Subnet: ours, Prefix: netip.MustParsePrefix("fe80::/64")})

	if changed, err := link.FoundHolders.Do(t.Context(), conn, link.Holders{Key: holdersKey, Address: shared, MACs: []neutron.MAC{claimant}}); !changed {
		t.Error(err)
	}
	refuses(t, conn, link.FoundHolders,
		link.Holders{Key: holdersKey, Address: shared, MACs: []neutron.MAC{claimant, {0xfa, 2}}},
		link.Holders{Key: holdersKey, Address: shared.Next(), MACs: []neutron.MAC{claimant}})

	if _, err := link.Logged.Do(t.Context(), conn, loggedFrom(delegable.Addr())); err != nil {
		t.Error(err)
	}
	refuses(t, conn, link.Logged,
		loggedFrom(delegable.Addr().WithZone("'\naction=ACCEPT")), loggedFrom(shared), loggedFrom(netip.Addr{}),
		link.LoggedPackets{Key: logKey},
		link.LoggedPackets{Key: logKey, Packets: make([]guest.LoggedPacket, guest.MaxLoggedPackets+1)},
		link.LoggedPackets{Key: networkKey, Packets: make([]guest.LoggedPacket, 1)})

	udp := socket.Spare{Kind: socket.UDP}
	for want, asked := range map[string]link.SparesWanted{
		"not served":    {Key: guest.Key{Service: guest.NativeDHCP}, Spare: udp, Count: 1},
		"is not served": {Key: metadataKey, Spare: udp, Count: 1},
		"at once":       {Key: networkKey, Spare: udp, Count: maxSpares + 1},
		"of the kind":   {Key: networkKey, Spare: socket.Spare{Kind: socket.Packet}, Count: 1},
	} {
		if _, err := link.Spares.Do(t.Context(), conn, asked); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("spares for %+v: %v", asked, err)
		}
	}
	// dnsmasq_local_resolv is off.
	refuses(t, conn, link.HostResolvers, link.None{})

	with := func(change func(*metadata.Request)) metadata.Request {
		request := honestRequest
		change(&request)
		return request
	}
	refuses(t, conn, link.AskMetadata,
		with(func(r *metadata.Request) { r.Target = "/ HTTP/1.1\r\nX-Instance-ID: other" }),
		with(func(r *metadata.Request) { r.Source = netip.Addr{} }),
		with(func(r *metadata.Request) { r.Network = theirs }))
	for _, c := range []struct {
		request metadata.Request
		status  int
	}{
		{honestRequest, http.StatusTeapot},
		{with(func(r *metadata.Request) { r.Router = theirs }), http.StatusServiceUnavailable},
		{with(func(r *metadata.Request) { r.Namespace = "" }), http.StatusServiceUnavailable},
	} {
		files, err := link.AskMetadata.Do(t.Context(), conn, c.request)
		if err != nil {
			t.Fatal(err)
		}
		stream, _ := link.FromFD(files.FDs[0])
		reader := bufio.NewReader(stream)
		_, _ = reader.Discard(1)
		response, err := http.ReadResponse(reader, nil)
		if err != nil || response.StatusCode != c.status {
			t.Fatalf("%+v: %v, %v", c.request, response, err)
		}
		_ = errors.Join(response.Body.Close(), stream.Close())
	}
}

// FuzzProcessMessages has body be a call, each kind of answer and the log, and follows the call with raw bytes.
func FuzzProcessMessages(f *testing.F) {
	names := []string{string(link.AskMetadata), string(link.Delegated), string(link.FoundHolders), string(link.Spares), string(link.Logged), "other"}
	counters := link.Counters{
		Outcomes:  []inspect.Outcome{{Service: "dns", Result: "local", Count: 1}, {Service: "dns", Result: "local"}},
		Overloads: []inspect.Overload{{Service: "dns", Kind: "network", ID: ours, Guest: shared}},
	}
	seed := func(name uint8, body []byte, err error) {
		if err != nil {
			f.Fatal(err)
		}
		f.Add(name, body, []byte{0, 0, 0, 2, 0, 0, 0, 1, 1, 0, '{', '}'})
	}
	for i, body := range []any{
		honestRequest, link.DelegatedPrefix{Key: delegationKey, Subnet: ours, Prefix: delegable},
		link.Holders{Key: holdersKey, Address: shared, MACs: []neutron.MAC{claimant}},
		link.SparesWanted{Key: networkKey, Spare: socket.Spare{Kind: socket.UDP}, Count: 1}, loggedFrom(delegable.Addr()), counters,
		link.Held{Endpoints: []link.HeldEndpoint{{Key: networkKey, Bindings: []socket.Binding{{Kind: socket.UDP}}}}},
		map[string]string{"level": "WARN", "msg": "two\nlines", "network": "\x1b[2J"},
	} {
		text, err := json.Marshal(body)
		seed(uint8(i), text, err)
	}
	f.Fuzz(func(t *testing.T, pick uint8, body, raw []byte) {
		far, ended := impostor(t)
		name := names[int(pick)%len(names)]
		header := append(binary.BigEndian.AppendUint32(nil, uint32(len(name)+len(body))), 0, 0, 0, 1, 0, byte(len(name)))
		_, _ = far.Write(slices.Concat(header, []byte(name), body))
		var answer []byte
		if _, err := io.ReadFull(far, header); err == nil {
			answer = make([]byte, binary.BigEndian.Uint32(header))
			_, _ = io.ReadFull(far, answer)
		}
		_, _ = far.Write(raw)
		_ = far.Close()
		if cause := <-ended; bytes.HasPrefix(answer, []byte("panic")) || strings.Contains(cause.Error(), "panic") {
			t.Errorf("the answer is %s, and the link ended by %v", answer, cause)
		}

		var reported link.Counters
		_ = json.Unmarshal(body, &reported)
		seen := map[inspect.Outcome]bool{}
		for _, outcome := range addCounters(link.Counters{}, reported, guest.NativeDHCP).Outcomes {
			outcome.Count = 0
			if seen[outcome] || len(seen) == maxListed || strings.ContainsAny(outcome.Service+outcome.Result, "\n\"\x1b") {
				t.Errorf("%+v would be a series", outcome)
			}
			seen[outcome] = true
		}

		var held link.Held
		if json.Unmarshal(body, &held) == nil {
			if sockets, _ := socketsOf(held); len(slices.Concat(sockets...)) > 0 {
				t.Errorf("%v came without descriptors", sockets)
			}
		}

		var log strings.Builder
		if lines := bytes.Count(body, []byte("\n")) + 1; lines < linesAtOnce/2 && len(body) < maxLineBytes {
			relayLog(bytes.NewReader(body), slog.New(slog.NewTextHandler(&log, nil)))
			if strings.Count(log.String(), "\n") > lines || strings.Contains(log.String(), "\x1b") {
				t.Errorf("the log has %q", log.String())
			}
		}
	})
}
