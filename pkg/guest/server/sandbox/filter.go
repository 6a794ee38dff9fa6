package sandbox

import (
	"math"
	"slices"
	"unsafe"

	"netagent/internal/cbpf"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Offsets in the kernel's struct seccomp_data.
const (
	numberOffset       = 0
	architectureOffset = 4
	argumentsOffset    = 16
	argumentSize       = 8
	wordSize           = 4
)

const (
	allowed = unix.SECCOMP_RET_ALLOW
	refused = unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
	missing = unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)
	fatal   = unix.SECCOMP_RET_KILL_PROCESS
)

// A rule gives its verdict on a call that meets all of its conditions. Otherwise the next rule is asked.
type rule struct {
	call       uint32
	conditions []condition
	verdict    uint32
}

// A condition holds if the masked word at the offset has the value.
type condition struct {
	offset, mask, value uint32
}

func allow(call uint32, conditions ...condition) rule {
	return rule{call: call, conditions: conditions, verdict: allowed}
}

// argumentBits sees the low half of an argument, on a little-endian machine. That suits only arguments whose high
// half the kernel ignores, or where it does not matter.
func argumentBits(index, mask, value uint32) condition {
	return condition{offset: argumentsOffset + index*argumentSize, mask: mask, value: value}
}

func argumentIs(index, value uint32) condition { return argumentBits(index, math.MaxUint32, value) }

func argumentLacks(index, flags uint32) condition { return argumentBits(index, flags, 0) }

func (r rule) instructions() []bpf.Instruction {
	// An x32 call has amd64's architecture, but a high bit in its number: comparing the whole number refuses it.
	isCall := condition{offset: numberOffset, mask: math.MaxUint32, value: r.call}
	program := []bpf.Instruction{bpf.RetConstant{Val: r.verdict}}
	// Built from the end, so that each test knows how much to skip.
	for _, test := range slices.Backward(append([]condition{isCall}, r.conditions...)) {
		program = append([]bpf.Instruction{
			bpf.LoadAbsolute{Off: test.offset, Size: wordSize},
			bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: test.mask},
			bpf.JumpIf{Cond: bpf.JumpEqual, Val: test.value, SkipFalse: uint8(len(program))},
		}, program...)
	}
	return program
}

func filterProgram(rules []rule) []bpf.Instruction {
	program := []bpf.Instruction{
		bpf.LoadAbsolute{Off: architectureOffset, Size: wordSize},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: architecture, SkipTrue: 1},
		bpf.RetConstant{Val: fatal},
	}
	for _, rule := range rules {
		program = append(program, rule.instructions()...)
	}
	return append(program, bpf.RetConstant{Val: refused})
}

func installFilter(rules []rule) error {
	program, err := cbpf.Program(filterProgram(rules))
	if err != nil {
		return err
	}
	const allThreads = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
	// Before Linux 5.16, a filter would by default also turn on slow mitigations of speculative execution.
	const flags = allThreads | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(program)))
	return asError(errno)
}
