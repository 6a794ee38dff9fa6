//go:build amd64 || arm64

package sandbox

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
)

var loopback = net.IPv4(127, 0, 0, 1)

func TestABusyProgramServesHTTP(t *testing.T) {
	if *isChild {
		enter(t)
		serveBusily(t)
		return
	}
	nettest.NeedRoot(t)
	listener := must(net.ListenTCP("tcp", &net.TCPAddr{IP: loopback}))
	child := newChild(t, neededCapabilities, must(listener.File()))
	child.start(t)
	check(listener.Close())
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	body := bytes.Repeat([]byte("guest"), 10_000)
	for range 5 {
		response, err := client.Post("http://"+listener.Addr().String(), "text/plain", bytes.NewReader(body))
		if err != nil {
			t.Fatal(err)
		}
		if echo := must(io.ReadAll(response.Body)); !bytes.Equal(echo, body) {
			t.Errorf("got %d bytes that differ from the %d sent", len(echo), len(body))
		}
		check(response.Body.Close())
		check(child.Process.Signal(unix.SIGSTOP))
		check(unix.Waitid(unix.P_PID, child.Process.Pid, &unix.Siginfo{}, unix.WSTOPPED, nil))
		check(child.Process.Signal(unix.SIGCONT))
	}
	check(child.Process.Signal(unix.SIGTERM))
	child.mustPass(t)
}

func serveBusily(t *testing.T) {
	terminated, stop := signal.NotifyContext(t.Context(), unix.SIGTERM)
	defer stop()
	server := http.Server{ReadTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		t.Run("runtime", exerciseRuntime)
		must(w.Write(must(io.ReadAll(r.Body))))
	})}
	listener := must(net.FileListener(passed(0)))
	go func() { _ = server.Serve(listener) }()
	<-terminated.Done()
	check(server.Shutdown(t.Context()))
}

func exerciseRuntime(t *testing.T) {
	holdThreads(t, 32).each(func() {
		must(rand.Read(make([]byte, 128<<10)))
		<-time.After(time.Millisecond)
	})
	// Only a signal can stop this loop for the collector, unless the race detector adds calls to it.
	var collected atomic.Bool
	spinning := make(chan struct{})
	go func() {
		close(spinning)
		for !collected.Load() {
		}
	}()
	<-spinning
	debug.FreeOSMemory()
	collected.Store(true)
	runtime.SetDefaultGOMAXPROCS()
	check(pprof.Lookup("goroutine").WriteTo(io.Discard, 2))
}

func TestDescriptorsTravelBothWays(t *testing.T) {
	if *isChild {
		enter(t)
		link := must(net.FileConn(passed(0))).(*net.UnixConn)
		watch := receiveDescriptor(link)
		must(watch.Stat())
		if events := make([]byte, 256); !bytes.Contains(events[:must(watch.Read(events))], []byte("written")) {
			t.Error("no event names the file")
		}
		sendDescriptor(link, int(watch.Fd()))
		return
	}
	ours, theirs := socketPair()
	defer ours.Close()
	child := newChild(t, neededCapabilities, theirs)
	child.start(t)
	link := must(net.FileConn(ours)).(*net.UnixConn)
	defer link.Close()
	folder := t.TempDir()
	watch := must(unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC))
	id := must(unix.InotifyAddWatch(watch, folder, unix.IN_CREATE))
	sendDescriptor(link, watch)
	check(unix.Close(watch))
	check(os.WriteFile(folder+"/written", nil, 0o600))
	child.mustPass(t)
	returned := receiveDescriptor(link)
	defer returned.Close()
	if _, err := unix.InotifyRmWatch(int(returned.Fd()), uint32(id)); err != nil {
		t.Errorf("another descriptor came back: %v", err)
	}
}

func sendDescriptor(link *net.UnixConn, fd int) {
	_, _, err := link.WriteMsgUnix([]byte{0}, unix.UnixRights(fd), nil)
	check(err)
}

func receiveDescriptor(link *net.UnixConn) *os.File {
	control := make([]byte, unix.CmsgSpace(4))
	_, length, _, _, err := link.ReadMsgUnix(make([]byte, 1), control)
	check(err)
	messages := must(unix.ParseSocketControlMessage(control[:length]))
	return os.NewFile(uintptr(must(unix.ParseUnixRights(&messages[0]))[0]), "received")
}

func TestPassedSocketsConnectAgainAndAgain(t *testing.T) {
	const rounds, port = 2, 5353
	if *isChild {
		enter(t)
		for range rounds {
			for _, socket := range []int{firstPassed, firstPassed + 1} {
				check(unix.Connect(socket, &unix.SockaddrInet4{Addr: [4]byte(loopback.To4()), Port: port}))
				must(unix.Write(socket, []byte("query")))
				awaitInput(socket)
				answer := make([]byte, 16)
				if got := string(answer[:must(unix.Read(socket, answer))]); got != "answer" {
					t.Errorf("got %q", got)
				}
				check(disconnect(socket))
			}
		}
		return
	}
	nettest.NeedRoot(t)
	datagrams := must(net.ListenUDP("udp", &net.UDPAddr{IP: loopback, Port: port}))
	defer datagrams.Close()
	streams := must(net.ListenTCP("tcp", &net.TCPAddr{IP: loopback, Port: port}))
	defer streams.Close()
	go answerQueries(datagrams, streams)
	unbound := func(kind int) *os.File {
		return os.NewFile(uintptr(must(unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0))), "upstream")
	}
	newChild(t, neededCapabilities, unbound(unix.SOCK_DGRAM), unbound(unix.SOCK_STREAM)).run(t)
}

// answerQueries serves UDP and TCP in turn, until either is closed.
func answerQueries(datagrams *net.UDPConn, streams *net.TCPListener) {
	for query := make([]byte, 16); ; {
		_, from, err := datagrams.ReadFrom(query)
		if err != nil {
			return
		}
		must(datagrams.WriteTo([]byte("answer"), from))
		stream, err := streams.Accept()
		if err != nil {
			return
		}
		must(stream.Read(query))
		must(stream.Write([]byte("answer")))
		check(stream.Close())
	}
}

func awaitInput(socket int) {
	poller := must(unix.EpollCreate1(unix.EPOLL_CLOEXEC))
	defer unix.Close(poller)
	check(unix.EpollCtl(poller, unix.EPOLL_CTL_ADD, socket, &unix.EpollEvent{Events: unix.EPOLLIN}))
	for {
		_, err := unix.EpollWait(poller, make([]unix.EpollEvent, 1), -1)
		if !errors.Is(err, unix.EINTR) {
			check(err)
			return
		}
	}
}

func disconnect(socket int) error {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(socket), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
	return asError(errno)
}
