package dns

import (
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	mdns "github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/guest/socket"
)

// descriptors counts this process's sockets in the DHCP port's namespace.
func (n *tenant) descriptors() (count int) {
	cookie := n.needs("tap0").NamespaceCookie
	for _, entry := range must(os.ReadDir("/proc/self/fd")) {
		found, err := unix.GetsockoptUint64(must(strconv.Atoi(entry.Name())), unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		if err == nil && found == cookie {
			count++
		}
	}
	return count
}

func duplicates(sockets []socket.Bound) []socket.Bound {
	sockets = slices.Clone(sockets)
	for i := range sockets {
		sockets[i].FD = must(unix.FcntlInt(uintptr(sockets[i].FD), unix.F_DUPFD_CLOEXEC, 0))
	}
	return sockets
}

func TestCloseLeavesNoDescriptor(t *testing.T) {
	r := run(t, New(upstreams("10.0.0.53", "fd00::10")))
	n := newTenant(t, r)
	u := newUpstream(t, n.guest, "10.0.0.53:53", silent)
	newUpstream(t, n.guest, "[fd00::10]:53", silent)
	n.stopAgent(t)
	udp, tcp := n.dial(t, "udp"), n.dial(t, "tcp")
	send(t, udp, "example.org.")
	send(t, tcp, "a.test.", "b.test.", "c.test.", "d.test.", "e.test.", "f.test.", "g.test.", "h.test.")
	nettest.Eventually(t, "the queries are read", func() bool {
		return len(u.hearings()) > 0 && r.forwards.Held()+int(count(r, failed)) >= 9
	})
	n.server.Close()
	if left := n.descriptors(); left != 0 {
		t.Errorf("%d descriptors are left", left)
	}
	if answer := receive(udp); answer.Rcode != mdns.RcodeServerFailure {
		t.Errorf("got %v", answer)
	}
	<-n.server.Finish()
}

func TestStartTakesOverWhicheverSocketsItGets(t *testing.T) {
	r := run(t, New(upstreams("10.0.0.53")))
	n := newTenant(t, r, "web 10.0.0.10")
	n.server.Close()
	n.agentAway.Store(true)

	sockets := n.listen(t, "tap0")
	sockets = append(sockets, duplicates(sockets)...)
	sockets[2].Kind = socket.ICMPv6
	if _, err := r.Start(n.endpoint, sockets, n.spares); err == nil || n.descriptors() != 0 {
		t.Fatalf("a wrong kind left %d descriptors: %v", n.descriptors(), err)
	}

	sockets = n.listen(t, "tap0")
	socket.Close(sockets[0])
	n.start(t, r, sockets[1:])
	n.expect(t, "+tcp web.", "NOERROR 10.0.0.10")
}

func TestFinishAnswersWhatItHasAndLeavesTheRest(t *testing.T) {
	r := run(t, New(upstreams("10.0.0.53")))
	n := newTenant(t, r, "web 10.0.0.10")
	var deaf atomic.Bool
	deaf.Store(true)
	newUpstream(t, n.guest, "10.0.0.53:53", unless(&deaf, always("60 A 192.0.2.1")))
	n.server.Close()
	sockets := n.listen(t, "tap0")
	n.start(t, r, duplicates(sockets))

	forwarded, accepted := n.dial(t, "udp"), n.dial(t, "tcp")
	nettest.Eventually(t, "the connection is accepted", func() bool { return r.connections.Held() == 1 })
	send(t, forwarded, "example.org.")
	nettest.Eventually(t, "the query is read", func() bool { return r.forwards.Held() == 1 })
	done := n.server.Finish()
	late := []*mdns.Conn{n.dial(t, "udp"), n.dial(t, "tcp")}
	for _, conn := range late {
		send(t, conn, "web.")
	}
	deaf.Store(false)
	if !answered(t, accepted, "example.com.") || len(receive(forwarded).Answer) != 1 {
		t.Error("a query under way was not answered")
	}
	_ = accepted.Close()
	<-done
	if left := n.descriptors(); left != len(sockets) || count(r, local) != 0 {
		t.Errorf("%d descriptors are left, and the outcomes are %v", left, r.Outcomes())
	}

	n.start(t, r, sockets)
	for _, conn := range late {
		if answer := receive(conn); len(answer.Answer) != 1 {
			t.Errorf("the next server gave %v", answer)
		}
	}
}

func TestFinishEndsAConnectionThatIsNeverIdle(t *testing.T) {
	t.Parallel()
	n := newTenant(t, run(t, New(upstreams())), "web 10.0.0.10")
	conn := n.dial(t, "tcp")
	answered(t, conn, "web.")
	done := n.server.Finish()
	nettest.Eventually(t, "the connection ends", func() bool {
		_ = conn.SetDeadline(time.Now().Add(time.Minute))
		_ = conn.WriteMsg(question("web.", mdns.TypeA))
		_, err := conn.ReadMsg()
		return errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET)
	})
	<-done
}

func TestCloseCutsFinishShort(t *testing.T) {
	n := newTenant(t, run(t, New(upstreams())), "web 10.0.0.10")
	answered(t, n.dial(t, "tcp"), "web.")
	done := n.server.Finish()
	n.server.Close()
	if left := n.descriptors(); left != 0 {
		t.Errorf("%d descriptors are left", left)
	}
	<-done
}
