// Package server is the guest-services process. It reads every packet from guests, in a sandbox, on sockets that an
// agent has passed to it, and goes on when that agent has ended. The next agent takes the sockets over for a process of
// its own, and has this one finish.
package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"os"
	"os/signal"
	"os/user"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/memory"
	"netagent/internal/panics"
	"netagent/internal/wait"
	"netagent/pkg/guest"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/server/sandbox"
)

const (
	// account is the user to run as. A host without it gets unassignedID, which no distribution hands out.
	account      = "netagent"
	unassignedID = 65529
	// finishTimeout bounds the wait for the requests under way at a hand-over.
	finishTimeout = 2 * time.Minute
	// signMemory covers a successor that starts while the agent exits, or before this process has noticed that.
	signMemory = wait.ExitGrace + 5*time.Second
)

// agentLimits are loose, since the agent is root.
var agentLimits = link.Limits{MessageBytes: math.MaxInt32, Calls: math.MaxUint16}

type server struct {
	log      *slog.Logger
	logLevel slog.LevelVar
	landlock bool
	agents   agents
	signs    *signWatch
	table    table
	// protocols is nil before Configure.
	protocols atomic.Pointer[protocols]
	memory    memory.Releaser
	exit      context.CancelFunc
	// signedAt is when a foreign sign last came while an agent was attached.
	signedAt atomic.Pointer[time.Time]
	// succeeded is set once a later agent has attached, whose own start is such a sign.
	succeeded atomic.Bool
}

// Run makes this process the guest-services process, and returns when that should exit.
func Run() error {
	if listens, err := unix.GetsockoptInt(link.ListenerFD, unix.SOL_SOCKET, unix.SO_ACCEPTCONN); err != nil || listens == 0 {
		return errors.New("only the daemon can start " + link.Command)
	}
	s := &server{table: table{entries: map[guest.Key]*entry{}}}
	s.log = slog.New(slog.NewJSONHandler(droppingStderr{}, &slog.HandlerOptions{Level: &s.logLevel}))
	slog.SetDefault(s.log)
	if err := s.confine(); err != nil {
		return err
	}
	listenerFile := os.NewFile(link.ListenerFD, "listener")
	listener, listenerErr := net.FileListener(listenerFile)
	starter, starterErr := link.FromFD(link.AgentFD)
	if err := errors.Join(listenerErr, starterErr, listenerFile.Close()); err != nil {
		return err
	}
	ctx, exit := signal.NotifyContext(context.Background(), unix.SIGTERM, os.Interrupt)
	defer exit()
	s.exit = exit
	s.signs = watchSigns(link.InotifyFD, s.heed)
	go s.serve(starter, true)
	go s.accept(ctx, listener)
	<-ctx.Done()
	s.table.close()
	return nil
}

func (s *server) confine() error {
	// A hang-up is meant for the agent, and the agent may have closed the log.
	signal.Ignore(unix.SIGHUP, unix.SIGPIPE)
	_ = os.WriteFile("/proc/self/comm", []byte("netagent-guests"), 0)
	memory.Tune()
	runtime.MemProfileRate = 0 // nobody can ask this process for a profile
	uid, gid := unassignedID, unassignedID
	if found, err := user.Lookup(account); err == nil {
		uid, _ = strconv.Atoi(found.Uid)
		gid, _ = strconv.Atoi(found.Gid)
	}
	err := errors.Join(unix.SetNonblock(unix.Stderr, true), unix.SetNonblock(link.InotifyFD, true))
	if err == nil && slices.Contains(os.Environ(), link.KeepUser) {
		s.landlock, err = sandbox.EnterAsIs()
	} else if err == nil {
		s.landlock, err = sandbox.Enter(uid, gid)
	}
	if err != nil {
		return fmt.Errorf("enter the sandbox: %w", err)
	}
	return nil
}

// droppingStderr loses a line rather than hold up a guest, when the agent does not read.
type droppingStderr struct{}

func (droppingStderr) Write(line []byte) (int, error) { return unix.Write(unix.Stderr, line) }

func (s *server) accept(ctx context.Context, listener net.Listener) {
	for ctx.Err() == nil {
		if conn, err := listener.Accept(); err != nil {
			wait.For(ctx, 100*time.Millisecond) // out of descriptors
		} else {
			go s.serve(conn.(*net.UnixConn), false)
		}
	}
}

// serve answers one agent, or one `netagent release`.
func (s *server) serve(socket *net.UnixConn, isStarter bool) {
	conn := link.New(socket)
	if isStarter {
		s.agents.attach(conn)
	}
	_ = conn.Run(s.handlers(conn), agentLimits)
	// What the agent wrote before it ended is no sign.
	s.signs.catchUp()
	if !s.agents.detach(conn) {
		return
	}
	if at := s.signedAt.Load(); at != nil && time.Since(*at) < signMemory && !s.succeeded.Load() {
		s.exit()
	}
	panics.Log("the agent's leaving", s.table.agentLeft)
	if s.table.await(finishTimeout) && !s.agents.present() {
		s.exit()
	}
}

func (s *server) handlers(conn *link.Conn) link.Handlers {
	handlers := link.Handlers{}
	link.Sockets.Handle(handlers, func(_ context.Context, from int) (link.Held, error) {
		s.succeeded.Store(true)
		s.agents.attach(conn)
		return s.table.held(from)
	})
	link.Stop.Handle(handlers, func(_ context.Context, stopping link.Stopping) (link.None, error) {
		s.table.stop(stopping.Key, stopping.Ending)
		return link.None{}, nil
	})
	link.Exit.Handle(handlers, func(context.Context, link.None) (link.None, error) {
		go func() {
			s.table.await(finishTimeout)
			s.exit()
		}()
		return link.None{}, nil
	})
	link.Release.Handle(handlers, func(context.Context, link.None) (bool, error) {
		if s.agents.present() {
			return false, nil
		}
		s.table.close()
		context.AfterFunc(conn.Life(), s.exit)
		return true, nil
	})
	link.Configure.Handle(handlers, func(_ context.Context, configuration link.Configuration) (link.Sandbox, error) {
		s.logLevel.Set(configuration.LogLevel)
		configured, err := newProtocols(configuration, &s.agents, s.log)
		s.protocols.Store(configured)
		return link.Sandbox{Landlock: s.landlock}, err
	})
	link.SetLogLevel.Handle(handlers, func(_ context.Context, level slog.Level) (link.None, error) {
		s.logLevel.Set(level)
		return link.None{}, nil
	})
	link.Start.Handle(handlers, func(_ context.Context, starting link.Starting) (link.None, error) {
		return link.None{}, s.table.start(starting, s.protocols.Load().start)
	})
	link.Update.Handle(handlers, func(_ context.Context, change link.Change) (link.None, error) {
		return link.None{}, s.table.update(change)
	})
	link.ReleaseMemory.Handle(handlers, func(context.Context, link.None) (link.None, error) {
		s.memory.Release()
		return link.None{}, nil
	})
	link.Report.Handle(handlers, func(context.Context, link.None) (map[guest.Service]link.Counters, error) {
		return s.protocols.Load().counters(), nil
	})
	link.Explain.Handle(handlers, func(_ context.Context, client link.Client) (link.Explanation, error) {
		return s.table.explain(client)
	})
	return handlers
}

// heed makes way for a stock agent, or for a netagent that knows of no such process.
func (s *server) heed(sign link.Sign) {
	switch known, found := s.table.findSign(sign); {
	case found && !s.agents.present():
		s.exit()
	case known.Foreign:
		s.signedAt.Store(new(time.Now()))
	}
}
