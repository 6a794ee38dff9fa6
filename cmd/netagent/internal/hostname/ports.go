package hostname

import (
	"slices"
	"strings"

	"netagent/cmd/netagent/internal/claim"
	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// portPrefixes start the names of devices that go on with the start of a port's ID.
var portPrefixes = []string{"tap", "ns-", "qr-", "qg-", "sg-", "fg-", haPortPrefix}

const haPortPrefix = "ha-"

// hasNamespaces is true also if it cannot tell.
func hasNamespaces(role config.Role) bool {
	namespaces, err := claim.Namespaces(role)
	return err != nil || len(namespaces) > 0
}

// pluggedPort is a Neutron port as its device shows it.
type pluggedPort struct {
	idPrefix string
	mac      neutron.MAC
}

// pluggedPorts leaves out the ports that an HA router has on all its hosts, since those are bound to the active one.
func pluggedPorts(role config.Role) (ports []pluggedPort) {
	namespaces, _ := claim.Namespaces(role)
	for _, ns := range namespaces {
		observed, _ := netutil.Observe(ns)
		prefixes := portPrefixes
		if slices.ContainsFunc(observed.Links, func(link spec.ObservedLink) bool { return strings.HasPrefix(link.Name, haPortPrefix) }) {
			prefixes = []string{haPortPrefix}
		}
		for _, link := range observed.Links {
			for _, prefix := range prefixes {
				if idPrefix, isPort := strings.CutPrefix(link.Name, prefix); isPort {
					ports = append(ports, pluggedPort{idPrefix, link.MAC})
				}
			}
		}
	}
	return ports
}
