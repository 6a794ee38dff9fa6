package metadata

import (
	"net"
	"path/filepath"
	"testing"
	"time"

	"netagent/internal/nettest"
)

func TestARequestWaitsThroughARestartOfTheMetadataAgent(t *testing.T) {
	r := &redialer{path: filepath.Join(t.TempDir(), "proxy")}
	dial := func() error {
		conn, err := r.dial(t.Context(), "", "")
		if err == nil {
			err = conn.Close()
		}
		return err
	}
	listen := func() net.Listener {
		listener, err := net.Listen("unix", r.path)
		check(t, err)
		return listener
	}
	if dial() == nil || !r.missedAt.IsZero() {
		t.Error("an agent that never answered is waited for")
	}
	first := listen()
	check(t, dial())
	check(t, first.Close())

	dialed := make(chan error)
	go func() { dialed <- dial() }()
	nettest.Eventually(t, "the agent is missed", func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return !r.missedAt.IsZero()
	})
	second := listen()
	check(t, <-dialed)

	check(t, second.Close())
	r.missedAt = time.Now().Add(-connectGrace)
	if dial() == nil {
		t.Error("nothing listens, and yet a dial succeeds")
	}
}
