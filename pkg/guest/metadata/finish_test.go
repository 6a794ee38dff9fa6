package metadata_test

import (
	"io"
	"net"
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/metadata"
	"netagent/pkg/guest/socket"
	agent "netagent/pkg/metadata"
)

type finisher interface {
	Finish() <-chan struct{}
	Close()
}

// door is a socket that one server after another serves.
type door struct {
	serve func(*metadata.Server) finisher
	// ask sends heldRequest.
	ask func() net.Conn
}

func eachDoor(t *testing.T, test func(*testing.T, door)) {
	t.Run("guests", func(t *testing.T) {
		n := newTenant(t, run(t, agent.Options{}), guest.MetadataEndpoint{NetworkID: red})
		n.listener.Close()
		held := n.open()
		defer socket.Close(held...)
		test(t, door{
			serve: func(s *metadata.Server) finisher { return must(s.Start("", n.endpoint, duplicates(held...))) },
			ask:   func() net.Conn { return n.send(t, heldRequest) },
		})
	})
	t.Run("proxies", func(t *testing.T) {
		held := newProxySocket(t)
		test(t, door{
			serve: func(s *metadata.Server) finisher { return held.serve(t, s) },
			ask:   func() net.Conn { return sendAsProxy(t, held) },
		})
	})
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

func expectAnswers(t *testing.T, conns ...net.Conn) {
	t.Helper()
	for i, conn := range conns {
		if got := ending(t, conn); !strings.Contains(got, "red-vm") {
			t.Fatalf("connection %d got %q", i+1, got)
		}
	}
}

func TestAHandOverLosesNoConnection(t *testing.T) {
	eachDoor(t, func(t *testing.T, d door) {
		nova, release := heldNova(t)
		options := agent.Options{Server: new(cloud), Nova: nova}
		old, next := run(t, options), run(t, options)
		leaving := d.serve(old)
		const waiting = 5
		var accepted []net.Conn
		for range metadata.ConnectionsPerSource + waiting {
			accepted = append(accepted, d.ask())
		}
		nettest.Eventually(t, "they wait", func() bool { return old.Waiting() == waiting })
		done := leaving.Finish()
		late := d.ask()
		if isClosed(done) {
			t.Error("done with connections open")
		}
		release()
		expectAnswers(t, accepted...)
		nettest.Eventually(t, "it is done", func() bool { return isClosed(done) })
		d.serve(next)
		expectAnswers(t, late)
		if got := count(next, metadata.Answered); got != 1 {
			t.Errorf("the next server answered %d", got)
		}
	})
}

func TestCloseCutsAFinishShort(t *testing.T) {
	eachDoor(t, func(t *testing.T, d door) {
		nova, _ := heldNova(t)
		s := run(t, agent.Options{Server: new(cloud), Nova: nova})
		leaving, conn := d.serve(s), d.ask()
		nettest.Eventually(t, "it is served", func() bool { return s.Connections() == 1 })
		done := leaving.Finish()
		leaving.Close()
		if got := ending(t, conn); strings.Contains(got, "200 OK") || !isClosed(done) {
			t.Errorf("got %q; done: %v", got, isClosed(done))
		}
	})
}

func TestFinishAwaitsARequestThatIsStillToCome(t *testing.T) {
	s := run(t, agent.Options{Server: new(cloud), Nova: newNova(t)})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red})
	conn := n.send(t, "")
	nettest.Eventually(t, "it is accepted", func() bool { return s.Connections() == 1 })
	n.listener.Finish()
	if sockets := n.inside.Sh(t, "ss -Hltn"); sockets != "" {
		t.Errorf("still open: %s", sockets)
	}
	must(io.WriteString(conn, heldRequest))
	expectAnswers(t, conn)
}
