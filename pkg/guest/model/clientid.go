package model

import (
	"errors"
	"strings"

	"netagent/pkg/neutron"
)

var errContestedClientID = errors.New("the client id is skipped: it is also another port's, or holds another port's MAC")

// ClientID holds the bytes of a DHCPv4 client identifier or a DUID.
type ClientID string

func parseClientID(value string) (ClientID, error) {
	value = strings.TrimSpace(firstLine(value))
	id := []byte(value)
	if strings.Contains(value, ":") {
		var err error
		id, err = parseHex(value)
		if err != nil {
			return "", err
		}
	} else if strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r == ',' || r == '"' }) || value == "*" {
		return "", errors.New("a client id is bytes in hex with colons, or text without commas and quotes")
	}
	if len(id) < 2 || len(id) > maxValue4 {
		return "", errors.New("a client id has 2 to 255 bytes")
	}
	return ClientID(id), nil
}

// Dnsmasq returns what follows "id:" in a host line: always bytes in hex.
func (id ClientID) Dnsmasq() string { return formatHex([]byte(id)) }

// bare drops the type 0 that some clients put before a textual id, and others do not.
func (id ClientID) bare() ClientID { return ClientID(strings.TrimPrefix(string(id), "\x00")) }

func (id ClientID) hash() uint64 { return hashOf(id.bare()) ^ clientIDSalt }

// namedIn returns the port whose MAC is in an id. Clients end their ids with their MAC (RFC 2132 and 4361), and an
// InfiniBand port's MAC is made of both ends of the GUID that ends its id (RFC 4390).
func (n *Network) namedIn(id ClientID) *Host {
	const guidLength = 8
	var mac neutron.MAC
	if len(id) < len(mac) {
		return nil
	}
	copy(mac[:], id[len(id)-len(mac):])
	if host := n.ByMAC(mac); host != nil || len(id) < guidLength {
		return host
	}
	copy(mac[:3], id[len(id)-guidLength:])
	return n.ByMAC(mac)
}

// ByClientID returns the port that has the right to a client id, or nil. An id that holds a port's MAC can belong
// only to that port. Any other id that two ports claim belongs to neither; both are still found by MAC.
func (n *Network) ByClientID(id ClientID) *Host {
	claims := func(h *Host) bool {
		return h.extras != nil && h.extras.clientID != "" && h.extras.clientID.bare() == id.bare()
	}
	if named := n.namedIn(id); named != nil {
		if claims(named) {
			return named
		}
		return nil
	}
	var owner *Host
	for host := range n.index.find(id.hash()) {
		if claims(host) {
			if owner != nil {
				return nil
			}
			owner = host
		}
	}
	return owner
}

// ClientID returns a port's client id. It is empty if the port has none, or no right to it.
func (n *Network) ClientID(host *Host) ClientID {
	if host.extras == nil || n.ByClientID(host.extras.clientID) != host {
		return ""
	}
	return host.extras.clientID
}
