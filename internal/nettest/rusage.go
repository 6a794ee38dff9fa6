package nettest

import (
	"time"

	"golang.org/x/sys/unix"
)

// SpentCPU returns the CPU time of this process, and that of the children that it has waited for.
func SpentCPU() (own, children time.Duration) {
	spentBy := func(who int) time.Duration {
		var usage unix.Rusage
		_ = unix.Getrusage(who, &usage) // it fails only for a bad argument
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	return spentBy(unix.RUSAGE_SELF), spentBy(unix.RUSAGE_CHILDREN)
}
