package dnsmasq

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/miekg/dns"
	"github.com/prometheus/procfs"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	// probeInterval is how often an idle dnsmasq is asked whether it answers.
	probeInterval = 15 * time.Second
	// stallTimeout is how long dnsmasq may be silent without working.
	stallTimeout = 10 * time.Second
	// pollInterval is the step of every wait for dnsmasq, and resendInterval the time between two unanswered probes.
	pollInterval   = 100 * time.Millisecond
	resendInterval = time.Second
)

var (
	errDied = errors.New("dnsmasq died")
	errHung = errors.New("dnsmasq is hung")
)

// cpuLimit is the processor time after which a silent dnsmasq counts as looping. Reading its files takes it a time
// that grows with the square of the number of ports.
func cpuLimit(ports int) time.Duration {
	return 15*time.Second + time.Duration(ports)*time.Duration(ports)*4*time.Microsecond
}

func statOf(pid int) (stat procfs.ProcStat, err error) {
	process, err := procfs.NewProc(pid)
	if err == nil {
		stat, err = process.Stat()
	}
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, syscall.ESRCH) || stat.State == "Z" {
		return stat, errDied
	}
	return stat, err
}

// hangLimits tell a slow dnsmasq from a hung one.
type hangLimits struct{ stall, cpu time.Duration }

// await calls done, which must itself wait a little, until it is true or the process has died or hangs.
func (p hangLimits) await(ctx context.Context, pid int, done func() bool) error {
	last, err := statOf(pid)
	cpuAtStart := last.CPUTime()
	workedAt := time.Now()
	for err == nil && !done() {
		var now procfs.ProcStat
		now, err = statOf(pid)
		if err != nil {
			break
		}
		if now.State == "R" || now.CPUTime() != last.CPUTime() {
			workedAt = time.Now()
		}
		last = now
		switch {
		case time.Since(workedAt) > p.stall:
			err = fmt.Errorf("%w: it has neither answered nor run for %v", errHung, p.stall)
		case now.CPUTime()-cpuAtStart > p.cpu.Seconds():
			err = fmt.Errorf("%w: it has run for %v without answering", errHung, p.cpu.Round(time.Second))
		default:
			err = context.Cause(ctx)
		}
	}
	return err
}

// probe asks dnsmasq, over its namespace's loopback, a question that it never forwards. One loop of dnsmasq's serves
// DNS and DHCP, and guests cannot fill this socket's queue.
type probe struct {
	// conn is nil if the namespace gave no socket.
	conn   net.Conn
	sentAt time.Time
}

type probeResult int

const (
	silent probeResult = iota
	answered
	// unreachable tells nothing of dnsmasq, since dnsmasq_config_file may turn its DNS off.
	unreachable
)

func newProbe(ctx context.Context, ns spec.Namespace) *probe {
	conn, _ := namespace.Dial(ctx, ns, "udp", netip.MustParseAddrPort("127.0.0.1:53"))
	return &probe{conn: conn}
}

func (p *probe) close() {
	if p.conn != nil {
		_ = p.conn.Close()
	}
}

// ask waits up to timeout for an answer to this question or an earlier one.
func (p *probe) ask(timeout time.Duration) probeResult {
	if p.conn == nil {
		return unreachable
	}
	err := p.conn.SetDeadline(time.Now().Add(timeout))
	conn := dns.Conn{Conn: p.conn}
	if err == nil && time.Since(p.sentAt) > resendInterval {
		p.sentAt = time.Now()
		err = conn.WriteMsg(&dns.Msg{Question: []dns.Question{{Name: "version.bind.", Qtype: dns.TypeTXT, Qclass: dns.ClassCHAOS}}})
	}
	if err == nil {
		_, err = conn.ReadMsgHeader(nil)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return silent
	}
	p.sentAt = time.Time{}
	if err != nil {
		return unreachable
	}
	return answered
}

// responsive is ask, and judges by the state of the process where it cannot be asked.
func (p *probe) responsive(pid int, timeout time.Duration) bool {
	result := p.ask(timeout)
	if result != unreachable {
		return result == answered
	}
	stat, _ := statOf(pid)
	stopped := stat.State == "T" || stat.State == "t"
	if stopped {
		time.Sleep(timeout)
	}
	return !stopped
}

// Responsive reports whether the dnsmasq that has this pid, in this namespace, answers within a few seconds.
func Responsive(ctx context.Context, ns spec.Namespace, pid int) bool {
	p := newProbe(ctx, ns)
	defer p.close()
	return p.responsive(pid, 2*time.Second)
}
