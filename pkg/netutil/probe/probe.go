// Package probe finds out who holds an address on a link, by ARP or neighbour solicitation. Unlike the kernel's
// neighbour table it hears every holder, and works beside a permanent entry.
//
// No byte of an answer reaches this process: a filter in the kernel picks the answers, and the kernel names each sender.
package probe

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	// A question is repeated in each round until someone answers.
	rounds    = 4
	roundTime = 200 * time.Millisecond
	// These bound the work that a flood of answers can cause.
	maxHolders, maxLateReads = 8, 64
)

// ErrNoAddress is for a device that has no address of the family. That may be an HA standby's, which must stay silent:
// a switch would send it the traffic of the MAC that it shares.
var ErrNoAddress = errors.New("the device has no address to ask from")

// Question asks for an address on the link of a device.
type Question struct {
	Namespace spec.Namespace
	Device    string
	Address   netip.Addr
	// SharedWithHosts, this host's name, is set if other hosts use the device's MAC too. An answer to that MAC would stop
	// at the nearest of them, so the question is also asked from a MAC that is made of the name.
	SharedWithHosts string
}

// Ask returns the MACs that answered, which never include the device itself. It takes less than a second.
func Ask(ctx context.Context, q Question) (holders [][6]byte, err error) {
	index, frames, err := q.prepare()
	if err != nil {
		return nil, err
	}
	var socket int
	err = namespace.Do(q.Namespace, func() (err error) {
		socket, err = openSocket()
		return err
	})
	if err != nil {
		return nil, err
	}
	defer unix.Close(socket)
	return q.send(ctx, socket, index, frames)
}

// AskFromHost is Ask on a device of the host itself, which needs no address. It passes by the device's tc filters.
func AskFromHost(ctx context.Context, device netlink.Link, address netip.Addr) (holders [][6]byte, err error) {
	frame, err := request(addr.MAC(device.Attrs().HardwareAddr), netip.IPv4Unspecified(), address)
	if err != nil {
		return nil, err
	}
	socket, err := openSocket()
	if err != nil {
		return nil, err
	}
	defer unix.Close(socket)
	if err := unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1); err != nil {
		return nil, err
	}
	return Question{Device: device.Attrs().Name, Address: address}.send(ctx, socket, device.Attrs().Index, [][]byte{frame})
}

// openSocket names no protocol, so that the socket hears nothing until it is bound, behind its filter.
func openSocket() (int, error) {
	return unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
}

func (q Question) send(ctx context.Context, socket, index int, frames [][]byte) (holders [][6]byte, err error) {
	if err := listenForAnswers(socket, index, q.Address); err != nil {
		return nil, fmt.Errorf("listen on %s: %w", q.Device, err)
	}
	for round := 0; round < rounds && len(holders) == 0 && ctx.Err() == nil; round++ {
		for _, frame := range frames {
			// ENOBUFS is a lost packet, which the next round makes up for.
			if _, err := unix.Write(socket, frame); err != nil && !errors.Is(err, unix.ENOBUFS) && !errors.Is(err, unix.EAGAIN) {
				return nil, fmt.Errorf("send on %s: %w", q.Device, err)
			}
		}
		holders = senders(socket, time.Now().Add(roundTime))
	}
	slices.SortFunc(holders, func(a, b [6]byte) int { return slices.Compare(a[:], b[:]) })
	return holders, ctx.Err()
}

func (q Question) prepare() (index int, frames [][]byte, err error) {
	kernel, err := namespace.Netlink(q.Namespace)
	if err != nil {
		return 0, nil, err
	}
	defer kernel.Close()
	link, err := kernel.LinkByName(q.Device)
	if err != nil {
		return 0, nil, fmt.Errorf("find %s: %w", q.Device, err)
	}
	held, err := namespace.WholeDump(func() ([]netlink.Addr, error) { return kernel.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return 0, nil, err
	}
	source, err := sourceFor(q.Address, held)
	if err != nil {
		return 0, nil, err
	}
	own, err := request(addr.MAC(link.Attrs().HardwareAddr), source, q.Address)
	if err != nil || q.SharedWithHosts == "" {
		return link.Attrs().Index, [][]byte{own}, err
	}
	sum := sha256.Sum256([]byte(q.SharedWithHosts + "/" + q.Device))
	const locallyAdministered = 0x02
	unshared, err := request([6]byte{locallyAdministered, sum[0], sum[1], sum[2], sum[3], sum[4]}, netip.IPv4Unspecified(), q.Address)
	return link.Attrs().Index, [][]byte{own, unshared}, err
}

// sourceFor chooses an ARP request's sender. For the device's own address it is 0.0.0.0, as in RFC 5227.
func sourceFor(target netip.Addr, held []netlink.Addr) (source netip.Addr, _ error) {
	near := false
	for _, address := range held {
		switch own := addr.FromIPNet(address.IPNet); {
		case own.Addr() == target:
			return netip.IPv4Unspecified(), nil
		case own.Addr().Is4() == target.Is4() && (!source.IsValid() || !near && own.Contains(target)):
			source, near = own.Addr(), own.Contains(target)
		}
	}
	if !source.IsValid() {
		return source, ErrNoAddress
	}
	return source, nil
}

// senders also takes what has queued up when the time is over, since a busy host may not have let it read.
func senders(socket int, until time.Time) (macs [][6]byte) {
	for late := 0; late < maxLateReads && len(macs) < maxHolders; {
		left := max(time.Until(until), 0)
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(socket), Events: unix.POLLIN}}, int(left.Milliseconds())+1)
		_, from, _ := unix.Recvfrom(socket, nil, 0)
		sender, heard := from.(*unix.SockaddrLinklayer)
		if heard && !slices.Contains(macs, [6]byte(sender.Addr[:6])) {
			macs = append(macs, [6]byte(sender.Addr[:6]))
		}
		if left == 0 && !heard {
			break
		} else if left == 0 {
			late++
		}
	}
	return macs
}
