package netutil

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Without this, removing a subnet's first address would take the others with it.
var promoteSecondaries = spec.Sysctl{Path: "ipv4/conf/all/promote_secondaries", Value: 1}

// deviceMove is locked while a device moves to a namespace, which holds the kernel's RTNL lock for milliseconds.
// A write to a setting such as ip_forward does not sleep on that lock, but spins until it is free.
var deviceMove sync.RWMutex

// mayBeAbsent is true of conntrack's settings, which come with its module, and of IPv6's, which a host may have
// turned off and which a device with an MTU below 1280 lacks.
func mayBeAbsent(s spec.Sysctl) bool {
	return strings.HasPrefix(s.Path, "netfilter/") || strings.HasPrefix(s.Path, "ipv6/")
}

// sysctlMet allows for proxy_delay, which is kept in clock ticks: at 250 or 300 a second, it can read back one lower.
func sysctlMet(s spec.Sysctl, value int) bool {
	return value == s.Value || value == s.Value-1 && strings.HasSuffix(s.Path, "/proxy_delay")
}

func (p *pass) reconcileSysctls() error {
	p.setSysctls(append([]spec.Sysctl{promoteSecondaries}, p.plan.Sysctls...))
	return nil
}

// setSysctls reads each value just before it would write it, since a setting for "all" changes others.
func (p *pass) setSysctls(sysctls []spec.Sysctl) (ok bool) {
	if len(sysctls) == 0 || p.kernel == nil {
		return true
	}
	if p.write {
		deviceMove.RLock()
		defer deviceMove.RUnlock()
	}
	failures := len(p.errs)
	p.fail(namespace.Do(p.plan.Namespace, func() error {
		for _, sysctl := range sysctls {
			switch value, err := p.sysctls.Read(sysctl.Path); {
			case errors.Is(err, fs.ErrNotExist) && mayBeAbsent(sysctl):
			case err != nil:
				p.fail(fmt.Errorf("read sysctl %s: %w", sysctl.Path, err))
			case !sysctlMet(sysctl, value):
				detail := fmt.Sprintf("%s from %d to %d", sysctl.Path, value, sysctl.Value)
				p.do(step{spec.Changed(spec.KindSysctl, detail), func() error { return p.sysctls.Write(sysctl) }})
			}
		}
		return nil
	}))
	return len(p.errs) == failures
}

// deviceHasIPv6 reports whether a device can hold an IPv6 address.
func (p *pass) deviceHasIPv6(device string) bool {
	var disabled int
	err := namespace.Do(p.plan.Namespace, func() (err error) {
		disabled, err = p.sysctls.Read(spec.DisableIPv6(device).Path)
		return err
	})
	return err == nil && disabled == 0
}
