//go:build amd64 || arm64

package sandbox

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// systemCallRules is the allow list. The kernel caches the verdict on a call without conditions, so only the calls
// with conditions gain by coming first.
func systemCallRules() []rule {
	rules := conditionalRules()
	for _, call := range slices.Concat(runtimeCalls(), descriptorCalls(), architectureCalls()) {
		rules = append(rules, allow(call))
	}
	return rules
}

func conditionalRules() []rule {
	const thread = unix.CLONE_THREAD | unix.CLONE_VM | unix.CLONE_SIGHAND | unix.CLONE_FS | unix.CLONE_FILES
	const threadOptions = unix.CLONE_SYSVSEM | unix.CLONE_SETTLS | unix.CLONE_PARENT_SETTID | unix.CLONE_CHILD_CLEARTID
	return []rule{
		allow(unix.SYS_FCNTL, argumentIs(1, unix.F_GETFL)),
		// O_ASYNC has the kernel signal a descriptor's owner.
		allow(unix.SYS_FCNTL, argumentIs(1, unix.F_SETFL), argumentLacks(2, unix.O_ASYNC)),
		allow(unix.SYS_FCNTL, argumentIs(1, unix.F_GETFD)),
		allow(unix.SYS_FCNTL, argumentIs(1, unix.F_SETFD)),
		allow(unix.SYS_FCNTL, argumentIs(1, unix.F_DUPFD)),
		allow(unix.SYS_FCNTL, argumentIs(1, unix.F_DUPFD_CLOEXEC)),
		allow(unix.SYS_TGKILL, argumentIs(0, uint32(os.Getpid()))),
		allow(unix.SYS_MMAP, argumentLacks(2, unix.PROT_EXEC)),
		allow(unix.SYS_MPROTECT, argumentLacks(2, unix.PROT_EXEC)),
		allow(unix.SYS_PRCTL, argumentIs(0, unix.PR_SET_VMA), argumentIs(1, unix.PR_SET_VMA_ANON_NAME)),
		allow(unix.SYS_CLONE, argumentBits(0, ^uint32(threadOptions), thread)),
		// A filter cannot read the flags of clone3. On this answer glibc falls back to clone.
		{call: unix.SYS_CLONE3, verdict: missing},
	}
}

func runtimeCalls() []uint32 {
	return []uint32{
		unix.SYS_MUNMAP, unix.SYS_MADVISE,
		unix.SYS_FUTEX, unix.SYS_SCHED_YIELD, unix.SYS_GETPID, unix.SYS_GETTID, unix.SYS_EXIT, unix.SYS_EXIT_GROUP,
		unix.SYS_CLOCK_GETTIME, unix.SYS_NANOSLEEP,
		unix.SYS_RT_SIGACTION, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGRETURN, unix.SYS_SIGALTSTACK,
		unix.SYS_GETRANDOM,
		// The kernel makes this call to resume a wait after SIGSTOP.
		unix.SYS_RESTART_SYSCALL,
		// GOMAXPROCS follows the affinity, and the cgroup's limit in a file that the runtime keeps open.
		unix.SYS_SCHED_GETAFFINITY, unix.SYS_PREAD64,
		// glibc, in a build with cgo.
		unix.SYS_BRK, unix.SYS_RSEQ, unix.SYS_SET_ROBUST_LIST, unix.SYS_CLOCK_NANOSLEEP,
	}
}

func descriptorCalls() []uint32 {
	return []uint32{
		unix.SYS_READ, unix.SYS_WRITE, unix.SYS_WRITEV, unix.SYS_CLOSE, unix.SYS_FSTAT,
		unix.SYS_EPOLL_CREATE1, unix.SYS_EPOLL_CTL, unix.SYS_EPOLL_PWAIT, unix.SYS_EVENTFD2,
		unix.SYS_RECVFROM, unix.SYS_RECVMSG, unix.SYS_RECVMMSG, unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_SENDMMSG,
		unix.SYS_ACCEPT4, unix.SYS_CONNECT, unix.SYS_SHUTDOWN,
		unix.SYS_GETSOCKOPT, unix.SYS_GETSOCKNAME, unix.SYS_GETPEERNAME,
	}
}
