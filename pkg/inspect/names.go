package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"
	"unicode"

	"netagent/pkg/neutron"
)

// The kinds of thing that a command can name.
const (
	KindRouter  = "router"
	KindNetwork = "network"
	KindPort    = "port"
)

// MaxNameLength is Neutron's limit, in characters.
const MaxNameLength = 255

// Errors of a name that does not lead to one thing.
var (
	ErrNotFound  = errors.New("not on this host")
	ErrAmbiguous = errors.New("say which")
)

// Text makes a tenant's text safe for a terminal, a log and a metric's label: valid UTF-8, on one line, with no control
// or formatting character.
func Text(text string) string {
	length := 0
	return strings.Map(func(r rune) rune {
		length++
		switch {
		case length > MaxNameLength:
			return -1
		case !unicode.IsPrint(r):
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

// Label is what people call a resource. Both fields have been through Text, and either may be empty.
type Label struct {
	Name      string `json:"name,omitempty"`
	ProjectID string `json:"project_id,omitempty"`
}

// NewLabel cleans what the server said.
func NewLabel(name, project string) Label { return Label{Name: Text(name), ProjectID: Text(project)} }

// Call is how a sentence refers to a resource: by its name in quotes, or else by the start of its ID.
func (l Label) Call(kind string, id neutron.ID) string {
	if l.Name != "" {
		return fmt.Sprintf("%s %q", kind, l.Name)
	}
	return fmt.Sprintf("%s %.8s", kind, id)
}

// Query is how an operator has named something.
type Query struct {
	// Text is a name, an ID or its start, a namespace, a tap device, an instance's ID, an address or a MAC.
	Text string
	// Kinds are those that will do. None stands for all.
	Kinds []string
	// Project is a project's ID or its start, and Network a network's name, ID or its start. Either may be empty.
	Project, Network string
}

// Target is the one thing that a Query means.
type Target struct {
	Kind string `json:"kind"`
	// ID is empty for a guest of which only the address is known.
	ID neutron.ID `json:"id,omitempty"`
	Label

	// The rest is for a port.
	NetworkID  neutron.ID   `json:"network_id,omitempty"`
	InstanceID string       `json:"device_id,omitempty"`
	Owner      string       `json:"device_owner,omitempty"`
	MAC        neutron.MAC  `json:"mac_address,omitzero"`
	Addresses  []netip.Addr `json:"addresses,omitempty"`
	// Floating is the floating IP by which the port was named. One with port forwardings names its router.
	Floating netip.Addr `json:"floating_ip,omitzero"`
	// DNSName and LeaseExpiresAt are told only of the ports that `show` lists for a network of a topology file.
	DNSName        string    `json:"dns_name,omitempty"`
	LeaseExpiresAt time.Time `json:"lease_expires_at,omitzero"`
}

// TargetOf describes a port.
func TargetOf(port *neutron.Port) Target {
	target := Target{
		Kind: KindPort, ID: port.ID, Label: NewLabel(port.Name, port.ProjectID),
		NetworkID: port.NetworkID, InstanceID: Text(port.DeviceID), Owner: Text(port.DeviceOwner), MAC: port.MAC,
	}
	for _, fixed := range port.FixedIPs {
		target.Addresses = append(target.Addresses, fixed.Address)
	}
	return target
}

// String is for a sentence.
func (t Target) String() string {
	if t.ID == "" && len(t.Addresses) > 0 {
		return t.Addresses[0].String()
	}
	return t.Call(cmp.Or(t.Kind, KindPort), t.ID)
}

// Inventory is what the server has told a role. Nothing that it points to may be changed.
type Inventory struct {
	Routers  []*neutron.Router
	Networks []Network
}

// Network is one with its ports, which are listed only when they are asked for.
type Network struct {
	*neutron.Network
	ListPorts func() []*neutron.Port
}
