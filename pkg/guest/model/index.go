package model

import (
	"cmp"
	"hash/maphash"
	"iter"
	"slices"
)

const (
	digitBits = 4
	leafSize  = 32
	hashBits  = 64
)

// The seed is secret, so that a tenant cannot choose keys that fall into one leaf.
var seed = maphash.MakeSeed()

// Port IDs, names and client ids are all strings. The salts keep one from passing for another.
const (
	nameSalt = iota + 1
	clientIDSalt
)

func hashOf[K comparable](key K) uint64 { return maphash.Comparable(seed, key) }

// index is a persistent trie from hashes to hosts: a change copies one path and shares the rest. It stores no
// keys, so a caller checks each host that it finds. The nil index is empty.
type index struct {
	children *[1 << digitBits]*index
	entries  []entry
}

type entry struct {
	hash uint64
	host *Host
}

func digit(hash uint64, usedBits int) uint64 { return hash << usedBits >> (hashBits - digitBits) }

// newIndex reorders entries, and does not keep them.
func newIndex(entries []entry, usedBits int) *index {
	slices.SortFunc(entries, func(a, b entry) int { return cmp.Compare(a.hash, b.hash) })
	return indexOfSorted(entries, usedBits)
}

func indexOfSorted(entries []entry, usedBits int) *index {
	if len(entries) == 0 {
		return nil
	}
	if len(entries) <= leafSize || usedBits == hashBits {
		return &index{entries: slices.Clone(entries)}
	}
	children := new([1 << digitBits]*index)
	for len(entries) > 0 {
		branch, count := digit(entries[0].hash, usedBits), 1
		for count < len(entries) && digit(entries[count].hash, usedBits) == branch {
			count++
		}
		children[branch] = indexOfSorted(entries[:count], usedBits+digitBits)
		entries = entries[count:]
	}
	return &index{children: children}
}

// edit replaces the leaf of a hash by what change makes of a copy of it.
func (x *index) edit(hash uint64, usedBits int, change func([]entry) []entry) *index {
	if x == nil {
		return newIndex(change(nil), usedBits)
	}
	if x.children == nil {
		return newIndex(change(slices.Clone(x.entries)), usedBits)
	}
	children, branch := *x.children, digit(hash, usedBits)
	children[branch] = children[branch].edit(hash, usedBits+digitBits, change)
	if children == [1 << digitBits]*index{} {
		return nil
	}
	return &index{children: &children}
}

func (x *index) with(added entry) *index {
	return x.edit(added.hash, 0, func(leaf []entry) []entry { return append(leaf, added) })
}

func (x *index) without(removed entry) *index {
	return x.edit(removed.hash, 0, func(leaf []entry) []entry {
		return slices.DeleteFunc(leaf, func(e entry) bool { return e == removed })
	})
}

func (x *index) find(hash uint64) iter.Seq[*Host] {
	return func(yield func(*Host) bool) {
		node := x
		for usedBits := 0; node != nil && node.children != nil; usedBits += digitBits {
			node = node.children[digit(hash, usedBits)]
		}
		if node == nil {
			return
		}
		for _, e := range node.entries {
			if e.hash == hash && !yield(e.host) {
				return
			}
		}
	}
}

// first returns the matching host with the lowest ID. Two ports share a MAC or an address only while the notice of
// a deletion is on its way, but the answer must not depend on the order of arrival even then.
func (x *index) first(hash uint64, matches func(*Host) bool) (found *Host) {
	for host := range x.find(hash) {
		if matches(host) && (found == nil || host.PortID < found.PortID) {
			found = host
		}
	}
	return found
}

func (x *index) walk(visit func(entry)) {
	if x == nil {
		return
	}
	for _, e := range x.entries {
		visit(e)
	}
	if x.children != nil {
		for _, child := range x.children {
			child.walk(visit)
		}
	}
}
