package rpc

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"

	"netagent/internal/logtest"
	"netagent/pkg/neutron"
)

const sampleConnection = `{"id": "00000000-0000-4000-8000-00000000000%d", "name": null, "admin_state_up": true, "status": "PENDING_CREATE",
	"local_cidrs": ["10.0.1.0/24", "10.0.0.0/24"], "peer_cidrs": ["10.9.0.7/24", "10.8.0.1"], "external_ip": "203.0.113.5",
	"peer_address": "198.51.100.9", "local_id": "", "peer_id": "@far.example", "psk": "hunter2", "mtu": 1400,
	"initiator": "response-only", "dpd_action": "hold", "dpd_interval": 30, "dpd_timeout": 120,
	"ikepolicy": {"encryption_algorithm": "aes-128", "auth_algorithm": "sha256", "pfs": "group14", "lifetime_value": 3600,
		"lifetime_units": "seconds", "ike_version": "v2", "phase1_negotiation_mode": "main"},
	"ipsecpolicy": {"encryption_algorithm": "aes-256", "auth_algorithm": "sha512", "pfs": "group19", "lifetime_value": 600,
		"lifetime_units": "seconds", "transform_protocol": "ah", "encapsulation_mode": "tunnel"}}`

func sampleVPN() json.RawMessage {
	return fmt.Appendf(nil, `[{"id": "00000000-0000-4000-8000-0000000000a0", "router_id": "00000000-0000-4000-8000-0000000000b0",
		"admin_state_up": true, "status": "ACTIVE", "ipsec_site_connections": [`+sampleConnection+`,`+sampleConnection+`]}]`, 1, 2)
}

func TestASiteConnectionIsRead(t *testing.T) {
	prefix, address := netip.MustParsePrefix, netip.MustParseAddr
	want := neutron.SiteConnection{
		ID: "00000000-0000-4000-8000-000000000001", AdminStateUp: true, Status: "PENDING_CREATE",
		LocalCIDRs:   []netip.Prefix{prefix("10.0.0.0/24"), prefix("10.0.1.0/24")},
		PeerCIDRs:    []netip.Prefix{prefix("10.8.0.1/32"), prefix("10.9.0.0/24")},
		LocalAddress: address("203.0.113.5"), PeerAddress: address("198.51.100.9"),
		LocalID: neutron.IKEIdentity{Address: address("203.0.113.5")}, PeerID: neutron.IKEIdentity{Text: "far.example"},
		Key: neutron.NewPreSharedKey("hunter2"), MTU: 1400, ResponseOnly: true,
		DPD:   neutron.DeadPeerDetection{Action: neutron.DPDHold, Interval: 30 * time.Second, Timeout: 2 * time.Minute},
		IKE:   neutron.IKEPolicy{Algorithms: neutron.Algorithms{Encryption: "aes-128", Auth: "sha256", PFS: "group14"}, Lifetime: time.Hour, Version: 2},
		IPsec: neutron.IPsecPolicy{Algorithms: neutron.Algorithms{Encryption: "aes-256", Auth: "sha512", PFS: "group19"}, Lifetime: 10 * time.Minute, AH: true},
	}
	if got := must(newDecoder(nil).vpnServices(sampleVPN()))[0].Connections[0]; !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestABadSiteConnectionFailsAloneAndKeepsItsSubnets(t *testing.T) {
	for field, value := range map[string]string{
		"psk": `1234567`, "peer_id": `"@"`, "peer_address": `"a b\nc"`, "external_ip": `null`, "mtu": `12`, "initiator": `"both"`,
		"dpd_action": `"x"`, "dpd_interval": `-1`, "local_cidrs": `["10.0.0.0/33"]`, "peer_cidrs": `["10.9.0.0/24", "2001:db8::/64"]`,
		"ikepolicy.ike_version": `"v3"`, "ipsecpolicy.transform_protocol": `"ah-esp"`, "ipsecpolicy.lifetime_value": `1e30`,
		"ikepolicy.lifetime_units": `"kilobytes"`, "ikepolicy": `[]`,
	} {
		connections := must(newDecoder(nil).vpnServices(edit(sampleVPN(), "0.ipsec_site_connections.0."+field, value)))[0].Connections
		bad, good := connections[0], connections[1]
		if bad.Fault == "" || strings.Contains(bad.Fault, "1234567") || len(bad.PeerCIDRs) == 0 || bad.Key.Reveal() != "" || good.Fault != "" {
			t.Errorf("%s = %s gives %+v, and its neighbour the fault %q", field, value, bad, good.Fault)
		}
	}
}

func TestAKeyCannotBePrinted(t *testing.T) {
	services := must(newDecoder(nil).vpnServices(sampleVPN()))
	hidden := struct{ key neutron.PreSharedKey }{services[0].Connections[0].Key}
	var log logtest.Log
	for _, value := range []any{services, hidden, &hidden, hidden.key} {
		for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d", "%p"} {
			fmt.Fprintf(&log, verb, value)
		}
		log.Logger().Info("text", "value", value)
		slog.New(slog.NewJSONHandler(&log, nil)).Info("JSON", "value", value)
	}
	log.Want(t, 0, "hunter2")
	log.Want(t, 0, fmt.Sprintf("%x", "hunter2"))
	if _, err := json.Marshal(services); err == nil {
		t.Error("a key can be marshalled")
	}
}

func FuzzVPNServices(f *testing.F) {
	f.Add([]byte(sampleVPN()))
	f.Add([]byte(edit(sampleVPN(), "0.ipsec_site_connections.0.peer_address", `"vpn.example"`)))
	f.Add([]byte(edit(sampleVPN(), "0.ipsec_site_connections.0.peer_cidrs", `["::ffff:10.0.0.0/120", "fe80::1%eth0"]`)))
	f.Fuzz(func(t *testing.T, text []byte) {
		services, _ := newDecoder(nil).vpnServices(text)
		for _, service := range services {
			for _, c := range service.Connections {
				must(neutron.ParseID(string(c.ID)))
				must(neutron.ParseID(string(service.RouterID)))
				for _, subnet := range append(c.LocalCIDRs, c.PeerCIDRs...) {
					if subnet != subnet.Masked() || checkAddress(subnet.Addr()) != nil {
						t.Errorf("the subnet %s has passed", subnet)
					}
				}
				usable := c.LocalAddress.IsValid() && c.PeerAddress.IsValid() == (c.PeerName == "") && c.Key.Reveal() != "" &&
					len(c.LocalCIDRs) > 0 && len(c.PeerCIDRs) > 0 && c.IKE.Version > 0 && min(c.IKE.Lifetime, c.IPsec.Lifetime) >= time.Minute
				if usable != (c.Fault == "") {
					t.Errorf("the fault does not fit: %+v", c)
				}
			}
		}
	})
}
