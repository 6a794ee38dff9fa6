package rpc

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"netagent/pkg/neutron"
)

// maxVPNText bounds a key and an identity. The API allows 255 characters of up to four bytes.
const maxVPNText = 1024

var hostNamePattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,253}$`) })

type wireVPNService struct {
	ID           neutron.ID        `json:"id"`
	RouterID     neutron.ID        `json:"router_id"`
	AdminStateUp bool              `json:"admin_state_up"`
	Status       neutron.VPNStatus `json:"status"`
	Connections  []json.RawMessage `json:"ipsec_site_connections"`
}

// wireSiteConnection has only plain types, so that one bad field does not end the decoding of the others.
type wireSiteConnection struct {
	ID           string            `json:"id"`
	Name         string            `json:"name"`
	AdminStateUp bool              `json:"admin_state_up"`
	Status       neutron.VPNStatus `json:"status"`
	LocalCIDRs   []string          `json:"local_cidrs"`
	PeerCIDRs    []string          `json:"peer_cidrs"`
	ExternalIP   string            `json:"external_ip"`
	PeerAddress  string            `json:"peer_address"`
	LocalID      string            `json:"local_id"`
	PeerID       string            `json:"peer_id"`
	PSK          string            `json:"psk"`
	MTU          int               `json:"mtu"`
	Initiator    string            `json:"initiator"`
	DPDAction    neutron.DPDAction `json:"dpd_action"`
	DPDInterval  int64             `json:"dpd_interval"`
	DPDTimeout   int64             `json:"dpd_timeout"`
	IKE          wireVPNPolicy     `json:"ikepolicy"`
	IPsec        wireVPNPolicy     `json:"ipsecpolicy"`
}

// wireVPNPolicy has the fields of both kinds.
type wireVPNPolicy struct {
	Encryption    string `json:"encryption_algorithm"`
	Auth          string `json:"auth_algorithm"`
	PFS           string `json:"pfs"`
	Lifetime      int64  `json:"lifetime_value"`
	LifetimeUnits string `json:"lifetime_units"`
	Version       string `json:"ike_version"`
	Phase1Mode    string `json:"phase1_negotiation_mode"`
	Protocol      string `json:"transform_protocol"`
	Encapsulation string `json:"encapsulation_mode"`
}

// vpnServices leaves out only what has no id. Any other fault becomes that of the connections concerned.
func (d *decoder) vpnServices(text json.RawMessage) (services []neutron.VPNService, err error) {
	items, err := decodeList[json.RawMessage](text)
	for _, item := range items {
		var wire wireVPNService
		serviceFault := within("its service", json.Unmarshal(item, &wire))
		if err := checkIDs(wire.ID, wire.RouterID); err != nil {
			d.skip(within("VPN service", err))
			continue
		}
		service := neutron.VPNService{ID: wire.ID, RouterID: wire.RouterID, AdminStateUp: wire.AdminStateUp, Status: wire.Status}
		for _, item := range wire.Connections {
			connection, err := decodeSiteConnection(item, serviceFault)
			if err != nil {
				d.skip(fmt.Errorf("VPN service %s: connection: %w", wire.ID, err))
				continue
			}
			service.Connections = append(service.Connections, connection)
		}
		slices.SortFunc(service.Connections, func(a, b neutron.SiteConnection) int { return cmp.Compare(a.ID, b.ID) })
		services = append(services, service)
	}
	slices.SortFunc(services, func(a, b neutron.VPNService) int { return cmp.Compare(a.ID, b.ID) })
	return services, err
}

func decodeSiteConnection(text json.RawMessage, serviceFault error) (neutron.SiteConnection, error) {
	var wire wireSiteConnection
	typeFault := json.Unmarshal(text, &wire)
	id, err := neutron.ParseID(wire.ID)
	if err != nil {
		return neutron.SiteConnection{}, err
	}
	local, localFault := parseCIDRs(wire.LocalCIDRs)
	peer, peerFault := parseCIDRs(wire.PeerCIDRs)
	bare := neutron.SiteConnection{
		ID: id, Name: wire.Name, AdminStateUp: wire.AdminStateUp, Status: wire.Status, LocalCIDRs: local, PeerCIDRs: peer,
	}
	whole := bare
	fault := cmp.Or(serviceFault, typeFault, within("local_cidrs", localFault), within("peer_cidrs", peerFault))
	if fault == nil {
		fault = cmp.Or(checkOneFamily(slices.Concat(local, peer)), wire.fillEnds(&whole), wire.fillPolicies(&whole))
	}
	if fault == nil {
		return whole, nil
	}
	bare.Fault = fmt.Sprint(fault)
	return bare, nil
}

// parseCIDRs returns those that are good, whatever the others are. The API takes an address for a CIDR too.
func parseCIDRs(texts []string) (prefixes []netip.Prefix, fault error) {
	if len(texts) == 0 {
		return nil, errors.New("there are none")
	}
	for _, text := range texts {
		prefix, err := netip.ParsePrefix(text)
		if address, notBare := netip.ParseAddr(text); notBare == nil {
			prefix, err = address.Prefix(address.BitLen())
		}
		if err != nil || checkAddress(prefix.Addr()) != nil {
			fault = fmt.Errorf("%.64q is not a CIDR", text)
			continue
		}
		prefixes = append(prefixes, prefix.Masked())
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return slices.Compact(prefixes), fault
}

func checkOneFamily(prefixes []netip.Prefix) (fault error) {
	for _, prefix := range prefixes {
		fault = cmp.Or(fault, checkFamily(prefix.Addr(), prefixes[0]))
	}
	return fault
}

func (w *wireSiteConnection) fillEnds(c *neutron.SiteConnection) error {
	var err error
	c.LocalAddress, err = netip.ParseAddr(w.ExternalIP)
	if err != nil || checkAddress(c.LocalAddress) != nil {
		return fmt.Errorf("external_ip %.64q is not an address", w.ExternalIP)
	}
	c.PeerAddress, err = netip.ParseAddr(w.PeerAddress)
	switch peer := c.PeerAddress; {
	case err != nil && hostNamePattern().MatchString(w.PeerAddress):
		c.PeerName = w.PeerAddress
	case checkAddress(peer) != nil || peer.IsMulticast() || peer.IsLoopback():
		return fmt.Errorf("peer_address %.64q is neither a peer's address nor a name", w.PeerAddress)
	case peer.Is4() != c.LocalAddress.Is4():
		return fmt.Errorf("peer_address %s and external_ip %s are of different families", peer, c.LocalAddress)
	}
	c.LocalID = parseIdentity(cmp.Or(w.LocalID, w.ExternalIP))
	c.PeerID = parseIdentity(w.PeerID)
	c.Key = neutron.NewPreSharedKey(w.PSK)
	return cmp.Or(checkIdentity("local_id", c.LocalID), checkIdentity("peer_id", c.PeerID), checkLength("psk", w.PSK))
}

// parseIdentity undoes the "@" by which the server marks text.
func parseIdentity(text string) neutron.IKEIdentity {
	if address, err := netip.ParseAddr(text); err == nil && checkAddress(address) == nil {
		return neutron.IKEIdentity{Address: address}
	}
	return neutron.IKEIdentity{Text: strings.TrimPrefix(text, "@")}
}

func checkIdentity(field string, identity neutron.IKEIdentity) error {
	if identity.Address.IsValid() {
		return nil
	}
	return checkLength(field, identity.Text)
}

func checkLength(field, text string) error {
	if text == "" || len(text) > maxVPNText {
		return fmt.Errorf("%s must have from 1 to %d bytes", field, maxVPNText)
	}
	return nil
}

func (w *wireSiteConnection) fillPolicies(c *neutron.SiteConnection) (fault error) {
	seconds := func(field string, value, least int64) time.Duration {
		if value < least || value > math.MaxInt32 {
			fault = cmp.Or(fault, fmt.Errorf("%s is %d, and must be from %d to %d", field, value, least, math.MaxInt32))
		}
		return time.Duration(value) * time.Second
	}
	// which returns the value's place among those allowed.
	which := func(field, value string, allowed ...string) int {
		if !slices.Contains(allowed, value) {
			fault = cmp.Or(fault, fmt.Errorf("%s is %.32q, and must be one of %q", field, value, allowed))
		}
		return slices.Index(allowed, value)
	}
	lifetime := func(policy wireVPNPolicy) time.Duration {
		which("lifetime_units", cmp.Or(policy.LifetimeUnits, "seconds"), "seconds")
		return seconds("lifetime_value", policy.Lifetime, 60)
	}

	// The API sets no upper limit.
	c.MTU = min(w.MTU, math.MaxUint16)
	c.ResponseOnly = which("initiator", w.Initiator, "bi-directional", "response-only") == 1
	which("dpd_action", string(w.DPDAction), "hold", "clear", "restart", "restart-by-peer", "disabled")
	c.DPD = neutron.DeadPeerDetection{
		Action: w.DPDAction, Interval: seconds("dpd_interval", w.DPDInterval, 0), Timeout: seconds("dpd_timeout", w.DPDTimeout, 0),
	}
	c.IKE = neutron.IKEPolicy{
		Algorithms: w.IKE.algorithms(), Lifetime: lifetime(w.IKE),
		Version:    which("ike_version", w.IKE.Version, "v1", "v2") + 1,
		Aggressive: which("phase1_negotiation_mode", w.IKE.Phase1Mode, "main", "aggressive") == 1,
	}
	c.IPsec = neutron.IPsecPolicy{
		Algorithms: w.IPsec.algorithms(), Lifetime: lifetime(w.IPsec),
		AH:        which("transform_protocol", w.IPsec.Protocol, "esp", "ah") == 1,
		Transport: which("encapsulation_mode", w.IPsec.Encapsulation, "tunnel", "transport") == 1,
	}
	return cmp.Or(fault, checkMTU(c.MTU))
}

func (p wireVPNPolicy) algorithms() neutron.Algorithms {
	return neutron.Algorithms{Encryption: p.Encryption, Auth: p.Auth, PFS: p.PFS}
}
