package dnsmasq

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"netagent/internal/retry"
	"netagent/pkg/guest/model"
	"netagent/pkg/netutil/child/environ"
	"netagent/pkg/netutil/namespace"
)

const (
	// maxReleases is how many leases are worth a process each. Past that, a restart is cheaper.
	maxReleases    = 16
	releaseTimeout = time.Second
)

// plainFields matches what may pass from the lease file, which another user can write, to a program that root runs.
var plainFields = regexp.MustCompile(`^[0-9a-fT][0-9a-f:-]* [0-9a-f:*]+ [0-9a-f:]*$`)

// lease is a line of dnsmasq's lease file.
type lease struct {
	line    string
	expiry  string
	address netip.Addr
	// owner is the MAC or, for IPv6, the IAID.
	owner string
	// clientID is hex bytes, or "*".
	clientID string
}

type leaseTable struct {
	serverID string
	leases   []lease
}

// readLeases treats a missing file as empty, and skips the lines of one that dnsmasq is rewriting.
func (s *Daemons) readLeases(folder string) leaseTable {
	text, err := s.Store.ReadFile(filepath.Join(folder, leasesFile))
	if err != nil {
		return leaseTable{}
	}
	return parseLeases(string(text))
}

func parseLeases(text string) (table leaseTable) {
	for line := range strings.Lines(text) {
		switch fields := strings.Fields(line); {
		case !strings.HasSuffix(line, "\n"):
		case len(fields) == 2 && fields[0] == "duid":
			table.serverID = fields[1]
		case len(fields) == 5:
			if address, err := netip.ParseAddr(fields[2]); err == nil {
				table.leases = append(table.leases, lease{line, fields[0], address, fields[1], fields[4]})
			}
		}
	}
	return table
}

// LeaseExpiry returns when dnsmasq's lease of an address ends, which is the zero time for never.
func (s *Daemons) LeaseExpiry(folder string, address netip.Addr) (expiry time.Time, found bool) {
	for _, l := range s.readLeases(folder).leases {
		if l.address == address {
			if seconds, _ := strconv.ParseInt(l.expiry, 10, 64); seconds != 0 {
				expiry = time.Unix(seconds, 0)
			}
			return expiry, true
		}
	}
	return expiry, false
}

// stale reports whether a lease would keep an address from the port that has it now. Before is nil after a restart
// of the agent.
func (l lease) stale(before, now map[netip.Addr]holder) bool {
	wanted, isWanted := now[l.address]
	if previous, known := before[l.address]; !isWanted || known && previous != wanted {
		return true
	}
	sameClient := wanted.clientID != "" && strings.EqualFold(l.clientID, wanted.clientID.Dnsmasq())
	return l.address.Is4() && l.owner != wanted.mac.String() && !sameClient
}

// holdsSharableID reports whether an IPv4 lease from before "id:*" has a client id that another guest may send too.
// dnsmasq would take the two for one, and forgets such an id only when it restarts.
func (t leaseTable) holdsSharableID(now map[netip.Addr]holder) bool {
	return slices.ContainsFunc(t.leases, func(l lease) bool {
		wanted, isWanted := now[l.address]
		return isWanted && l.address.Is4() && wanted.clientID == "" && l.clientID != "*" && !strings.HasSuffix(l.clientID, l.owner)
	})
}

// servedBy gives a table without a DUID the native back end's, so that guests can renew after a switch from it.
func (t leaseTable) servedBy(own *model.Host) leaseTable {
	if t.serverID == "" && own != nil && slices.ContainsFunc(own.Addresses, func(a model.Address) bool { return a.IP.Is6() }) {
		t.serverID = model.ClientID(own.ServerDUID()).Dnsmasq()
	}
	return t
}

// seed returns a lease file in which every IPv4 port has its lease, since dnsmasq does not renew one that it does
// not know. These never end, because a guest may hold a longer lease than is given now. IPv6 leases, and those that go
// by a port's client id, cannot be made up, so those that still hold are carried over.
func (t leaseTable) seed(before, now map[netip.Addr]holder) []byte {
	byID := map[netip.Addr]lease{}
	for _, l := range t.leases {
		if id := now[l.address].clientID; id != "" && l.clientID == id.Dnsmasq() && !l.stale(before, now) {
			byID[l.address] = l
		}
	}
	var text bytes.Buffer
	for _, address := range slices.SortedFunc(maps.Keys(now), netip.Addr.Compare) {
		if l := byID[address]; address.Is4() {
			fmt.Fprintf(&text, "0 %s %s * %s\n", cmp.Or(l.owner, now[address].mac.String()), address, cmp.Or(l.clientID, "*"))
		}
	}
	if t.serverID != "" {
		fmt.Fprintf(&text, "duid %s\n", t.serverID)
		for _, l := range t.leases {
			if l.address.Is6() && !l.stale(before, now) {
				text.WriteString(l.line)
			}
		}
	}
	return text.Bytes()
}

// releaseStale ends the leases that no longer hold, and reports whether dnsmasq has dropped them all. It takes a
// reading of the lease file from before the reload too, since dnsmasq may be rewriting the file just after one.
func (s *Daemons) releaseStale(ctx context.Context, instance Instance, earlier leaseTable, before, now map[netip.Addr]holder) bool {
	table := s.readLeases(instance.Folder)
	stale := map[netip.Addr]lease{}
	for _, l := range slices.Concat(earlier.leases, table.leases) {
		if l.stale(before, now) {
			stale[l.address] = l
		}
	}
	if len(stale) > maxReleases {
		return false
	}
	for _, l := range stale {
		if !s.release(ctx, instance, l, cmp.Or(table.serverID, earlier.serverID)) {
			return false
		}
	}
	return true
}

func (s *Daemons) release(ctx context.Context, instance Instance, l lease, serverID string) bool {
	ctx, cancel := context.WithTimeout(ctx, releaseTimeout)
	defer cancel()
	device := instance.deviceFor(l.address)
	argv := l.releaseCommand(device, serverID)
	command := exec.CommandContext(ctx, argv[0], argv[1:]...)
	command.Env = environ.Minimal()
	if device == "" || !plainFields.MatchString(l.owner+" "+l.clientID+" "+serverID) || namespace.Do(instance.Namespace, command.Start) != nil {
		return false
	}
	if l.address.Is6() {
		// dhcp_release6 sleeps a second before it looks for the answer again, so it is not waited for.
		defer func() { cancel(); _ = command.Wait() }()
	} else if command.Wait() != nil {
		return false
	}
	backoff := retry.Backoff{First: time.Millisecond, Max: 50 * time.Millisecond}
	for ctx.Err() == nil {
		backoff.Wait(ctx)
		table := s.readLeases(instance.Folder)
		rewriting := l.address.Is6() && table.serverID == ""
		if !rewriting && !slices.ContainsFunc(table.leases, func(held lease) bool { return held.address == l.address && held.owner == l.owner }) {
			return true
		}
	}
	return false
}

func (l lease) releaseCommand(device, serverID string) []string {
	if l.address.Is4() {
		return []string{"dhcp_release", device, l.address.String(), l.owner, l.clientID}
	}
	return []string{
		"dhcp_release6", "--iface", device, "--ip", l.address.String(),
		"--client-id", l.clientID, "--server-id", serverID, "--iaid", l.owner,
	}
}
