package capture

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/sniff"
	"netagent/pkg/netutil/spec"
)

const (
	// MaxSnapLength is tcpdump's, and holds any offloaded segment.
	MaxSnapLength = 256 << 10
	// The kernel may queue so much for one device, and for all.
	maxQueueBytes, maxQueuesBytes = 8 << 20, 256 << 20
	// wakeInterval is how soon the end of the context is noticed.
	wakeInterval = 50 * time.Millisecond
	// drainTimeout is how long the reader then has to take what is queued.
	drainTimeout = 3 * time.Second
)

// Summary is how a capture went.
type Summary struct {
	Devices []Point `json:"devices"`
	Packets uint64  `json:"packets"`
	// Missed counts the frames that came faster than they could be written. They were forwarded all the same.
	Missed uint64 `json:"missed"`
}

// Recorder listens from Open until Close.
type Recorder struct {
	// Points are those whose devices exist.
	Points     []Point
	snapLength uint32
	sockets    []int
	buffer     []byte
}

type frame struct {
	at     time.Time
	bytes  []byte
	length int
	sent   bool
}

// Open passes over the devices that are missing, unless all are.
func Open(points []Point, snapLength uint32) (*Recorder, error) {
	r := &Recorder{snapLength: snapLength, buffer: make([]byte, snapLength)}
	for _, point := range points {
		fd, err := sniff.Open(spec.Namespace(point.Namespace), point.Device, func(fd int) error {
			return prepare(fd, point, snapLength, min(maxQueueBytes, maxQueuesBytes/len(points)))
		})
		if err == nil {
			r.Points = append(r.Points, point)
			r.sockets = append(r.sockets, fd)
		} else if namespace.IgnoreMissing(err) != nil {
			r.Close()
			return nil, err
		}
	}
	if len(r.sockets) == 0 {
		return nil, fmt.Errorf("%s in %s is %w: 'netagent status' may say why", points[0].Device, points[0].Namespace, inspect.ErrNotFound)
	}
	return r, nil
}

func prepare(fd int, point Point, snapLength uint32, queueBytes int) error {
	// In a user namespace this is refused, and the usual size stays.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes)
	return errors.Join(
		point.attachFilter(fd, snapLength),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TIMESTAMP, 1),
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_AUXDATA, 1))
}

// Close ends the listening.
func (r *Recorder) Close() { sniff.Close(r.sockets) }

// ErrStalled means that the reader has not taken the last frames. A write is then still under way, so the caller must exit.
var ErrStalled = errors.New("the capture is cut short, since its reader has stalled")

// Record writes until ctx ends or, unless count is zero, until it has so many frames. A reader gets each without delay.
func (r *Recorder) Record(ctx context.Context, to io.Writer, count uint64) (Summary, error) {
	var summary Summary
	done := make(chan error, 1)
	go func() {
		done <- panics.Catch(func() (err error) {
			summary, err = r.record(ctx, to, count)
			return err
		})
	}()
	select {
	case err := <-done:
		return summary, err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return summary, err
	case <-time.After(drainTimeout):
		return Summary{}, ErrStalled
	}
}

func (r *Recorder) record(ctx context.Context, to io.Writer, count uint64) (Summary, error) {
	summary := Summary{Devices: r.Points}
	out := bufio.NewWriterSize(to, 64<<10)
	_, err := out.Write(headerBlocks(r.Points, r.snapLength))
	// Each socket's oldest frame waits here, so that the file is in order of time.
	heads := make([]*frame, len(r.sockets))
	// What came before the end is still written.
	var endedAt time.Time
	for err == nil && (count == 0 || summary.Packets < count) {
		if ctx.Err() != nil && endedAt.IsZero() {
			endedAt = time.Now()
		}
		oldest := r.refill(heads, 0)
		if !endedAt.IsZero() && (oldest < 0 || heads[oldest].at.After(endedAt)) {
			break
		}
		if oldest < 0 {
			err = out.Flush()
			r.refill(heads, wakeInterval)
			continue
		}
		_, err = out.Write(packetBlock(oldest, *heads[oldest]))
		heads[oldest] = nil
		summary.Packets++
	}
	for i, fd := range r.sockets {
		if statistics, err := unix.GetsockoptTpacketStats(fd, unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil {
			summary.Missed += uint64(statistics.Drops)
			_, _ = out.Write(statisticsBlock(i, time.Now(), uint64(statistics.Drops))) // Flush has the error
		}
	}
	return summary, out.Flush()
}

// refill reads a frame from each socket that has one and no head, and returns the place of the oldest head, or -1.
func (r *Recorder) refill(heads []*frame, timeout time.Duration) (oldest int) {
	polled := make([]unix.PollFd, len(r.sockets))
	for i, fd := range r.sockets {
		polled[i] = unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
	}
	_, _ = unix.Poll(polled, int(timeout.Milliseconds())) // after a signal, none is marked
	oldest = -1
	for i, fd := range r.sockets {
		if heads[i] == nil && polled[i].Revents != 0 {
			heads[i] = r.receive(fd)
		}
		if heads[i] != nil && (oldest < 0 || heads[i].at.Before(heads[oldest].at)) {
			oldest = i
		}
	}
	return oldest
}

// receive returns nil for an error, which a socket gives once when its device goes down. It goes on if that returns.
func (r *Recorder) receive(fd int) *frame {
	var control [128]byte
	length, controlLength, _, from, err := unix.Recvmsg(fd, r.buffer, control[:], 0)
	link, isLink := from.(*unix.SockaddrLinklayer)
	if err != nil || !isLink {
		return nil
	}
	f := &frame{bytes: append([]byte(nil), r.buffer[:length]...), length: length, sent: link.Pkttype == unix.PACKET_OUTGOING}
	messages, _ := unix.ParseSocketControlMessage(control[:controlLength])
	for _, message := range messages {
		switch data := unsafe.Pointer(unsafe.SliceData(message.Data)); message.Header.Level {
		case unix.SOL_SOCKET:
			f.at = time.Unix((*unix.Timeval)(data).Unix())
		case unix.SOL_PACKET:
			f.length = int((*unix.TpacketAuxdata)(data).Len)
		}
	}
	return f
}
