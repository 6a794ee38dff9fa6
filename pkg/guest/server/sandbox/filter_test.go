//go:build amd64 || arm64

package sandbox

import (
	"encoding/binary"
	"testing"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// These calls are hard to make from Go, or may be refused by the kernel anyway.
func TestVerdicts(t *testing.T) {
	const x32 = 0x40000000
	const thread = unix.CLONE_THREAD | unix.CLONE_VM | unix.CLONE_SIGHAND | unix.CLONE_FS | unix.CLONE_FILES
	machine := must(bpf.NewVM(filterProgram(systemCallRules())))
	for name, c := range map[string]struct{ architecture, call, argument, want uint32 }{
		"read":                     {architecture, unix.SYS_READ, 0, allowed},
		"x32":                      {architecture, x32 | unix.SYS_READ, 0, refused},
		"i386":                     {unix.AUDIT_ARCH_I386, unix.SYS_READ, 0, fatal},
		"arm":                      {unix.AUDIT_ARCH_ARM, unix.SYS_READ, 0, fatal},
		"thread":                   {architecture, unix.SYS_CLONE, thread, allowed},
		"thread in a namespace":    {architecture, unix.SYS_CLONE, thread | unix.CLONE_NEWNET, refused},
		"process in shared memory": {architecture, unix.SYS_CLONE, thread &^ unix.CLONE_THREAD, refused},
		"io_uring":                 {architecture, unix.SYS_IO_URING_SETUP, 0, refused},
		"bpf":                      {architecture, unix.SYS_BPF, 0, refused},
		"openat2":                  {architecture, unix.SYS_OPENAT2, 0, refused},
		"execveat":                 {architecture, unix.SYS_EXECVEAT, 0, refused},
	} {
		// This machine loads words in network order, unlike the kernel's.
		data := make([]byte, argumentsOffset+6*argumentSize)
		binary.BigEndian.PutUint32(data[numberOffset:], c.call)
		binary.BigEndian.PutUint32(data[architectureOffset:], c.architecture)
		binary.BigEndian.PutUint32(data[argumentsOffset:], c.argument)
		if got := uint32(must(machine.Run(data))); got != c.want {
			t.Errorf("%s: got %#x, want %#x", name, got, c.want)
		}
	}
}
