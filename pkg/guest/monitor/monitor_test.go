package monitor_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	mdns "github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/guesttest"
	"netagent/pkg/guest/metadata"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { guesttest.Main(m) }

func idOf(n int) neutron.ID { return neutron.ID(fmt.Sprintf("00000000-0000-4000-8000-%012d", n)) }

// rig is a network's namespace, and a guest on it.
type rig struct {
	*testing.T
	options      monitor.Options
	served, peer nettest.Place
}

func newRig(t *testing.T) *rig {
	r := &rig{T: t, served: nettest.NewPlace(t), peer: nettest.NewPlace(t)}
	r.options = monitor.Options{Home: guesttest.Home(t), Signs: []string{filepath.Join(t.TempDir(), "sign")}, Logger: slog.Default()}
	r.plug()
	return r
}

func (r *rig) plug() {
	nettest.Join(r, r.served, "tap", r.peer, "eth0")
	r.served.Sh(r, "ip addr add 10.0.0.2/24 dev tap")
	r.peer.Sh(r, "ip addr add 10.0.0.3/24 dev eth0")
}

func (r *rig) start() (*monitor.Monitor, func()) { return guesttest.Run(r, r.options) }

func portAt(last int) *neutron.Port {
	address := netip.AddrFrom4([4]byte{10, 0, 0, byte(last)})
	return &neutron.Port{ID: idOf(100 + last), MAC: neutron.MAC{0xfa, 5: byte(last)}, FixedIPs: []neutron.FixedIP{{SubnetID: idOf(2), Address: address}}}
}

func (r *rig) network(ports ...*neutron.Port) monitor.Endpoint {
	subnet := neutron.Subnet{ID: idOf(2), CIDR: netip.MustParsePrefix("10.0.0.0/24"), EnableDHCP: true}
	return monitor.Endpoint{Ports: ports, Endpoint: guest.Endpoint{
		Key:     guest.Key{Service: guest.NativeDHCP, Namespace: string(r.served), Device: "tap"},
		Network: &guest.Network{Network: neutron.Network{ID: idOf(1), Subnets: []neutron.Subnet{subnet}}, Own: *portAt(2)},
	}}
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) dial(network, address string) net.Conn {
	r.Helper()
	conn, err := namespace.Dial(r.Context(), spec.Namespace(r.peer), network, netip.MustParseAddrPort(address))
	r.must(err)
	r.must(conn.SetDeadline(time.Now().Add(time.Minute)))
	return conn
}

// knows asks once whether a port has the address.
func (r *rig) knows(last int) bool {
	r.Helper()
	conn := &mdns.Conn{Conn: r.dial("udp", "10.0.0.2:53")}
	defer conn.Close()
	r.must(conn.WriteMsg(new(mdns.Msg).SetQuestion(fmt.Sprintf("host-10-0-0-%d.", last), mdns.TypeA)))
	answer, err := conn.ReadMsg()
	r.must(err)
	return len(answer.Answer) == 1
}

func (r *rig) listening() string { return r.served.Sh(r, "ss -Hlntu; ss -H0") }

func (r *rig) awaitEnd(pid int) {
	r.Helper()
	nettest.Eventually(r, "the process ends", func() bool { return unix.Kill(pid, 0) != nil })
}

// freeze returns once every thread has stopped, which comes some time after the signal.
func (r *rig) freeze(pid int) {
	r.Helper()
	r.must(unix.Kill(pid, unix.SIGSTOP))
	nettest.Eventually(r, "the process stops", func() bool {
		running, _ := nettest.Place("").Try("grep -L '^State:.T' /proc/%d/task/*/status", pid)
		return running == ""
	})
}

func TestAfterAnyChangesTheProcessHasTheAgentsPorts(t *testing.T) {
	r := newRig(t)
	m, _ := r.start()
	r.must(m.Serve(r.network()))
	random, ports := rand.New(rand.NewPCG(1, 2)), map[int]*neutron.Port{}
	for step := range 60 {
		last := 10 + random.IntN(6)
		if ports[last] == nil {
			ports[last] = portAt(last)
		} else {
			delete(ports, last)
		}
		whole := r.network(slices.Collect(maps.Values(ports))...)
		switch random.IntN(8) {
		case 0:
			r.must(unix.Kill(m.Status().PID, unix.SIGKILL))
			fallthrough
		case 1, 2, 3:
			r.must(m.SetPort(whole.Key, portAt(last).ID, ports[last]))
		case 4:
			whole.Network.Network.MTU = 1400
			fallthrough
		default:
			r.must(m.Serve(whole))
		}
		for last := 10; last < 16; last++ {
			if r.knows(last) != (ports[last] != nil) {
				t.Fatalf("step %d: port %d is wrong", step, last)
			}
		}
	}
}

