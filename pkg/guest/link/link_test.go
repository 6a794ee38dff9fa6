package link

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

var roomy = Limits{MessageBytes: 4 << 20, Calls: 64}

// connect returns the calling end of a link to handlers.
func connect(t *testing.T, handlers Handlers, limits Limits) *Conn {
	t.Helper()
	near, fd, nearErr := Pair()
	far, farErr := FromFD(fd)
	if err := errors.Join(nearErr, farErr); err != nil {
		t.Fatal(err)
	}
	caller, callee := New(near), New(far)
	var running sync.WaitGroup
	running.Go(func() { _ = caller.Run(nil, roomy) })
	running.Go(func() { _ = callee.Run(handlers, limits) })
	t.Cleanup(func() {
		caller.Close()
		running.Wait()
	})
	return caller
}

type parcel struct {
	Files
	Text string
}

const (
	echo  Call[parcel, parcel] = "echo"
	plain Call[string, string] = "echo"
)

// pipeWith returns the reading end of a pipe that holds text.
func pipeWith(t *testing.T, text string) int {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		t.Error(err)
	}
	_, _ = unix.Write(ends[1], []byte(text))
	CloseFDs(ends[1])
	return ends[0]
}

func TestEachCallKeepsItsOwnDescriptorsAmongLongMessages(t *testing.T) {
	handlers := Handlers{}
	echo.Handle(handlers, func(_ context.Context, p parcel) (parcel, error) { return p, nil })
	conn := connect(t, handlers, roomy)
	var calls sync.WaitGroup
	for i := range 32 {
		calls.Go(func() {
			name := fmt.Sprint(i)
			sent := parcel{Files{[]int{pipeWith(t, name)}}, strings.Repeat(name, i*20_000)}
			defer CloseFDs(sent.FDs...)
			got, err := echo.Do(t.Context(), conn, sent)
			if err != nil || got.Text != sent.Text || len(got.FDs) != 1 {
				t.Errorf("call %d: %d bytes, descriptors %v, error %v", i, len(got.Text), got.FDs, err)
				return
			}
			file := os.NewFile(uintptr(got.FDs[0]), "pipe")
			defer file.Close()
			if text, _ := io.ReadAll(file); string(text) != name {
				t.Errorf("call %d got the descriptor of %q", i, text)
			}
		})
	}
	calls.Wait()
}

func TestDescriptorsThatNobodyAskedForAreClosed(t *testing.T) {
	handlers := Handlers{}
	Call[None, None]("none").Handle(handlers, func(context.Context, None) (None, error) { return None{}, nil })
	plain.Handle(handlers, func(context.Context, string) (string, error) { return "", nil })
	conn := connect(t, handlers, roomy)
	for _, name := range []Call[parcel, None]{"none", "unknown", "echo"} {
		reader, writer, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		_, _ = name.Do(t.Context(), conn, parcel{Files: Files{[]int{int(writer.Fd())}}})
		_ = writer.Close()
		// This ends only when no process holds the writing end.
		if _, err := io.ReadAll(reader); err != nil {
			t.Error(err)
		}
		_ = reader.Close()
	}
}

func TestAFailedCallLeavesTheLinkWorking(t *testing.T) {
	handlers := Handlers{}
	plain.Handle(handlers, func(_ context.Context, text string) (string, error) {
		switch text {
		case "panic":
			panic("boom")
		case "fail":
			return "", errors.New("two\nlines")
		}
		return text, nil
	})
	conn := connect(t, handlers, roomy)
	for text, want := range map[string]string{"panic": "boom", "fail": `two\nlines`} {
		if _, err := plain.Do(t.Context(), conn, text); err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, ErrClosed) {
			t.Errorf("%s: %v", text, err)
		}
	}
	if got, err := plain.Do(t.Context(), conn, "well"); got != "well" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestLimits(t *testing.T) {
	begun, handlers := make(chan struct{}), Handlers{}
	plain.Handle(handlers, func(ctx context.Context, _ string) (string, error) {
		close(begun)
		<-ctx.Done()
		return "", nil
	})
	conn := connect(t, handlers, Limits{MessageBytes: 100, Calls: 1})
	first := make(chan error)
	go func() {
		_, err := plain.Do(t.Context(), conn, "")
		first <- err
	}()
	<-begun
	if _, err := plain.Do(t.Context(), conn, ""); err == nil || !strings.Contains(err.Error(), "too many") {
		t.Errorf("one call too many: %v", err)
	}
	if _, err := plain.Do(t.Context(), conn, strings.Repeat("x", 100)); !errors.Is(err, ErrClosed) {
		t.Errorf("a message that is too long: %v", err)
	}
	if err := <-first; !errors.Is(err, ErrClosed) {
		t.Errorf("the call that was under way: %v", err)
	}
}

