package rpc

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"netagent/pkg/neutron"
)

// objectType is a type of Neutron's versioned objects, at one version.
type objectType struct{ name, version string }

// These have the same version in every release from Zed on.
var (
	portForwardingType  = objectType{"PortForwarding", "1.3"}
	conntrackHelperType = objectType{"ConntrackHelper", "1.0"}
	ndpProxyType        = objectType{"NDPProxy", "1.0"}
	qosPolicyType       = objectType{"QosPolicy", "1.10"}
)

func (t objectType) topic() string { return "neutron-vo-" + t.name + "-" + t.version }

type wireObject[W any] struct {
	Name string `json:"versioned_object.name"`
	Data W      `json:"versioned_object.data"`
}

func decodeObject[W, T any](kind objectType, text json.RawMessage, convert func(W) (T, error)) (value T, err error) {
	var object wireObject[W]
	err = json.Unmarshal(text, &object)
	if err == nil && object.Name != kind.name {
		err = fmt.Errorf("an object of type %.64q", object.Name)
	}
	if err == nil {
		value, err = convert(object.Data)
	}
	if err != nil {
		var raw wireObject[json.RawMessage]
		_ = json.Unmarshal(text, &raw)
		return *new(T), fmt.Errorf("%s %s: %w", kind.name, cmp.Or(idOf(raw.Data), "without an id"), err)
	}
	return value, nil
}

// decodeObjects skips a bad object, since the list serves many tenants. One that is no object of the type at all
// means that the answer is not what was asked for.
func decodeObjects[W, T any](d *decoder, kind objectType, text json.RawMessage, convert func(W) (T, error)) ([]T, error) {
	items, err := decodeList[json.RawMessage](text)
	if err != nil {
		return nil, err
	}
	values := make([]T, 0, len(items))
	for _, item := range items {
		value, err := decodeObject(kind, item, convert)
		if err == nil {
			values = append(values, value)
			continue
		}
		var object wireObject[struct{}]
		if json.Unmarshal(item, &object) != nil || object.Name != kind.name {
			return nil, err
		}
		d.skip(err)
	}
	return values, nil
}

// scalar is a value that the server writes now as a number and now as a string.
type scalar string

func (s *scalar) UnmarshalJSON(text []byte) error {
	if json.Unmarshal(text, (*string)(s)) == nil {
		return nil
	}
	return json.Unmarshal(text, (*json.Number)(s))
}

// The protocols that have ports, and those that port forwarding accepts although they have none.
var protocolNumbers = map[string]uint8{
	"icmp": 1, "tcp": 6, "udp": 17, "dccp": 33, "gre": 47, "icmpv6": 58, "ipv6-icmp": 58, "sctp": 132, "udplite": 136,
}

func (s scalar) protocol() (uint8, error) {
	if number, known := protocolNumbers[strings.ToLower(string(s))]; known {
		return number, nil
	}
	number, err := strconv.ParseUint(string(s), 10, 8)
	if err != nil || number == 0 {
		return 0, fmt.Errorf("unknown protocol %.32q", s)
	}
	return uint8(number), nil
}

// ports reads "80" or "80:89".
func (s scalar) ports() (neutron.PortRange, error) {
	firstText, lastText, isRange := strings.Cut(string(s), ":")
	if !isRange {
		lastText = firstText
	}
	first, firstErr := strconv.ParseUint(firstText, 10, 16)
	last, lastErr := strconv.ParseUint(lastText, 10, 16)
	if firstErr != nil || lastErr != nil || first == 0 || first > last {
		return neutron.PortRange{}, fmt.Errorf("%.32q is no port or range of ports", s)
	}
	return neutron.PortRange{First: uint16(first), Last: uint16(last)}, nil
}

type wirePortForwarding struct {
	ID              neutron.ID `json:"id"`
	FloatingIPID    neutron.ID `json:"floatingip_id"`
	FloatingAddress netip.Addr `json:"floating_ip_address"`
	Protocol        scalar     `json:"protocol"`
	InternalAddress netip.Addr `json:"internal_ip_address"`
	ExternalRange   scalar     `json:"external_port_range"`
	InternalRange   scalar     `json:"internal_port_range"`
	ExternalPort    scalar     `json:"external_port"`
	InternalPort    scalar     `json:"internal_port"`
}

