package strongswan

import (
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"netagent/pkg/neutron"
)

func FuzzIdsStayTextInIPsecConf(f *testing.F) {
	for _, id := range []string{"peer.example", "#c0ffee", "@me@example", "\"\n\tleftupdown=/bin/sh", "%any", "C=x, O=y", "\\"} {
		f.Add(id)
	}
	plain := regexp.MustCompile(`^(|config setup|conn [-0-9a-f]+|\t[a-z]+="[-a-z0-9.:#/,]*")$`)
	f.Fuzz(func(t *testing.T, id string) {
		connection := neutron.SiteConnection{ID: "0-1", LocalAddress: netip.IPv6Loopback(), PeerAddress: netip.IPv6Loopback()}
		lines := strings.Count(Settings{}.ipsecConf([]neutron.SiteConnection{connection}), "\n")
		connection.LocalID.Text, connection.PeerID.Text = id, id
		text := Settings{}.ipsecConf([]neutron.SiteConnection{connection})
		for line := range strings.SplitSeq(text, "\n") {
			if !plain.MatchString(line) || strings.Count(text, "\n") != lines {
				t.Fatalf("the id %q gives:\n%s", id, text)
			}
		}
	})
}

func TestIdentitiesKeepTheStockAgentsTypes(t *testing.T) {
	for text, want := range map[string]string{"a.b": "fqdn:#612e62", "#C0ff": "keyid:#c0ff", "#x": "fqdn:#2378", "@a@b": "email:#614062"} {
		if got := identity(neutron.IKEIdentity{Text: text}); got != want {
			t.Errorf("%q is %s, want %s", text, got, want)
		}
	}
}