func TestSavedStateDoesNotReplaceWhatAPredecessorKnows(t *testing.T) {
	r := newRig(t)
	m, stop := r.start()
	r.must(m.Serve(r.network(portAt(10))))
	predecessor := m.Status().PID
	stop()

	m, _ = r.start()
	saved := r.network(portAt(11))
	saved.Unconfirmed = true
	r.must(m.Serve(saved))
	if !r.knows(10) || r.knows(11) {
		t.Error("saved state is served")
	}
	// The agent holds the sockets too, so the query waits for its own process.
	r.must(unix.Kill(predecessor, unix.SIGKILL))
	r.awaitEnd(predecessor)
	if !r.knows(11) {
		t.Error("saved state is not served once the predecessor has gone")
	}
}

func TestAPredecessorEndsWithItsLastEndpoint(t *testing.T) {
	r := newRig(t)
	m, stop := r.start()
	r.must(m.Serve(r.network(portAt(10))))
	// More than one answer's worth of sockets.
	r.served.Sh(t, "for i in $(seq 70); do echo link add a$i type veth peer name b$i; done | ip -batch -")
	for i := range 140 {
		key := guest.Key{Service: guest.Advertising, Namespace: string(r.served), Device: fmt.Sprint("ab"[i%2:][:1], 1+i/2)}
		r.must(m.Serve(monitor.Endpoint{Endpoint: guest.Endpoint{Key: key, Adverts: &guest.Adverts{Standby: true}}}))
	}
	predecessor := m.Status().PID
	stop()

	m, _ = r.start()
	r.must(m.Serve(r.network(portAt(11))))
	if r.knows(10) || !r.knows(11) || unix.Kill(predecessor, 0) != nil {
		t.Error("the network has not moved, or has taken the adverts along")
	}
	m.StopUnclaimed()
	r.awaitEnd(predecessor)
	if raw := r.served.Sh(t, "ss -Haw"); raw != "" || !r.knows(11) || m.Status().Restarts != 0 {
		t.Errorf("status %+v, with the sockets %s", m.Status(), raw)
	}
}

func TestSocketsFollowADeviceThatIsMadeAnew(t *testing.T) {
	r := newRig(t)
	m, stop := r.start()
	for _, whileStopped := range []bool{false, true} {
		r.must(m.Serve(r.network(portAt(10))))
		if whileStopped {
			stop()
		}
		r.served.Sh(t, "ip link del tap")
		nettest.Place("").Sh(t, "ip netns del %[1]s; ip netns add %[1]s", r.served)
		r.plug()
		if whileStopped {
			m, _ = r.start()
		}
		r.must(m.Serve(r.network(portAt(10))))
		if !r.knows(10) {
			t.Error("the port is not known")
		}
	}
	r.served.Sh(t, "ip link del tap")
	if err := m.Serve(r.network()); !errors.Is(err, fs.ErrNotExist) || r.listening() != "" {
		t.Errorf("without its device: %v, and the sockets %s", err, r.listening())
	}
}

func TestAPortThatIsTakenLeavesTheOthersServed(t *testing.T) {
	r := newRig(t)
	var other net.PacketConn
	r.must(namespace.Do(spec.Namespace(r.served), func() (err error) {
		other, err = net.ListenPacket("udp4", ":67")
		return err
	}))
	m, _ := r.start()
	if err := m.Serve(r.network(portAt(10))); !errors.Is(err, unix.EADDRINUSE) || !r.knows(10) {
		t.Errorf("got %v", err)
	}
	r.must(other.Close())
	r.must(m.Serve(r.network(portAt(10))))
	if !strings.Contains(r.listening(), ":67 ") {
		t.Errorf("the sockets are %s", r.listening())
	}
}

func TestAHungPredecessorIsEnded(t *testing.T) {
	r := newRig(t)
	m, stop := r.start()
	r.must(m.Serve(r.network()))
	predecessor := m.Status().PID
	stop()
	r.freeze(predecessor)
	m, _ = r.start()
	r.must(m.Serve(r.network(portAt(10))))
	r.awaitEnd(predecessor)
	if !r.knows(10) {
		t.Error("the port is not known")
	}
}

func TestAHungProcessIsReplaced(t *testing.T) {
	r := newRig(t)
	m, _ := r.start()
	r.must(m.Serve(r.network(portAt(10))))
	r.freeze(m.Status().PID)
	m.Refresh()
	if !r.knows(10) || m.Status().Restarts != 1 {
		t.Errorf("status %+v", m.Status())
	}
}

func TestASignThatComesWithTheAgentsEndIsNotLost(t *testing.T) {
	r := newRig(t)
	m, stop := r.start()
	r.must(m.Serve(r.network()))
	pid := m.Status().PID
	r.freeze(pid)
	stop()
	r.must(os.WriteFile(r.options.Signs[0], nil, 0o600))
	r.must(unix.Kill(pid, unix.SIGCONT))
	r.awaitEnd(pid)
}

