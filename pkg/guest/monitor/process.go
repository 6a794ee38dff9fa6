package monitor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/internal/sockpath"
	"netagent/pkg/guest"
	"netagent/pkg/guest/link"
)

const (
	// answerTimeout is how long a process may leave a call unanswered before it counts as hung.
	answerTimeout = 20 * time.Second
	// exitTimeout outlasts the wait of a process for its last requests.
	exitTimeout = 150 * time.Second
)

// processLimits leave room for a metadata request's body, and for all the requests that the guests' own limits allow.
var processLimits = link.Limits{MessageBytes: 256 << 10, Calls: 2 * maxHostQueries}

// process is a guest-services process.
type process struct {
	conn *link.Conn
	pid  int
	// handle is nil if the process is not in our view.
	handle *os.Process
	// path is where it listens.
	path string

	isPredecessor bool
	// inherited counts the endpoints that a predecessor still serves.
	inherited atomic.Int64
	dismissed atomic.Bool
}

func (p *process) alive() bool { return p != nil && !p.conn.Lost() }

func (p *process) kill() {
	p.conn.Close()
	if p.handle != nil {
		_ = p.handle.Kill()
		_ = os.Remove(p.path)
	}
}

// call ends a process that is hung.
func call[Question, Answer any](p *process, name link.Call[Question, Answer], question Question) (Answer, error) {
	ctx, cancel := context.WithTimeout(context.Background(), answerTimeout)
	defer cancel()
	answer, err := name.Do(ctx, p.conn, question)
	if errors.Is(err, context.DeadlineExceeded) {
		p.kill()
		err = fmt.Errorf("%w: the process gave no answer in %s", link.ErrClosed, answerTimeout)
	}
	return answer, err
}

func (p *process) stop(key guest.Key, ending link.Ending) {
	if _, err := call(p, link.Stop, link.Stopping{Key: key, Ending: ending}); err != nil {
		p.conn.Close()
	}
	p.countInherited(-1)
}

// countInherited dismisses a predecessor that has no endpoint left.
func (p *process) countInherited(change int64) {
	if !p.isPredecessor || p.inherited.Add(change) > 0 || p.dismissed.Swap(true) {
		return
	}
	go panics.Log("the dismissal of a process", func() {
		_, _ = call(p, link.Exit, link.None{})
		select {
		case <-p.conn.Life().Done():
		case <-time.After(exitTimeout):
			p.kill()
		}
	})
}

// start runs this very binary, even if its file has been replaced. The process drops its privileges by itself, before
// it is given a socket.
func (m *Monitor) start() (*process, error) {
	listener, path, err := m.options.Home.listen()
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	defer os.Remove(path)
	own, theirs, err := link.Pair()
	if err != nil {
		return nil, err
	}
	p := &process{conn: link.New(own)}
	command, log, err := m.spawn(listener, os.NewFile(uintptr(theirs), "link"))
	if err != nil {
		p.conn.Close()
		return nil, err
	}
	p.pid, p.handle, p.path = command.Process.Pid, command.Process, m.options.Home.pathOf(command.Process.Pid)
	lastLine := make(chan string, 1)
	go panics.Log("the log of the guest-services process", func() {
		defer log.Close()
		lastLine <- relayLog(log, m.options.Logger.With("process", link.Command))
		_ = command.Wait()
		_ = os.Remove(p.path)
	})
	p.dismissed.Store(true) // a failed start is told by its error
	go m.attend(p)
	if err := errors.Join(os.Rename(path, p.path), m.configure(p)); err != nil {
		p.kill()
		if line := <-lastLine; line != "" {
			err = fmt.Errorf("%.200q", line)
		}
		return nil, err
	}
	p.dismissed.Store(false)
	return p, nil
}

func (m *Monitor) spawn(listener, agent *os.File) (_ *exec.Cmd, log *os.File, _ error) {
	defer agent.Close()
	inotify, err := m.signs.file()
	if err != nil {
		return nil, nil, err
	}
	defer inotify.Close()
	log, stderr, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	defer stderr.Close()
	command := &exec.Cmd{
		Path: "/proc/self/exe", Args: commandLine, Env: []string{}, Dir: "/", Stderr: stderr,
		ExtraFiles:  []*os.File{listener, agent, inotify},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWNET},
	}
	if m.options.KeepNetwork {
		command.SysProcAttr.Cloneflags = 0
	}
	if m.options.KeepUser {
		command.Env = []string{link.KeepUser}
	}
	if err := command.Start(); err != nil {
		return nil, nil, errors.Join(err, log.Close())
	}
	return command, log, nil
}

var commandLine = []string{"netagent", link.Command}

func (m *Monitor) configure(p *process) error {
	log := m.options.Logger
	configuration := link.Configuration{Settings: m.options.Settings, LogLevel: m.logLevel()}
	if configuration.HostResolver {
		configuration.HostResolvers = m.resolvers.Servers()
	}
	sandbox, err := call(p, link.Configure, configuration)
	if err == nil {
		log.Info("the guest-services process runs", "pid", p.pid, "landlock", sandbox.Landlock)
	}
	return err
}

func dial(path string) (*link.Conn, error) {
	conn, err := sockpath.Use(path, func(short string) (*net.UnixConn, error) {
		return net.DialUnix("unix", nil, &net.UnixAddr{Name: short, Net: "unix"})
	})
	if err != nil {
		return nil, err
	}
	return link.New(conn), nil
}
