package link

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/sys/unix"
)

// MaxFiles is the most descriptors that Linux passes at once.
const MaxFiles = 253

type frameKind uint8

const (
	callFrame frameKind = iota
	answerFrame
	// errorFrame has plain text for a body.
	errorFrame
	// cancelFrame says that the caller no longer waits.
	cancelFrame
)

// A header has the length of name and body together, the id, the kind and the length of the name. The descriptors
// travel with it. This format passes between builds, so it must not change.
const idAt, kindAt, nameLengthAt, headerLength = 4, 8, 9, 10

type frame struct {
	id   uint32
	kind frameKind
	name string
	body []byte
	fds  []int
}

func (f frame) write(to *net.UnixConn) error {
	message := make([]byte, 0, headerLength+len(f.name)+len(f.body))
	message = binary.BigEndian.AppendUint32(message, uint32(len(f.name)+len(f.body)))
	message = binary.BigEndian.AppendUint32(message, f.id)
	message = append(append(append(message, byte(f.kind), byte(len(f.name))), f.name...), f.body...)
	var rights []byte
	if len(f.fds) > 0 {
		rights = unix.UnixRights(f.fds...)
	}
	written, _, err := to.WriteMsgUnix(message, rights, nil)
	if err == nil && written < len(message) {
		_, err = to.Write(message[written:])
	}
	return err
}

// frameReader never reads ahead, since that would lose the next frame's descriptors.
type frameReader struct {
	from    *net.UnixConn
	limit   int
	control []byte
}

func (r frameReader) read() (f frame, err error) {
	var header [headerLength]byte
	n, controlLength, _, _, err := r.from.ReadMsgUnix(header[:], r.control)
	if err != nil {
		return f, err
	}
	messages, _ := unix.ParseSocketControlMessage(r.control[:controlLength])
	for _, message := range messages {
		fds, _ := unix.ParseUnixRights(&message)
		f.fds = append(f.fds, fds...)
	}
	if _, err := io.ReadFull(r.from, header[n:]); err != nil {
		return f, err
	}
	length, nameLength := int(binary.BigEndian.Uint32(header[:])), int(header[nameLengthAt])
	f.id, f.kind = binary.BigEndian.Uint32(header[idAt:]), frameKind(header[kindAt])
	if length < 0 || length > r.limit {
		return f, fmt.Errorf("a message of %d bytes is longer than %d", length, r.limit)
	}
	if nameLength > length || f.kind > cancelFrame {
		return f, errors.New("a message has a bad header")
	}
	rest := make([]byte, length)
	_, err = io.ReadFull(r.from, rest)
	f.name, f.body = string(rest[:nameLength]), rest[nameLength:]
	return f, err
}

// CloseFDs closes descriptors.
func CloseFDs(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
