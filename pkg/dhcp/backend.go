package dhcp

import (
	"context"
	"errors"

	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// errNeedsApply means that a port is not answered until its network has been applied.
var errNeedsApply = errors.New("the network is not served as it was last fetched")

// backend is what answers DHCP and DNS: dnsmasq, or the native servers.
type backend interface {
	// Serve returns once guests are answered as next says, which was made of ports. The caller holds the network's lock.
	Serve(ctx context.Context, next *served, ports []*neutron.Port) ([]spec.Change, error)
	// SetPort answers for one port as the store has it now, and returns that version, which is nil if the port is gone.
	// It waits for no reload: if it would have to, it returns errNeedsApply.
	SetPort(n *network, id neutron.ID) (*served, *neutron.Port, error)
	// DnsmasqFolder returns the folder of the dnsmasq that serves these interfaces, or "". Any other is a leftover.
	DnsmasqFolder(interfaces []dhcpInterface) string
	// Close ends the back end's work in this process, and leaves other processes running.
	Close()

	// Diff returns what Serve would change on the host.
	Diff(ctx context.Context, wanted *served, ports []*neutron.Port) ([]spec.Change, error)
	// Explain tells whether a MAC is known to have asked on an interface where no dnsmasq runs, and how it is answered.
	Explain(ctx context.Context, on dhcpInterface, mac neutron.MAC) (heard bool, _ []inspect.Finding)
	// Counters say how requests ended, and which networks have lately met a limit.
	Counters() ([]inspect.Outcome, []inspect.Overload)
}