func TestAStockFileCountsOnlyAfterTheAgentsEnd(t *testing.T) {
	r := newRig(t)
	m, stop := r.start()
	endpoint, sign := r.network(portAt(10)), filepath.Join(t.TempDir(), "host")
	endpoint.StockFiles = []string{sign}
	r.must(m.Serve(endpoint))
	pid := m.Status().PID
	// The process then finds the agent's own write and the agent's end at once.
	r.freeze(pid)
	r.must(os.WriteFile(sign, nil, 0o600))
	stop()
	r.must(os.WriteFile(sign+"-other", nil, 0o600))
	r.must(unix.Kill(pid, unix.SIGCONT))
	for range 20 {
		if !r.knows(10) {
			t.Fatal("the port is not known")
		}
	}
	nettest.Eventually(t, "the ports are free", func() bool {
		r.must(os.WriteFile(sign, nil, 0o600))
		return r.listening() == ""
	})
	r.awaitEnd(pid)
}

func TestWithoutASignAnEndpointEndsWithItsAgent(t *testing.T) {
	r := newRig(t)
	m, stop := r.start()
	endpoint := r.network()
	endpoint.StockFiles = []string{"/run/no such folder/host"}
	r.must(m.Serve(endpoint))
	pid := m.Status().PID
	stop()
	r.awaitEnd(pid)
}

func TestAgentsOfOtherRolesAreLeftAlone(t *testing.T) {
	r := newRig(t)
	m, stop := r.start()
	r.must(m.Serve(r.network(portAt(10))))
	if _, err := r.options.Home.Release(); !errors.Is(err, monitor.ErrInUse) {
		t.Errorf("a release beside the agent: %v", err)
	}
	stop()
	other := r.options
	other.Home.Roles = []string{"other"}
	m, _ = guesttest.Run(t, other)
	m.StopUnclaimed()
	if !r.knows(10) {
		t.Error("the port is not known")
	}
	if ended, err := r.options.Home.Release(); ended != 1 || err != nil || r.listening() != "" {
		t.Errorf("%d ended, %v; the sockets are %s", ended, err, r.listening())
	}
}

func TestTheEndpointsOfARoleThatWasDroppedEndAtOnce(t *testing.T) {
	r := newRig(t)
	m, stop := r.start()
	r.must(m.Serve(r.network()))
	stop()
	r.options.Foreign = func(spec.Namespace) bool { return true }
	r.start()
	if held := r.served.Sh(t, "ss -Hlntu"); held != "" {
		t.Errorf("the sockets are %s", held)
	}
}

func (r *rig) metadata(ask monitor.AskFunc) monitor.Endpoint {
	timeouts := guest.MetadataTimeouts{Connect: time.Minute, Client: time.Minute, Server: time.Minute, HTTPRequest: time.Minute}
	return monitor.Endpoint{Ask: ask, Endpoint: guest.Endpoint{
		Key:      guest.Key{Service: guest.Metadata, Namespace: string(r.served)},
		Metadata: &guest.MetadataEndpoint{RouterID: idOf(3), Port: 9697, Timeouts: timeouts},
	}}
}

func (r *rig) fetch() (string, error) {
	conn := r.dial("tcp", "10.0.0.2:9697")
	client := http.Client{Transport: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}}
	response, err := client.Get("http://10.0.0.2/latest")
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return fmt.Sprint(response.StatusCode, " ", string(body)), err
}

func answering(body io.Reader) monitor.AskFunc {
	return func(context.Context, *metadata.Request, func()) metadata.Response {
		return metadata.Response{Status: http.StatusOK, Result: metadata.Answered, Header: http.Header{}, Body: io.NopCloser(body)}
	}
}

func TestAMetadataRequestUnderWayIsAnsweredByTheNextAgent(t *testing.T) {
	r := newRig(t)
	m, stop := r.start()
	asked := make(chan struct{})
	r.must(m.Serve(r.metadata(func(ctx context.Context, _ *metadata.Request, _ func()) metadata.Response {
		close(asked)
		<-ctx.Done()
		return metadata.Response{Status: http.StatusServiceUnavailable, Result: metadata.LookupFailed}
	})))
	predecessor, long := m.Status().PID, strings.Repeat("user data ", 200_000)
	answered := make(chan string)
	go func() {
		answer, _ := r.fetch()
		answered <- answer
	}()
	<-asked
	stop()
	m, _ = r.start()
	r.must(m.Serve(r.metadata(answering(strings.NewReader(long)))))
	if answer := <-answered; answer != "200 "+long {
		t.Errorf("got %.100s", answer)
	}
	r.awaitEnd(predecessor)

	r.must(m.Serve(r.metadata(answering(io.MultiReader(strings.NewReader(long), iotest.ErrReader(io.ErrClosedPipe))))))
	if answer, err := r.fetch(); err == nil {
		t.Errorf("a body that was cut passes for whole: %.100s", answer)
	}
}
