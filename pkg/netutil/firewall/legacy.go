package firewall

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/maphash"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// legacyFamily says where the kernel keeps the tables of iptables-legacy, which it hands out by getsockopt. Reading
// them so costs a twentieth of an iptables-save, and needs neither that program nor the host's lock.
type legacyFamily struct {
	names         string
	domain, level int
	// These are offsets in struct ipt_entry or ip6t_entry.
	nextOffset, countersOffset int
}

var legacyFamilies = [2]legacyFamily{
	{"ip_tables_names", unix.AF_INET, unix.SOL_IP, 90, 96},
	{"ip6_tables_names", unix.AF_INET6, unix.SOL_IPV6, 142, 152},
}

const (
	optionGetInfo, optionGetEntries = 64, 65 // IPT_SO_GET_INFO and IPT_SO_GET_ENTRIES
	tableNameSize                   = 32
	infoSizeOffset, infoLength      = 80, 84 // in struct ipt_getinfo
	entriesOffset                   = 40     // in struct ipt_get_entries
	countersLength                  = 16
)

// visitLegacyTables shows the entries of each table, with their counters cleared. The family is 0 or 1.
func visitLegacyTables(ns spec.Namespace, visit func(family int, entries []byte)) error {
	return namespace.Do(ns, func() error {
		for i, family := range legacyFamilies {
			if err := family.visit(func(entries []byte) { visit(i, entries) }); err != nil {
				return fmt.Errorf("read the legacy tables of %s: %w", ns, err)
			}
		}
		return nil
	})
}

// visit reads the calling thread's namespace.
func (f legacyFamily) visit(visit func(entries []byte)) error {
	// Asking for a table that is not listed would make it.
	names, err := namespace.ReadProcFile("/proc/thread-self/net/"+f.names, make([]byte, 8*tableNameSize))
	if err != nil || len(names) == 0 {
		return namespace.IgnoreMissing(err)
	}
	socket, err := unix.Socket(f.domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if errors.Is(err, unix.EAFNOSUPPORT) {
		return nil
	}
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	for name := range strings.FieldsSeq(string(names)) {
		entries, err := f.entries(socket, name)
		if err != nil {
			return fmt.Errorf("table %s: %w", name, err)
		}
		f.clearCounters(entries)
		visit(entries)
	}
	return nil
}

// entries fails with EAGAIN if the table changes its size meanwhile.
func (f legacyFamily) entries(socket int, table string) ([]byte, error) {
	info := make([]byte, infoLength)
	copy(info[:tableNameSize-1], table)
	if err := f.get(socket, optionGetInfo, info); err != nil {
		return nil, err
	}
	size := binary.NativeEndian.Uint32(info[infoSizeOffset:])
	request := make([]byte, entriesOffset+size)
	copy(request[:tableNameSize-1], table)
	binary.NativeEndian.PutUint32(request[tableNameSize:], size)
	return request[entriesOffset:], f.get(socket, optionGetEntries, request)
}

// get is a getsockopt whose buffer holds the question too.
func (f legacyFamily) get(socket, option int, buffer []byte) error {
	length := uint32(len(buffer))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), uintptr(f.level), uintptr(option),
		uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&length)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func (f legacyFamily) clearCounters(entries []byte) {
	for header := f.countersOffset + countersLength; len(entries) >= header; {
		clear(entries[f.countersOffset:header])
		next := max(header, int(binary.NativeEndian.Uint16(entries[f.nextOffset:])))
		entries = entries[min(next, len(entries)):]
	}
}

// legacyFingerprint changes with a namespace's legacy rules, and not with its traffic. Zero stands for unknown.
type legacyFingerprint uint64

var fingerprintSeed = maphash.MakeSeed()

func readLegacyFingerprint(ns spec.Namespace) legacyFingerprint {
	var hash maphash.Hash
	hash.SetSeed(fingerprintSeed)
	err := visitLegacyTables(ns, func(_ int, entries []byte) { _, _ = hash.Write(entries) })
	if err != nil {
		return 0
	}
	return legacyFingerprint(hash.Sum64())
}
