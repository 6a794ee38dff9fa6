package child

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/pkg/netutil/child/environ"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	startTimeout = 20 * time.Second
	stderrLimit  = 4096
)

func (p Process) start(ctx context.Context, ns spec.Namespace, argv []string) error {
	if !p.describes(strings.Join(argv, " ")) {
		return fmt.Errorf("start %q: the command line lacks the marker %q or the program %q", argv, p.Marker, p.Program)
	}
	if running, err := p.Running(); running || err != nil {
		return err
	}
	// Its pid file may have gone with a container.
	if err := p.unseenIn(ns); err != nil {
		return err
	}
	stderr, err := newBoundedFile()
	if err != nil {
		return fmt.Errorf("start %s: %w", argv[0], err)
	}
	defer stderr.Close()
	if err := p.launch(ctx, ns, argv, stderr); err != nil {
		said := make([]byte, stderrLimit)
		_, _ = stderr.ReadAt(said, 0)
		said = bytes.Trim(said, "\x00 \n")
		if len(said) > 0 {
			err = fmt.Errorf("%w: %s", err, said)
		}
		return fmt.Errorf("start %s in %s: %w", argv[0], ns, err)
	}
	return nil
}

func (p Process) launch(ctx context.Context, ns spec.Namespace, argv []string, stderr *os.File) error {
	// Some daemons refuse to start while their pid file names any live process.
	if err := p.removePIDFile(); err != nil {
		return err
	}
	command := exec.Command(argv[0], argv[1:]...) //nolint:noctx // The daemon outlives every context.
	command.Dir, command.Stderr = p.Dir, stderr
	command.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if os.Geteuid() != 0 {
		// As under the stock agents' sudo. Only if it starts as root does dnsmasq become nobody, and drop its capabilities.
		command.SysProcAttr.Credential = &syscall.Credential{}
	}
	command.Env = environ.Minimal()
	start := func() error {
		if err := namespace.BindForChildren(p.Binds); err != nil {
			return err
		}
		return command.Start()
	}
	if err := namespace.Do(ns, start); err != nil {
		return err
	}
	exited := make(chan error, 1)
	go func() { exited <- panics.Catch(func() error { return reap(command) }) }()

	var err error
	if p.Foreground {
		err = renameio.WriteFile(p.PIDFile, []byte(strconv.Itoa(command.Process.Pid)+"\n"), 0o644)
	}
	if err == nil {
		err = p.awaitPIDFile(ctx, exited)
	}
	if err != nil {
		_ = command.Process.Kill()
	}
	return err
}

// reap is command.Wait without a thread held for the life of a program that stays in the foreground.
func reap(command *exec.Cmd) error {
	if process, err := openPID(command.Process.Pid); err == nil {
		_ = process.wait(context.Background())
		process.close()
	}
	return command.Wait()
}

func (p Process) awaitPIDFile(ctx context.Context, exited <-chan error) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	backoff := retry.Backoff{First: time.Millisecond, Max: 100 * time.Millisecond}
	for {
		select {
		case err := <-exited:
			if err != nil {
				return err
			} else if p.Foreground {
				return errors.New("it ended at once")
			}
			backoff.Reset()
		case <-time.After(backoff.Next()):
		case <-ctx.Done():
			return fmt.Errorf("%s names no running process: %w", p.PIDFile, ctx.Err())
		}
		// A look that fails is tried again, since giving up kills the daemon.
		if running, _ := p.Running(); running {
			return nil
		}
	}
}

// newBoundedFile makes a file in memory that cannot grow. Unlike a pipe, it does not kill a daemon that writes to it
// after the agent has gone.
func newBoundedFile() (*os.File, error) {
	fd, err := unix.MemfdCreate("stderr", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "stderr")
	err = file.Truncate(stderrLimit)
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_GROW)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
