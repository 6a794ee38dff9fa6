package strongswan

import (
	"context"
	"fmt"
	"maps"
	"net"
	"path/filepath"
	"slices"
	"time"

	"github.com/strongswan/govici/vici"
	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/internal/sockpath"
)

const (
	requestTimeout = 10 * time.Second
	// eventPause bounds the work that a peer can cause by raising and dropping its tunnel.
	eventPause = 100 * time.Millisecond
	// noWait is the timeout with which charon answers before it has heard the peer.
	noWait = -1
)

// session is a VICI connection to one charon. It rests on govici 0.7, whose requests are synchronous: 0.8 can drop the
// items of a listing, and a missing item would count as a tunnel that is down.
type session struct {
	vici *vici.Session
	pid  int
	// commands and events are the library's two sockets, held here for their deadlines.
	commands, events net.Conn
}

// dial reaches the socket in a folder that another user may own, and makes sure that the process is behind it.
func dial(ctx context.Context, folder string, pid int) (*session, error) {
	var conns []net.Conn
	connect := func(context.Context, string, string) (net.Conn, error) {
		dialer := net.Dialer{Timeout: requestTimeout}
		conn, err := sockpath.Use(filepath.Join(folder, viciSocket), func(short string) (net.Conn, error) {
			return dialer.DialContext(ctx, "unix", short)
		})
		if err != nil {
			return nil, err
		}
		conns = append(conns, conn)
		return conn, checkListener(conn.(*net.UnixConn), pid)
	}
	opened, err := vici.NewSession(vici.WithDialContext(connect))
	if err != nil {
		for _, conn := range conns {
			_ = conn.Close()
		}
		return nil, fmt.Errorf("reach charon in %s: %w", folder, err)
	}
	return &session{vici: opened, pid: pid, commands: conns[0], events: conns[1]}, nil
}

func checkListener(conn *net.UnixConn, pid int) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var listener *unix.Ucred
	if err := raw.Control(func(fd uintptr) { listener, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); err != nil {
		return err
	}
	if listener == nil || int(listener.Pid) != pid {
		return fmt.Errorf("another process than %d listens on %s", pid, viciSocket)
	}
	return nil
}

// close does not use the library's, which waits for charon.
func (s *session) close() {
	_ = s.commands.Close()
	_ = s.events.Close()
}

// watch calls changed, from another goroutine, after an SA has come or gone, and a last time when the session has ended.
func (s *session) watch(changed func()) error {
	events := make(chan vici.Event, 1)
	s.vici.NotifyEvents(events)
	_ = s.events.SetDeadline(time.Now().Add(requestTimeout))
	if err := s.vici.Subscribe("child-updown", "ike-updown"); err != nil {
		return fmt.Errorf("listen to charon: %w", err)
	}
	_ = s.events.SetDeadline(time.Time{})
	go func() {
		for open := true; open; time.Sleep(eventPause) {
			_, open = <-events
			panics.Log("the watch of charon", changed)
		}
	}()
	return nil
}

// refusal is charon's answer to a command that it did not carry out. The session can still be used.
type refusal struct{ error }

// call sends a struct with vici tags, or a map of such.
func (s *session) call(command string, request any) (*vici.Message, error) {
	message, err := vici.MarshalMessage(request)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", command, err)
	}
	_ = s.commands.SetDeadline(time.Now().Add(requestTimeout))
	answer, err := s.vici.CommandRequest(command, message)
	switch {
	case err != nil && answer != nil:
		return nil, refusal{fmt.Errorf("charon refuses %s: %v", command, answer.Get("errmsg"))}
	case err != nil:
		return nil, fmt.Errorf("ask charon to %s: %w", command, err)
	}
	return answer, nil
}

func (s *session) tell(command string, request any) error {
	_, err := s.call(command, request)
	return err
}

// named is an item of a listing. Names are not unique.
type named[T any] struct {
	name string
	item T
}

func list[T any](s *session, command, event string) (items []named[T], err error) {
	_ = s.commands.SetDeadline(time.Now().Add(requestTimeout))
	messages, err := s.vici.StreamedCommandRequest(command, event, nil)
	if err != nil {
		return nil, fmt.Errorf("ask charon to %s: %w", command, err)
	}
	for _, message := range messages {
		for _, name := range message.Keys() {
			section, isItem := message.Get(name).(*vici.Message)
			if !isItem {
				continue
			}
			var item T
			if err := vici.UnmarshalMessage(section, &item); err != nil {
				return nil, fmt.Errorf("read charon's answer to %s: %w", command, err)
			}
			items = append(items, named[T]{name, item})
		}
	}
	return items, nil
}

// configs returns the sorted names of each IKE configuration's children, also of those that starter has loaded.
func (s *session) configs() (map[string][]string, error) {
	type child struct {
		Mode string `vici:"mode"`
	}
	type config struct {
		Children map[string]child `vici:"children"`
	}
	listed, err := list[config](s, "list-conns", "list-conn")
	children := map[string][]string{}
	for _, config := range listed {
		children[config.name] = slices.Sorted(maps.Keys(config.item.Children))
	}
	return children, err
}

func (s *session) keys() ([]string, error) {
	answer, err := s.call("get-shared", struct{}{})
	if err != nil {
		return nil, err
	}
	names, _ := answer.Get("keys").([]string)
	return names, nil
}

type ikeSA struct {
	ID           string             `vici:"uniqueid"`
	Version      int                `vici:"version"`
	State        string             `vici:"state"`
	LocalHost    string             `vici:"local-host"`
	RemoteHost   string             `vici:"remote-host"`
	ResponderSPI string             `vici:"responder-spi"`
	Initiator    bool               `vici:"initiator"`
	Queued       []string           `vici:"tasks-queued"`
	Active       []string           `vici:"tasks-active"`
	Children     map[string]childSA `vici:"child-sas"`
}

type childSA struct {
	ID       string   `vici:"uniqueid"`
	Name     string   `vici:"name"`
	State    string   `vici:"state"`
	Protocol string   `vici:"protocol"`
	Cipher   string   `vici:"encr-alg"`
	KeySize  string   `vici:"encr-keysize"`
	Auth     string   `vici:"integ-alg"`
	Local    []string `vici:"local-ts"`
	Remote   []string `vici:"remote-ts"`
}

func (s *session) associations() ([]named[ikeSA], error) {
	return list[ikeSA](s, "list-sas", "list-sa")
}

// selector names what a command is about.
type selector struct {
	Name    string `vici:"name"`
	ID      string `vici:"id"`
	IKE     string `vici:"ike"`
	Child   string `vici:"child"`
	IKEID   string `vici:"ike-id"`
	ChildID string `vici:"child-id"`
	Force   bool   `vici:"force"`
	Timeout int    `vici:"timeout"`
}

func (s *session) loadKey(name string, of *peer) error {
	return s.tell("load-shared", struct {
		ID     string   `vici:"id"`
		Type   string   `vici:"type"`
		Data   string   `vici:"data"`
		Owners []string `vici:"owners"`
	}{name, "IKE", of.key.Reveal(), []string{of.config.LocalRound.ID, of.config.RemoteRound.ID}})
}
