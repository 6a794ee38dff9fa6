package socket

import (
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

const batchSize = 16

// ReturnPath leads back to a datagram's sender, from the address that it was sent to. It may be copied and kept.
type ReturnPath struct {
	peer unix.RawSockaddrInet6
	// packetInfo is the control message as received, which the kernel accepts as it is for the way back.
	packetInfo                   [5]uint64
	peerLength, packetInfoLength uint32
}

// Peer is the sender's address, without a zone and never IPv4-mapped.
func (r *ReturnPath) Peer() netip.Addr {
	if r.peer.Family == unix.AF_INET {
		return netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(&r.peer)).Addr)
	}
	return netip.AddrFrom16(r.peer.Addr).Unmap()
}

// Send sends one datagram, or drops it if the socket is full.
func (r *ReturnPath) Send(fd int, data []byte) {
	transfer(unix.SYS_SENDMMSG, fd, []message{r.describe(new(unix.Iovec), data)})
}

// message is the kernel's struct mmsghdr.
type message struct {
	header unix.Msghdr
	length uint32
}

func (r *ReturnPath) describe(vector *unix.Iovec, data []byte) (m message) {
	vector.Base = unsafe.SliceData(data)
	vector.SetLen(len(data))
	m.header.Iov, m.header.Iovlen = vector, 1
	m.header.Name, m.header.Namelen = (*byte)(unsafe.Pointer(&r.peer)), r.peerLength
	m.header.Control = (*byte)(unsafe.Pointer(&r.packetInfo))
	m.header.SetControllen(int(r.packetInfoLength))
	return m
}

// transfer returns the number of messages moved. The socket never blocks, so the scheduler need not be told.
func transfer(call uintptr, fd int, messages []message) int {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)), 0, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

// Batch is the buffers with which a Poller's handlers answer datagrams, several for each system call.
type Batch struct {
	paths                 [batchSize]ReturnPath
	requests, replies     [batchSize][]byte
	in, out               [batchSize]message
	inVectors, outVectors [batchSize]unix.Iovec
}

// NewBatch makes room for datagrams of up to size bytes.
func NewBatch(size int) *Batch {
	b := new(Batch)
	for i := range batchSize {
		b.requests[i], b.replies[i] = make([]byte, size), make([]byte, 0, size)
		b.rearm(i)
	}
	return b
}

func (b *Batch) rearm(i int) {
	path := &b.paths[i]
	path.peerLength, path.packetInfoLength = uint32(unsafe.Sizeof(path.peer)), uint32(unsafe.Sizeof(path.packetInfo))
	b.in[i] = path.describe(&b.inVectors[i], b.requests[i])
}

// Exchange reads the datagrams that wait, sends what answer appends to reply for each, and returns how many it read.
// A datagram that is too long is passed as empty. The arguments of answer are valid only during the call.
func (b *Batch) Exchange(fd int, answer func(request []byte, from *ReturnPath, reply []byte) []byte) int {
	received := transfer(unix.SYS_RECVMMSG, fd, b.in[:])
	replies := b.out[:0]
	for i := range received {
		in, path := &b.in[i], &b.paths[i]
		path.peerLength, path.packetInfoLength = in.header.Namelen, uint32(in.header.Controllen)
		if in.header.Flags&unix.MSG_TRUNC != 0 {
			in.length = 0
		}
		if reply := answer(b.requests[i][:in.length], path, b.replies[i]); len(reply) > 0 {
			replies = append(replies, path.describe(&b.outVectors[i], reply))
		}
	}
	for len(replies) > 0 {
		// The kernel stops at a datagram that it cannot send, which is then skipped.
		replies = replies[max(1, transfer(unix.SYS_SENDMMSG, fd, replies)):]
	}
	for i := range received {
		b.rearm(i)
	}
	return received
}
