package firewall

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/google/renameio/v2"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/internal/nlattr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// snapshotDir holds each namespace's rules as last seen, so that neither a change nor a restart has to fork
// iptables-save. A file counts only while the kernel's version is the one that it names; losing one costs two forks.
const snapshotDir = "/run/netagent-firewall"

// firstGeneration is that of a namespace in which nothing was ever committed.
const firstGeneration = 1

// rulesVersion names one state of a namespace's nftables: each commit, by anyone, raises the generation by one.
// The zero value stands for unknown, which is all that iptables-legacy offers.
type rulesVersion struct {
	cookie     uint64
	generation uint32
}

// snapshot is a namespace's rules: IPv4, then IPv6.
type snapshot struct {
	version  rulesVersion
	families [2]ruleset
	// fingerprint is that of the legacy tables just before they were read.
	fingerprint legacyFingerprint
	// stored is set if the file holds this already.
	stored bool
}

func versionOf(s namespace.Netfilter) (rulesVersion, error) {
	cookie, err := s.Cookie()
	if err != nil {
		return rulesVersion{}, fmt.Errorf("read the namespace's cookie: %w", err)
	}
	replies, err := s.Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETGEN, 0, unix.AF_UNSPEC).Execute(unix.NETLINK_NETFILTER, 0)
	if err != nil {
		return rulesVersion{}, fmt.Errorf("read the nftables generation: %w", err)
	}
	for _, reply := range replies {
		if id := nlattr.Find(reply[nl.SizeofNfgenmsg:], unix.NFTA_GEN_ID); len(id) == 4 {
			return rulesVersion{cookie, binary.BigEndian.Uint32(id)}, nil
		}
	}
	return rulesVersion{}, errors.New("the kernel named no nftables generation")
}

// hasTables errs on the side of yes.
func hasTables(s namespace.Netfilter, ipv6 bool) bool {
	family := uint8(unix.NFPROTO_IPV4)
	if ipv6 {
		family = unix.NFPROTO_IPV6
	}
	tables, err := s.Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETTABLE, unix.NLM_F_DUMP, family).Execute(unix.NETLINK_NETFILTER, 0)
	return err != nil || len(tables) > 0
}

func readRulesVersion(ns spec.Namespace) (rulesVersion, error) {
	socket, err := namespace.OpenNetfilter(ns)
	if err != nil {
		return rulesVersion{}, err
	}
	defer socket.Close()
	return versionOf(socket)
}

// snapshot reads a namespace's rules, with as few forks as are safe.
func (t iptablesTools) snapshot(ctx context.Context, ns spec.Namespace) (current snapshot, err error) {
	if !t.nftables {
		current.fingerprint = readLegacyFingerprint(ns)
		for i := range current.families {
			current.families[i], err = t.save(ctx, ns, i == 1)
			if err != nil {
				break
			}
		}
		return current, err
	}
	socket, err := namespace.OpenNetfilter(ns)
	if err != nil {
		return current, err
	}
	defer socket.Close()
	current.version, err = versionOf(socket)
	if err != nil || current.version.generation == firstGeneration {
		return current, err
	}
	if stored, found := loadSnapshot(ns, current.version); found {
		return stored, nil
	}
	for i := range current.families {
		if hasTables(socket, i == 1) {
			current.families[i], err = t.save(ctx, ns, i == 1)
			if err != nil {
				return current, err
			}
		}
	}
	// After a commit meanwhile, the version is an old one: it matches nothing, and so forces a new read.
	return current, nil
}

var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

const snapshotSeparator = "\x00"

func (v rulesVersion) header() string {
	return fmt.Sprintf("format 1, boot %s, namespace %d, generation %d\n", bootID(), v.cookie, v.generation)
}

func snapshotPath(ns spec.Namespace) string {
	return filepath.Join(snapshotDir, filepath.Base(string(ns))+".rules")
}

func loadSnapshot(ns spec.Namespace, version rulesVersion) (snapshot, bool) {
	snapshot := snapshot{version: version, stored: true}
	text, err := os.ReadFile(snapshotPath(ns))
	parts := strings.Split(string(text), snapshotSeparator)
	if err != nil || len(parts) != 4 || parts[0] != version.header() {
		return snapshot, false
	}
	for i := range snapshot.families {
		snapshot.families[i], err = parseRuleset(parts[i+1])
		if err != nil {
			return snapshot, false
		}
	}
	return snapshot, true
}

// store ignores failures: without the file, the next read forks.
func (s snapshot) store(ns spec.Namespace) {
	if s.stored || s.version.generation <= firstGeneration || os.MkdirAll(snapshotDir, 0o700) != nil {
		return
	}
	_ = renameio.WriteFile(snapshotPath(ns), []byte(s.version.header()+snapshotSeparator+s.text()), 0o600, renameio.WithTempDir(snapshotDir))
}

func (s snapshot) text() string {
	return s.families[0].String() + snapshotSeparator + s.families[1].String() + snapshotSeparator
}

func (s snapshot) digest() [sha256.Size]byte { return sha256.Sum256([]byte(s.text())) }
