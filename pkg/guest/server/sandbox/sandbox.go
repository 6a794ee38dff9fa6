// Package sandbox takes from a process all but its memory, its threads and the descriptors that it is given.
package sandbox

import (
	"errors"
	"fmt"
	"math"
	"runtime"
)

// Enter confines every thread of the process, present and future, for good. It needs CAP_SETUID, CAP_SETGID and
// CAP_SETPCAP. A kernel without Landlock is no error. After an error the process may be half confined, and must exit.
func Enter(uid, gid int) (landlocked bool, err error) {
	if !unprivileged(uid) || !unprivileged(gid) {
		return false, fmt.Errorf("user %d and group %d: both must be valid, and neither root", uid, gid)
	}
	return confineAfter(func() error { return dropPrivileges(uid, gid) })
}

// EnterAsIs is Enter for a process that cannot change its user. It needs no capability.
func EnterAsIs() (landlocked bool, err error) { return confineAfter(dropPrivilegesAsIs) }

func confineAfter(drop func() error) (landlocked bool, err error) {
	rules := systemCallRules()
	if len(rules) == 0 {
		return false, fmt.Errorf("no sandbox for %s: %w", runtime.GOARCH, errors.ErrUnsupported)
	}
	if err := drop(); err != nil {
		return false, err
	}
	landlocked, err = enterLandlock()
	if err != nil {
		return false, fmt.Errorf("enter Landlock: %w", err)
	}
	if err := installFilter(rules); err != nil {
		return false, fmt.Errorf("install the seccomp filter: %w", err)
	}
	return landlocked, nil
}

// The kernel reads 32 bits of an ID, and takes the highest for "leave it as it is".
func unprivileged(id int) bool {
	return id > 0 && int64(id) < math.MaxUint32
}
