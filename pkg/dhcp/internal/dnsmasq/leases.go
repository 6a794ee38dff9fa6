package dnsmasq

import (
	"bytes"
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
)

const (
	// maxReleases is how many leases are worth a process each. Past that, a restart is cheaper.
	maxReleases = 16
	releaseWait = 500 * time.Millisecond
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

// releaseStale ends the leases that no longer hold, and reports whether dnsmasq has dropped them all.
func releaseStale(ctx context.Context, instance Instance, before, now map[netip.Addr]holder) bool {
	table := readLeases(instance.Folder)
	stale := slices.DeleteFunc(table.leases, func(l lease) bool { return !l.stale(before, now) })
	if len(stale) == 0 {
		return true
	} else if len(stale) > maxReleases {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, releaseWait+time.Duration(len(stale))*50*time.Millisecond)
	defer cancel()
	for _, l := range stale {
		device := instance.deviceFor(l.address)
		argv := l.releaseCommand(device, table.serverID)
		command := exec.CommandContext(ctx, argv[0], argv[1:]...)
		if device == "" || instance.Namespace.Do(command.Start) != nil || command.Wait() != nil {
			return false
		}
	}
	for pause := time.Millisecond; ctx.Err() == nil; pause *= 2 {
		time.Sleep(pause)
		if !slices.ContainsFunc(readLeases(instance.Folder).leases, func(l lease) bool { return slices.Contains(stale, l) }) {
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
