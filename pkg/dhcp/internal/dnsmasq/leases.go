package dnsmasq

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"netagent/pkg/dhcp/internal/model"
)

const (
	// maxReleases is how many leases are worth a process each. Past that, a restart is cheaper.
	maxReleases = 16
	releaseWait = time.Second
)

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
func readLeases(folder string) leaseTable {
	text, _ := os.ReadFile(filepath.Join(folder, leasesFile))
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
func LeaseExpiry(folder string, address netip.Addr) (expiry time.Time, found bool) {
	for _, l := range readLeases(folder).leases {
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

// servedBy gives a table without a DUID the native back end's, so that guests can renew after a switch from it.
func (t leaseTable) servedBy(own *model.Host) leaseTable {
	if t.serverID == "" && own != nil && slices.ContainsFunc(own.Addresses, func(a model.Address) bool { return a.IP.Is6() }) {
		t.serverID = model.ClientID(own.ServerDUID()).Dnsmasq()
	}
	return t
}

// seed returns a lease file in which every IPv4 port has its lease, since dnsmasq does not renew one that it does
// not know. IPv6 leases cannot be made up, so those that still hold are carried over.
func (t leaseTable) seed(before, now map[netip.Addr]holder, duration time.Duration) []byte {
	var expiry int64
	if duration >= 0 {
		expiry = time.Now().Add(duration).Unix()
	}
	var text bytes.Buffer
	for _, address := range slices.SortedFunc(maps.Keys(now), netip.Addr.Compare) {
		if address.Is4() {
			fmt.Fprintf(&text, "%d %s %s * *\n", expiry, now[address].mac, address)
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
func releaseStale(ctx context.Context, instance Instance, earlier leaseTable, before, now map[netip.Addr]holder) bool {
	table, stale := readLeases(instance.Folder), map[netip.Addr]lease{}
	for _, l := range slices.Concat(earlier.leases, table.leases) {
		if l.stale(before, now) {
			stale[l.address] = l
		}
	}
	if len(stale) > maxReleases {
		return false
	}
	for _, l := range stale {
		if !l.release(ctx, instance, cmp.Or(table.serverID, earlier.serverID)) {
			return false
		}
	}
	return true
}

func (l lease) release(ctx context.Context, instance Instance, serverID string) bool {
	ctx, cancel := context.WithTimeout(ctx, releaseWait)
	defer cancel()
	device := instance.deviceFor(l.address)
	argv := l.releaseCommand(device, serverID)
	command := exec.CommandContext(ctx, argv[0], argv[1:]...)
	if device == "" || instance.Namespace.Do(command.Start) != nil {
		return false
	}
	if l.address.Is6() {
		// dhcp_release6 sleeps a second before it looks for the answer again, so it is not waited for.
		defer func() { cancel(); _ = command.Wait() }()
	} else if command.Wait() != nil {
		return false
	}
	for pause := time.Millisecond; ctx.Err() == nil; pause = min(2*pause, 50*time.Millisecond) {
		time.Sleep(pause)
		table := readLeases(instance.Folder)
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
