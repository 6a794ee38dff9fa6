// Package dnsconn carries DNS messages over a connection, and reads nothing in them.
package dnsconn

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"net"
	"os"
	"time"
)

const (
	// MaxDatagram fits the smallest IPv6 MTU, so that no answer is fragmented.
	MaxDatagram = 1232
	// MaxMessage is all that a frame holds.
	MaxMessage = math.MaxUint16

	resendInterval = time.Second
)

// ExchangeFrames sends a request over TCP, and returns the next message.
func ExchangeFrames(conn net.Conn, request []byte) ([]byte, error) {
	if err := WriteFrame(conn, request); err != nil {
		return nil, err
	}
	return ReadFrame(conn, MaxMessage)
}

// ExchangeDatagrams repeats the request until it is answered or conn is closed. A guest's own repeats join the query
// that is under way, and so would not make up for a loss. An answer that was cut is a byte longer than MaxDatagram.
func ExchangeDatagrams(conn net.Conn, request []byte, isAnswer func([]byte) bool) ([]byte, error) {
	// A few stray datagrams are passed over. More are an attempt to guess the id.
	const maxStrays = 8
	buffer := make([]byte, MaxDatagram+1)
	for strays, due := 0, true; strays < maxStrays; {
		if due {
			_ = conn.SetDeadline(time.Now().Add(resendInterval))
			if _, err := conn.Write(request); err != nil {
				return nil, err
			}
		}
		n, err := conn.Read(buffer)
		due = errors.Is(err, os.ErrDeadlineExceeded)
		switch {
		case due:
		case err != nil:
			return nil, err
		case isAnswer(buffer[:n]):
			return buffer[:n], nil
		default:
			strays++
		}
	}
	return nil, errors.New("too many answers to another query")
}

// ReadFrame reads one message from a stream, and refuses one that is longer than limit.
func ReadFrame(from io.Reader, limit int) ([]byte, error) {
	var prefix [2]byte
	if _, err := io.ReadFull(from, prefix[:]); err != nil {
		return nil, err
	}
	length := int(binary.BigEndian.Uint16(prefix[:]))
	if length > limit {
		return nil, io.ErrShortBuffer
	}
	message := make([]byte, length)
	_, err := io.ReadFull(from, message)
	return message, err
}

// WriteFrame writes once, so that the frames of several goroutines do not mix.
func WriteFrame(to io.Writer, message []byte) error {
	frame := binary.BigEndian.AppendUint16(make([]byte, 0, 2+len(message)), uint16(len(message)))
	_, err := to.Write(append(frame, message...))
	return err
}