func (w wirePortForwarding) convert() (neutron.PortForwarding, error) {
	protocol, protocolErr := w.Protocol.protocol()
	external, externalErr := cmp.Or(w.ExternalRange, w.ExternalPort).ports()
	internal, internalErr := cmp.Or(w.InternalRange, w.InternalPort).ports()
	err := cmp.Or(checkIDs(w.ID, w.FloatingIPID), checkIPv4(w.FloatingAddress), checkIPv4(w.InternalAddress),
		protocolErr, externalErr, internalErr)
	if span := internal.Last - internal.First; err == nil && span != 0 && span != external.Last-external.First {
		err = errors.New("the internal ports are neither one port nor as many as the external ones")
	}
	return neutron.PortForwarding{
		ID: w.ID, FloatingIPID: w.FloatingIPID, FloatingAddress: w.FloatingAddress, Protocol: protocol,
		ExternalPorts: external, InternalAddress: w.InternalAddress, InternalPorts: internal,
	}, err
}

type wireConntrackHelper struct {
	ID       neutron.ID `json:"id"`
	RouterID neutron.ID `json:"router_id"`
	Protocol scalar     `json:"protocol"`
	Port     uint16     `json:"port"`
	Helper   string     `json:"helper"`
}

// The kernel's names are like tftp, netbios-ns and Q.931, and have at most 15 characters.
var helperName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,14}$`)

func (w wireConntrackHelper) convert() (neutron.ConntrackHelper, error) {
	protocol, err := w.Protocol.protocol()
	if !helperName.MatchString(w.Helper) {
		err = fmt.Errorf("%.32q is no helper's name", w.Helper)
	} else if w.Port == 0 {
		err = errors.New("the port is missing")
	}
	helper := neutron.ConntrackHelper{ID: w.ID, RouterID: w.RouterID, Protocol: protocol, Port: w.Port, Helper: w.Helper}
	return helper, cmp.Or(checkIDs(w.ID, w.RouterID), err)
}

type wireNDPProxy struct {
	ID       neutron.ID `json:"id"`
	RouterID neutron.ID `json:"router_id"`
	PortID   neutron.ID `json:"port_id"`
	Address  netip.Addr `json:"ip_address"`
}

func (w wireNDPProxy) convert() (neutron.NDPProxy, error) {
	if w.Address.Is4() {
		return neutron.NDPProxy{}, fmt.Errorf("%s is no IPv6 address", w.Address)
	}
	return neutron.NDPProxy(w), cmp.Or(checkIDs(w.ID, w.RouterID), checkAddress(w.Address))
}

type wireQoSPolicy struct {
	ID    neutron.ID                    `json:"id"`
	Rules []wireObject[json.RawMessage] `json:"rules"`
}

func (w wireQoSPolicy) convert() (neutron.QoSPolicy, error) {
	policy := neutron.QoSPolicy{ID: w.ID}
	for _, object := range w.Rules {
		if object.Name != "QosBandwidthLimitRule" {
			continue
		}
		// The server's columns are 32 bits wide, and no larger rate would survive conversion to bits.
		var rule struct {
			MaxKbps      uint32 `json:"max_kbps"`
			MaxBurstKbit uint32 `json:"max_burst_kbps"`
			Direction    string `json:"direction"`
		}
		if err := json.Unmarshal(object.Data, &rule); err != nil {
			return neutron.QoSPolicy{}, err
		}
		limit := neutron.BandwidthLimit{MaxKbps: uint64(rule.MaxKbps), MaxBurstKbit: uint64(rule.MaxBurstKbit)}
		switch rule.Direction {
		case "ingress":
			policy.Ingress = limit
		case "egress", "":
			policy.Egress = limit
		default:
			return neutron.QoSPolicy{}, fmt.Errorf("unknown direction %.32q", rule.Direction)
		}
	}
	return policy, checkIDs(w.ID)
}
