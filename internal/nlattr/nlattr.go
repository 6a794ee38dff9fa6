// Package nlattr reads netlink's attributes in place.
package nlattr

import (
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// Aligned is the room that an attribute or a message of some length takes.
func Aligned(length int) int { return (length + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1) }

// All yields each attribute's type, without its flags, and its payload. It stops at one that is cut short.
func All(list []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for rest := list; len(rest) >= unix.SizeofNlAttr; {
			length := int(binary.NativeEndian.Uint16(rest))
			kind := binary.NativeEndian.Uint16(rest[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if length < unix.SizeofNlAttr || length > len(rest) || !yield(kind, rest[unix.SizeofNlAttr:length]) {
				return
			}
			rest = rest[min(Aligned(length), len(rest)):]
		}
	}
}

// Find returns the payload of the attribute at a path of nested ones, or nil.
func Find(list []byte, kind uint16, inner ...uint16) []byte {
	for found, payload := range All(list) {
		if found == kind && len(inner) > 0 {
			return Find(payload, inner[0], inner[1:]...)
		} else if found == kind {
			return payload
		}
	}
	return nil
}
