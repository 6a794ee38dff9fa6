package inspect

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"netagent/pkg/neutron"
)

// ErrBadQuestion is for a question that no packet could stand for.
var ErrBadQuestion = errors.New("see 'netagent explain --help'")

// Question is what `explain` is asked. The Query's text and Destination may each end in a port.
type Question struct {
	Query
	// Destination is an address or a guest. Without one, the packet goes to somewhere outside.
	Destination string
	// Protocol is tcp, udp, sctp or icmp. Without one it is tcp if there is a port, and else icmp.
	Protocol string
	// From is the client on the way in. Without one, the packet comes from somewhere outside.
	From netip.Addr
}

// CutPort splits ADDRESS:PORT, [ADDRESS]:PORT and, with afterName, NAME:PORT. The port is zero if the text has none.
func CutPort(text string, afterName bool) (rest string, port uint16, _ error) {
	text = strings.TrimSpace(text)
	if subject, _ := ParseSubject(text); subject.Address.IsValid() || subject.MAC != (neutron.MAC{}) {
		return text, 0, nil
	}
	at := strings.LastIndex(text, ":")
	if at < 0 {
		return text, 0, nil
	}
	rest = text[:at]
	if address, err := netip.ParseAddr(strings.Trim(rest, "[]")); err == nil {
		rest = address.String()
	} else if !afterName || strings.Contains(rest, ":") {
		return text, 0, nil
	}
	number, err := strconv.ParseUint(text[at+1:], 10, 16)
	if err != nil || number == 0 {
		return "", 0, fmt.Errorf("%.16q is no port from 1 to 65535", text[at+1:])
	}
	return rest, uint16(number), nil
}

// Hop is a stage of a packet's way, or a service beside it.
type Hop string

// The hops.
const (
	HopPort     Hop = "port"
	HopLease    Hop = "lease"
	HopGuest    Hop = "guest"
	HopRouter   Hop = "router"
	HopRoute    Hop = "route"
	HopFirewall Hop = "firewall"
	HopNAT      Hop = "nat"
	HopVPN      Hop = "vpn"
	HopGateway  Hop = "gateway"
	HopAnswer   Hop = "answer"
	HopDNS      Hop = "dns"
	HopMetadata Hop = "metadata"
	HopAgent    Hop = "agent"
)

// Verdict sums an explanation up.
type Verdict string

// The verdicts.
const (
	// Healthy means that every hop of the packet's way on this host was checked, and that nothing has a fault.
	Healthy Verdict = "healthy"
	// Incomplete means that no fault was found, and that some of the way could not be checked here.
	Incomplete   Verdict = "incomplete"
	Trouble      Verdict = "trouble"
	UnknownGuest Verdict = "unknown"
)

// Explanation is the answer to a Question.
type Explanation struct {
	// Known is false if no role has heard of the subject.
	Known    bool      `json:"known"`
	Findings []Finding `json:"findings"`
	Verdict  Verdict   `json:"verdict"`
	// Cause is that of the finding which the conclusion names.
	Cause string `json:"cause,omitempty"`
	// NextHost is where the packet's way goes on.
	NextHost string `json:"next_host,omitempty"`
	// Conclusion is one sentence.
	Conclusion string `json:"conclusion"`
}

// Finding is one step of an explanation.
type Finding struct {
	Kind string     `json:"kind"`
	ID   neutron.ID `json:"id,omitempty"`
	Name string     `json:"name,omitempty"`
	Hop  Hop        `json:"hop,omitempty"`
	// OK is false for a cause of trouble.
	OK bool `json:"ok"`
	// Unchecked goes with OK, and says that the hop is not known to work either.
	Unchecked bool   `json:"unchecked,omitempty"`
	Text      string `json:"text"`
	// Cause is a word for the trouble that scripts can rely on.
	Cause string `json:"cause,omitempty"`
	// Advice says what to do, about trouble or to check the hop.
	Advice string `json:"advice,omitempty"`
	// Host is where an unchecked hop is.
	Host string `json:"host,omitempty"`
}

// Subject is a guest as the DHCP role looks for it. At most one field is set.
type Subject struct {
	Address netip.Addr
	MAC     neutron.MAC
	// Port is a port's ID, or the start of one.
	Port string
}

// DHCPInterface is where this host serves a subnet's guests.
type DHCPInterface struct {
	Namespace, Device string
	// Address is this host's on the subnet, if it has one.
	Address netip.Addr
	// Metadata is set if guests are told to ask for their metadata here.
	Metadata bool
	// Forwards is set if queries for others' names go to upstream servers.
	Forwards bool
}
