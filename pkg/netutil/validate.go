package netutil

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"netagent/pkg/netutil/bridges"
	"netagent/pkg/netutil/spec"
)

// validate refuses a plan of which no part can be trusted. A bad address or route only fails by itself.
func validate(p spec.Plan) error {
	var errs []error
	refuse := func(format string, args ...any) {
		errs = append(errs, fmt.Errorf("plan for %s: %s", p.Namespace, fmt.Sprintf(format, args...)))
	}
	sysctls := slices.Clone(p.Sysctls)
	seen := map[string]bool{}
	for _, link := range p.Links {
		_, hasPrefix := deviceSuffix(link.Name)
		switch {
		case !bridges.DeviceName.MatchString(link.Name):
			refuse("%q is not a device's name", link.Name)
		case seen[link.Name]:
			refuse("%s is listed twice", link.Name)
		case link.Port != nil && link.Peer != nil:
			refuse("%s has both a port and a peer", link.Name)
		case link.Port != nil && (!hasPrefix || link.Port.ID == "" || link.MAC == [6]byte{}):
			refuse("port %s needs an id, a MAC and a name that starts with one of %v", link.Name, ownPrefixes)
		case link.Peer != nil && !bridges.DeviceName.MatchString(link.Peer.Name):
			refuse("%q is not a device's name", link.Peer.Name)
		}
		seen[link.Name] = true
		sysctls = append(sysctls, link.Sysctls...)
	}
	for _, sysctl := range sysctls {
		if !filepath.IsLocal(sysctl.Path) {
			refuse("%q is not a path below /proc/sys/net/", sysctl.Path)
		}
	}
	return errors.Join(errs...)
}
