// Package neutron holds Neutron's data, notices and calls as Go types. Package rpc carries and validates them, so
// that an ID is safe in a path and an address is an address.
package neutron

import (
	"fmt"
	"net"
	"strings"

	"github.com/google/uuid"
)

// ID is a Neutron UUID in lower case. The empty ID stands for null.
type ID string

const idLength = 36

// ParseID accepts only the hyphenated form, so that the result is safe in paths and device names.
func ParseID(text string) (ID, error) {
	if len(text) != idLength || uuid.Validate(text) != nil {
		return "", fmt.Errorf("%.64q is not a UUID", text)
	}
	return ID(strings.ToLower(text)), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (id *ID) UnmarshalText(text []byte) (err error) {
	if len(text) == 0 {
		*id = ""
		return nil
	}
	*id, err = ParseID(string(text))
	return err
}

// Device returns the name that the stock agents give to a device: prefix and ID, cut to 14 characters.
func (id ID) Device(prefix string) string {
	name := prefix + string(id)
	return name[:min(len(name), 14)]
}

// MAC is an Ethernet address that can be compared and used as a map key.
type MAC [6]byte

// ParseMAC reads a six-byte address in any form that [net.ParseMAC] takes.
func ParseMAC(text string) (MAC, error) {
	parsed, err := net.ParseMAC(text)
	if err != nil || len(parsed) != len(MAC{}) {
		return MAC{}, fmt.Errorf("%.64q is not a MAC address", text)
	}
	return MAC(parsed), nil
}

// HardwareAddr returns the address in the standard library's form.
func (m MAC) HardwareAddr() net.HardwareAddr { return m[:] }

// String returns the form fa:16:3e:00:00:01.
func (m MAC) String() string { return m.HardwareAddr().String() }

// MarshalText implements encoding.TextMarshaler.
func (m MAC) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (m *MAC) UnmarshalText(text []byte) (err error) {
	*m, err = ParseMAC(string(text))
	return err
}
