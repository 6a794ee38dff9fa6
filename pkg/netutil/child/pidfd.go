package child

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// pidFD refers to one process for good, whatever becomes of its number.
type pidFD struct{ file *os.File }

func openPID(pid int) (pidFD, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	// EINVAL and ENOENT: the number is a thread's.
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return pidFD{}, errNotRunning
	} else if err != nil {
		return pidFD{}, fmt.Errorf("open process %d: %w", pid, err)
	}
	// Go's poller takes on a descriptor only if it does not block.
	if err := unix.SetNonblock(fd, true); err != nil {
		return pidFD{}, errors.Join(err, unix.Close(fd))
	}
	return pidFD{os.NewFile(uintptr(fd), "pidfd")}, nil
}

func (p pidFD) close() { _ = p.file.Close() }

func (p pidFD) signal(signal syscall.Signal) error {
	raw, err := p.file.SyscallConn()
	if err != nil {
		return err
	}
	var sendErr error
	err = raw.Control(func(fd uintptr) { sendErr = unix.PidfdSendSignal(int(fd), signal, nil, 0) })
	if errors.Is(sendErr, unix.ESRCH) {
		return errNotRunning
	}
	return errors.Join(err, sendErr)
}

// wait returns when the process has ended, which makes the descriptor readable.
func (p pidFD) wait(ctx context.Context) error {
	raw, err := p.file.SyscallConn()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = p.file.SetReadDeadline(time.Now()) })()
	for {
		_ = p.file.SetReadDeadline(time.Time{})
		if ctx.Err() != nil {
			return ctx.Err()
		}
		err := raw.Read(func(fd uintptr) bool {
			for {
				ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				if !errors.Is(err, unix.EINTR) {
					return ready > 0
				}
			}
		})
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
	}
}

func (p pidFD) end(ctx context.Context, grace time.Duration) error {
	if err := p.signal(unix.SIGTERM); err != nil {
		return err
	}
	graceful, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	if p.wait(graceful) == nil {
		return nil
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err := p.signal(unix.SIGKILL); err != nil {
		return err
	}
	return p.wait(ctx)
}
