// Package cbpf hands classic BPF programs to the kernel.
package cbpf

import (
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Program assembles at least one instruction.
func Program(instructions []bpf.Instruction) (*unix.SockFprog, error) {
	assembled, err := bpf.Assemble(instructions)
	if err != nil {
		return nil, err
	}
	filter := make([]unix.SockFilter, len(assembled))
	for i, raw := range assembled {
		filter[i] = unix.SockFilter{Code: raw.Op, Jt: raw.Jt, Jf: raw.Jf, K: raw.K}
	}
	return &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}, nil
}

// Attach sets a socket's filter.
func Attach(fd int, instructions []bpf.Instruction) error {
	program, err := Program(instructions)
	if err != nil {
		return err
	}
	return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, program)
}