func TestACallerThatGivesUpEndsItsHandler(t *testing.T) {
	ctx, giveUp := context.WithCancel(t.Context())
	ended, handlers := make(chan struct{}), Handlers{}
	plain.Handle(handlers, func(ctx context.Context, _ string) (string, error) {
		giveUp()
		<-ctx.Done()
		close(ended)
		return "", nil
	})
	conn := connect(t, handlers, roomy)
	if _, err := plain.Do(ctx, conn, ""); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	<-ended
}

// An agent of any later build must be able to take the sockets from this build's process, and the other way round.
func TestTheCallsBetweenBuildsKeepTheirForm(t *testing.T) {
	near, fd, err := Pair()
	if err != nil {
		t.Fatal(err)
	}
	far := os.NewFile(uintptr(fd), "far")
	defer far.Close()
	conn := New(near)
	go func() { _ = conn.Run(nil, roomy) }()
	defer conn.Close()

	const (
		key  = `"service":"dhcp","namespace":"qdhcp-1","device":"tap1"`
		list = `{"endpoints":[{` + key + `,"bindings":[{"kind":"DHCP","address":"0.0.0.0:67","device_index":7}]}]}`
	)
	go func() {
		for i, step := range []struct{ name, question, answer string }{
			{"sockets", "0", list}, {"stop", `{` + key + `,"ending":"finish"}`, "{}"}, {"exit", "{}", "{}"}, {"release", "{}", "true"},
		} {
			id := byte(i + 1)
			want := append([]byte{0, 0, 0, byte(len(step.name + step.question)), 0, 0, 0, id, 0, byte(len(step.name))}, step.name+step.question...)
			got := make([]byte, len(want))
			if _, err := io.ReadFull(far, got); err != nil || !bytes.Equal(got, want) {
				t.Errorf("got %q, want %q", got, want)
			}
			_, _ = far.Write(append([]byte{0, 0, 0, byte(len(step.answer)), 0, 0, 0, id, 1, 0}, step.answer...))
		}
	}()
	held, err := Sockets.Do(t.Context(), conn, 0)
	if got := fmt.Sprint(held.Endpoints[0].Key, held.Endpoints[0].Bindings, held.Endpoints[0].Bindings[0].DeviceIndex); got != "dhcp on tap1 in qdhcp-1 [DHCP 0.0.0.0:67] 7" {
		t.Fatalf("got %s, %v", got, err)
	}
	_, stopErr := Stop.Do(t.Context(), conn, Stopping{held.Endpoints[0].Key, Finish})
	_, exitErr := Exit.Do(t.Context(), conn, None{})
	released, releaseErr := Release.Do(t.Context(), conn, None{})
	if err := errors.Join(stopErr, exitErr, releaseErr); err != nil || !released {
		t.Errorf("released: %t, %v", released, err)
	}
}

func TestNothingIsSentBetweenALinksEndAndItsSocketsClose(t *testing.T) {
	own, other, err := Pair()
	if err != nil {
		t.Fatal(err)
	}
	defer CloseFDs(other)
	conn := New(own)
	defer conn.Close()
	conn.end(ErrClosed)
	if err := conn.send(t.Context(), frame{kind: cancelFrame}); !errors.Is(err, ErrClosed) {
		t.Errorf("got %v", err)
	}
}
