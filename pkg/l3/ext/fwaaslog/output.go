package fwaaslog

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"log/syslog"
	"os"
	"sync"
	"time"

	"netagent/internal/retry"
	"netagent/pkg/state"
)

// stockLogger is the name in each line of the stock agent's file.
const stockLogger = "neutron_fwaas.services.logapi.agents.drivers.iptables.log"

// stuckAfter is when a write that has not returned counts as a fault.
const stuckAfter = 10 * time.Second

type line struct {
	at   time.Time
	text string
}

// destination returns how many of the lines it has written whole.
type destination interface {
	write([]line) (int, error)
}

// output lets the namespaces write in turn. A write can hang with its disk, so only a call of the guest-services
// process ever makes one, and nothing waits for that.
type output struct {
	to destination
	// turn is a lock that is taken in order, and that a context can give up on.
	turn  chan struct{}
	fault retry.Fault

	mu           sync.Mutex
	lastErr      error
	writingSince time.Time
}

func newOutput(settings Settings, log *slog.Logger) *output {
	var to destination = &file{path: settings.File}
	if settings.File == "" {
		to = &systemLog{socket: settings.SyslogSocket}
	}
	return &output{to: to, turn: make(chan struct{}, 1), fault: retry.Fault{
		Log: log, Begins: "the firewall's log is not written", Ends: "the firewall's log is written again", MinInterval: time.Minute,
	}}
}

// write returns an error only if ctx has ended before its turn. Lines that the destination refuses are lost.
func (o *output) write(ctx context.Context, lines []line) (written int, _ error) {
	select {
	case o.turn <- struct{}{}:
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	defer func() { <-o.turn }()
	o.mu.Lock()
	o.writingSince = time.Now()
	o.mu.Unlock()
	written, err := o.to.write(lines)
	o.mu.Lock()
	o.writingSince, o.lastErr = time.Time{}, err
	o.mu.Unlock()
	o.fault.Note(err)
	return written, nil
}

// trouble says why lines are not written.
func (o *output) trouble() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.writingSince.IsZero() && time.Since(o.writingSince) > stuckAfter {
		return errors.New("a write to the log hangs")
	}
	return o.lastErr
}

type file struct {
	path string
	// torn is set while the file ends within a line, as after a full disk.
	torn bool
}

func (f *file) write(lines []line) (int, error) {
	var text []byte
	if f.torn {
		text = append(text, '\n')
	}
	start, pid := len(text), os.Getpid()
	for _, l := range lines {
		text = l.at.Local().AppendFormat(text, time.DateTime+".000")
		text = fmt.Appendf(text, " %d INFO %s [-] %s\n", pid, stockLogger, l.text)
	}
	n, err := state.AppendToLog(f.path, text)
	if n == 0 {
		return 0, err
	}
	f.torn = text[n-1] != '\n'
	return bytes.Count(text[start:n], []byte{'\n'}), err
}

// systemLog is the journal, where systemd runs.
type systemLog struct {
	socket string
	// writer connects again by itself.
	writer *syslog.Writer
}

func (s *systemLog) write(lines []line) (_ int, err error) {
	if s.writer == nil {
		s.writer, err = syslog.Dial("unixgram", s.socket, syslog.LOG_USER|syslog.LOG_INFO, "netagent")
		if err != nil {
			return 0, fmt.Errorf("[network_log] local_output_log_base is not set, and there is no syslog: %w", err)
		}
	}
	for i, l := range lines {
		if err := s.writer.Info(l.text); err != nil {
			return i, err
		}
	}
	return len(lines), nil
}
