package fwaaslog

import (
	"bufio"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/guesttest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/ext"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { guesttest.Main(m) }

var dropped = guest.LogTag{Event: neutron.LogDrop, Port: "00000000-0000-4000-8000-000000000001"}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// host runs the extension's readers, with the real guest-services process.
type host struct {
	testing.TB
	*extension
	guests monitor.Options
	stop   func()
}

func newHost(t testing.TB, settings Settings) *host {
	settings.RateLimit = 100
	h := &host{TB: t, extension: &extension{settings: settings}}
	h.guests = monitor.Options{Home: guesttest.Home(t), Signs: []string{filepath.Join(t.TempDir(), "sign")}, Logger: slog.New(slog.DiscardHandler)}
	h.start()
	return h
}

func newHostWithFile(t testing.TB) *host {
	return newHost(t, Settings{File: filepath.Join(t.TempDir(), "packets.log")})
}

func (h *host) start() {
	role := ext.Role{Logger: h.guests.Logger}
	role.Guests, h.stop = guesttest.Run(h, h.guests)
	h.extension = h.settings.New(nil).(*extension)
	h.Attach(role)
}

// tenant is a namespace that logs, without a limit, the datagrams that are sent to it. Its name is its lines' head.
type tenant struct {
	nettest.Place
	conn net.Conn
}

func (h *host) newTenant() tenant {
	place := nettest.NewPlace(h)
	place.Sh(h, "iptables -A INPUT -p udp -j NFLOG --nflog-group %d --nflog-prefix %s; iptables -A INPUT -j DROP", guest.LogGroup, dropped.Prefix())
	conn, err := namespace.Dial(h.Context(), spec.Namespace(place), "udp", netip.MustParseAddrPort("127.0.0.1:6000"))
	must(h, err)
	h.Cleanup(func() { _ = conn.Close() })
	made := tenant{place, conn}
	h.serve(made)
	return made
}

func (h *host) serve(t tenant) {
	must(h, h.read(spec.Namespace(t.Place), map[guest.LogTag][]string{dropped: {string(t.Place) + " pkt="}}))
}

func (t tenant) send(count int) {
	for range count {
		_, _ = t.conn.Write([]byte("secret"))
	}
}

func (h *host) text() string {
	text, _ := os.ReadFile(h.settings.File)
	return string(text)
}

func (h *host) awaitLines(t tenant, want int) {
	h.Helper()
	lines := func() int { return strings.Count(h.text(), string(t.Place)+" pkt=") }
	nettest.Eventually(h, fmt.Sprint(want, " lines"), func() bool { return lines() >= want })
	if got := lines(); got != want {
		h.Fatalf("%s has %d lines, want %d", t.Place, got, want)
	}
}

// awaitRead waits until all that was logged is dealt with, and taken off the socket.
func (h *host) awaitRead(t tenant) {
	nettest.Eventually(h, "the socket is empty", func() bool {
		const unsent, unread = `{ n += $3 }`, `$2 == 12 { n += $5 }`
		return t.Sh(h, "awk '%s END { print n }' /proc/net/netfilter/nfnetlink_log; awk '%s END { print n }' /proc/net/netlink", unsent, unread) == "0\n0"
	})
}

func TestALineHasTheStockFormAndTheFileMayBeRotated(t *testing.T) {
	h := newHostWithFile(t)
	tenant := h.newTenant()
	tenant.send(1)
	h.awaitLines(tenant, 1)
	form := regexp.MustCompile(`^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} \d+ INFO neutron_fwaas\S+ \[-\] test\d+ pkt=\S*ipv4\(\S+\)udp\(csum=\d+,dst_port=6000,src_port=\d+,total_length=14\)\n$`)
	if !form.MatchString(h.text()) {
		t.Errorf("the file has %q", h.text())
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", h.role.Guests.Status().PID))
	if err != nil || !strings.Contains(string(status), "CapPrm:\t0000000000000000") || strings.Contains(string(status), "Uid:\t0") {
		t.Errorf("the reader has privileges: %s %v", status, err)
	}

	must(t, os.Rename(h.settings.File, h.settings.File+".1"))
	tenant.send(2)
	h.awaitLines(tenant, 2)

	h.stopReading(spec.Namespace(tenant.Place))
	if readers := tenant.Sh(t, "cat /proc/net/netfilter/nfnetlink_log"); readers != "" {
		t.Errorf("the group is still read: %s", readers)
	}
}

func TestNoLineIsLostInARestartOfEitherProcess(t *testing.T) {
	h := newHostWithFile(t)
	tenant := h.newTenant()
	tenant.send(10)
	h.awaitRead(tenant)

	h.stop()
	tenant.send(2000)
	h.start()
	tenant.send(10)
	h.serve(tenant)
	h.role.Guests.StopUnclaimed()
	h.awaitLines(tenant, 2020)

	for round := range 3 {
		pid := h.role.Guests.Status().PID
		tenant.send(500)
		must(t, unix.Kill(pid, unix.SIGKILL))
		tenant.send(500)
		h.awaitRead(tenant)
		h.awaitLines(tenant, 2020+1000*(round+1))
	}
}

func TestAFloodOverflowsOnlyItsOwnSocket(t *testing.T) {
	const flood = 30_000
	h := newHostWithFile(t)
	loud, quiet := h.newTenant(), h.newTenant()
	loud.send(1)
	h.awaitLines(loud, 1)
	// Nothing can be written meanwhile, however fast this machine is.
	h.output.turn <- struct{}{}
	loud.send(flood)
	quiet.send(25)
	nettest.Eventually(t, "the quiet tenant waits for its turn", func() bool {
		f := h.feeds[spec.Namespace(quiet.Place)]
		if !f.mu.TryLock() {
			return true
		}
		f.mu.Unlock()
		return false
	})
	<-h.output.turn
	h.awaitLines(quiet, 25)
	h.awaitRead(loud)
	loud.send(1)
	h.awaitRead(loud)
	written, lost := h.counts.written.Load(), h.counts.overflowed.Load()
	if lost == 0 || written+lost != flood+27 {
		t.Errorf("of %d packets, %d are written and %d counted as lost", flood+27, written, lost)
	}
	t.Logf("%d lines are written", written)
	text := h.text()
	if after := strings.Count(text[strings.LastIndex(text, string(quiet.Place)+" "):], "\n"); after < 1000 {
		t.Errorf("the quiet tenant has waited for all but %d of the flood's lines", after)
	}
}

func TestAHungDiskHoldsUpOnlyTheLines(t *testing.T) {
	h := newHostWithFile(t)
	must(t, unix.Mkfifo(h.settings.File, 0o600))
	first := h.newTenant()
	first.send(1)
	nettest.Eventually(t, "a write hangs", func() bool { return len(h.output.turn) == 1 })

	second := h.newTenant()
	second.send(1)
	h.serve(first)
	h.stopReading(spec.Namespace(first.Place))
	nettest.Eventually(t, "the hang is a fault", func() bool {
		h.output.mu.Lock()
		h.output.writingSince = h.output.writingSince.Add(-stuckAfter)
		h.output.mu.Unlock()
		return h.output.trouble() != nil
	})

	pipe, err := os.OpenFile(h.settings.File, os.O_RDWR, 0)
	must(t, err)
	defer pipe.Close()
	must(t, pipe.SetReadDeadline(time.Now().Add(time.Minute)))
	lines := bufio.NewReader(pipe)
	for _, tenant := range []tenant{first, second} {
		if line, err := lines.ReadString('\n'); !strings.Contains(line, string(tenant.Place)+" pkt=") {
			t.Errorf("in place of %s's line comes %q, %v", tenant.Place, line, err)
		}
	}
	nettest.Eventually(t, "the fault is over", func() bool { return h.output.trouble() == nil })
}

func TestAFullDiskLosesLinesAndSaysSo(t *testing.T) {
	disk := t.TempDir()
	nettest.Place("").Sh(t, "mount -t tmpfs -o size=8k tmpfs %s", disk)
	t.Cleanup(func() { _ = unix.Unmount(disk, unix.MNT_DETACH) })
	h := newHost(t, Settings{File: filepath.Join(disk, "packets.log")})
	tenant := h.newTenant()
	tenant.send(1000)
	h.awaitRead(tenant)
	whole := uint64(strings.Count(h.text(), "\n"))
	if written, failed := h.counts.written.Load(), h.counts.failed.Load(); written != whole || failed != 1000-whole {
		t.Errorf("%d lines are in the file; %d count as written and %d as failed", whole, written, failed)
	}
	if err := h.output.trouble(); err == nil || !strings.Contains(err.Error(), "no space") {
		t.Errorf("the fault is %v", err)
	}

	nettest.Place("").Sh(t, "mount -o remount,size=1m %s", disk)
	tenant.send(1)
	h.awaitRead(tenant)
	lines := strings.Split(strings.TrimSpace(h.text()), "\n")
	if last := lines[len(lines)-1]; len(last) > len(lines[0])+10 || !strings.HasSuffix(last, ")") || h.output.trouble() != nil {
		t.Errorf("with room again, the last line is %q and the fault %v", last, h.output.trouble())
	}
}

func TestWithoutAFileLinesGoToSyslog(t *testing.T) {
	h := newHost(t, Settings{SyslogSocket: filepath.Join(t.TempDir(), "log")})
	tenant := h.newTenant()
	tenant.send(1)
	nettest.Eventually(t, "the missing socket is a fault", func() bool {
		return strings.Contains(fmt.Sprint(h.output.trouble()), "local_output_log_base")
	})
	for range 2 { // the daemon starts, and restarts
		_ = os.Remove(h.settings.SyslogSocket)
		daemon, err := net.ListenPacket("unixgram", h.settings.SyslogSocket)
		must(t, err)
		must(t, daemon.SetDeadline(time.Now().Add(time.Minute)))
		tenant.send(1)
		message := make([]byte, 1000)
		n, _, err := daemon.ReadFrom(message)
		if !regexp.MustCompile(`^<14>.* netagent\[\d+\]: test\d+ pkt=.*dst_port=6000`).Match(message[:n]) {
			t.Errorf("syslog gets %q, %v", message[:n], err)
		}
		must(t, daemon.Close())
	}
}

func TestTheProcessChoosesNeitherTheHeadNorAFalseTime(t *testing.T) {
	path := filepath.Join(t.TempDir(), "packets.log")
	e := Settings{File: path, RateLimit: 100}.New(nil).(*extension)
	e.Attach(ext.Role{Logger: slog.New(slog.DiscardHandler)})
	f := &feed{output: e.output, counts: &e.counts, rate: e.rates.Tenant(nil)}
	f.heads.Store(&map[guest.LogTag][]string{dropped: {"ours"}})
	recently := time.Now().Add(-time.Hour)
	packets := []guest.LoggedPacket{
		{LogTag: guest.LogTag{Event: neutron.LogAccept, Port: dropped.Port}}, {LogTag: guest.LogTag{Event: "DROP\n"}},
		{LogTag: dropped, Time: recently}, {LogTag: dropped, Time: time.Unix(1, 0)}, {LogTag: dropped, Time: recently.AddDate(100, 0, 0)},
	}
	for range 2 { // as by a process that has missed the answer
		must(t, f.logged(t.Context(), packets))
	}
	text, err := os.ReadFile(path)
	must(t, err)
	var ages []time.Duration
	for line := range strings.Lines(string(text)) {
		at, err := time.ParseInLocation(time.DateTime, line[:len(time.DateTime)], time.Local)
		must(t, err)
		ages = append(ages, time.Since(at).Round(time.Hour))
	}
	if fmt.Sprint(ages) != "[1h0m0s 0s 0s]" || e.counts.unwanted.Load() != 2 {
		t.Errorf("%d packets are unwanted, and the file has:\n%s", e.counts.unwanted.Load(), text)
	}
}

// BenchmarkLines takes packets from the kernel to the file, without the host's limit.
func BenchmarkLines(b *testing.B) {
	const atOnce = 1000
	h := newHostWithFile(b)
	h.rates = budget.NewRatePool(ratesOf(Settings{RateLimit: 1e8}))
	tenant := h.newTenant()
	b.ResetTimer()
	for sent := 0; sent < b.N; sent += atOnce {
		tenant.send(atOnce)
		for h.counts.written.Load()+h.counts.overflowed.Load() < uint64(sent) {
			time.Sleep(time.Millisecond)
		}
	}
	b.ReportMetric(float64(h.counts.written.Load())/b.Elapsed().Seconds(), "lines/s")
}
