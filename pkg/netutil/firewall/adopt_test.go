package firewall

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/spec"
)

func TestScopeMarksAreReadBack(t *testing.T) {
	place := nettest.NewPlace(t)
	scope := func(device string, mark uint32) spec.FirewallRule {
		return spec.FirewallRule{Table: spec.Mangle, Chain: "scope", Match: spec.Match{In: device}, Target: spec.SetMark{Value: mark, Mask: 0xffff0000}}
	}
	plan := spec.Firewall{Prefix: l3Chains, IPv4: []spec.FirewallRule{scope("qr-1", 0x4000000), scope("qg-1", 0x4010000)}, IPv6: []spec.FirewallRule{scope("qr-1", 0x4020000)}}
	writeFirewall(t, New(""), place, plan)
	expectFirewall(t, New(""), place, plan)
	ipv4, ipv6, err := ScopeMarks(spec.Namespace(place), l3Chains)
	want := []map[string]uint32{{"qr-1": 0x4000000, "qg-1": 0x4010000}, {"qr-1": 0x4020000}}
	if diff := cmp.Diff(want, []map[string]uint32{ipv4, ipv6}); err != nil || diff != "" {
		t.Error(err, diff)
	}
	own, _ := hostIptables(t.Context())
	writeFirewall(t, firewallOn(t, own.other().variant), place, plan)
	place.Sh(t, "! iptables-save | grep neutron")
	ipv4, ipv6, err = ScopeMarks(spec.Namespace(place), l3Chains)
	if diff := cmp.Diff(want, []map[string]uint32{ipv4, ipv6}); err != nil || diff != "" {
		t.Error("from the other back end:", err, diff)
	}
	if ipv4, _, err := ScopeMarks(spec.Namespace("missing"), l3Chains); err != nil || len(ipv4) > 0 {
		t.Errorf("a missing namespace has %v, %v", ipv4, err)
	}
}

func TestTheSNATAddressIsReadBack(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, _ *Reconciler, place nettest.Place, variant string) {
		for _, ns := range []spec.Namespace{"missing", spec.Namespace(place)} {
			if address, err := SNATAddress(ns, l3Chains); err != nil || address.IsValid() {
				t.Errorf("%s has %v, %v", ns, address, err)
			}
		}
		loadRules(t, place, variant, stockNAT)
		if address, err := SNATAddress(spec.Namespace(place), l3Chains); err != nil || address != testGateway {
			t.Errorf("got %v, %v", address, err)
		}
	})
}

func TestAStockAgentsCommentedRulesLeaveTheOtherBackEnd(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, f *Reconciler, place nettest.Place, _ string) {
		tools, _ := f.tools(t.Context())
		other := tools.other().variant
		loadRules(t, place, other, stockNAT)
		writeFirewall(t, f, place, l3Firewall(floatJump, gatewaySNAT))
		place.Sh(t, "! iptables%s-save | grep neutron", other)
	})
}
