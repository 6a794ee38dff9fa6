package dns

import (
	"net/netip"
	"strings"
	"testing"

	mdns "github.com/miekg/dns"

	"netagent/pkg/neutron"
)

// zone answers with its records, and denies other names with an SOA record.
func zone(records ...string) mdns.HandlerFunc {
	return func(w mdns.ResponseWriter, query *mdns.Msg) {
		answer, asked := reply(query), query.Question[0]
		answer.Rcode = mdns.RcodeNameError
		for _, text := range records {
			if record := must(mdns.NewRR(text)); strings.EqualFold(record.Header().Name, asked.Name) {
				answer.Rcode = mdns.RcodeSuccess
				if record.Header().Rrtype == asked.Qtype {
					answer.Answer = append(answer.Answer, record)
				}
			}
		}
		if answer.Answer == nil {
			answer.Ns = []mdns.RR{must(mdns.NewRR(". 60 SOA ns. admin. 1 1 1 1 60"))}
		}
		_ = w.WriteMsg(answer)
	}
}

func TestAPortsNameOwnsOnlyItsAddresses(t *testing.T) {
	r := run(t, New(upstreams("10.0.0.53")))
	n := newTenant(t, r, "web 10.0.0.10", "db 10.0.0.20", "com 10.0.0.30")
	n.endpoint.Names = n.endpoint.Names.WithPort(neutron.Port{
		ID: "floating", DeviceOwner: neutron.OwnerFloatingIP, FixedIPs: []neutron.FixedIP{{Address: netip.MustParseAddr("10.0.0.77")}},
	})
	n.server.Update(n.endpoint)
	newUpstream(t, n.guest, "10.0.0.53:53", zone(
		"web.cloud.test. A 192.0.2.1", "web.cloud.test. AAAA 2001:db8::1", "web.cloud.test. MX 10 mx.example.org.", "web.cloud.test. TXT spf",
		"_acme-challenge.web.cloud.test. TXT token", "shop.web.cloud.test. A 192.0.2.2", "host-10-0-0-99.cloud.test. A 192.0.2.3", "com. NS ns.test.",
		"10.0.0.10.in-addr.arpa. PTR wrong.test.", "10.0.0.10.in-addr.arpa. TXT note",
		"77.0.0.10.in-addr.arpa. PTR a.example.org.", "77.0.0.10.in-addr.arpa. PTR b.example.org."))
	for question, want := range map[string]string{
		"web.cloud.test A":                   "NOERROR 10.0.0.10",
		"web.cloud.test AAAA":                "NOERROR",
		"-x 10.0.0.10":                       "NOERROR web.cloud.test.",
		"web.cloud.test MX":                  "NOERROR 10 mx.example.org.",
		"web.cloud.test TXT":                 `NOERROR "spf"`,
		"_acme-challenge.web.cloud.test TXT": `NOERROR "token"`,
		"shop.web.cloud.test":                "NOERROR 192.0.2.2",
		"host-10-0-0-99.cloud.test":          "NOERROR 192.0.2.3",
		"com. NS":                            "NOERROR ns.test.",
		"10.0.0.10.in-addr.arpa TXT":         `NOERROR "note"`,
		"-x 10.0.0.77":                       "NOERROR a.example.org. b.example.org.",
		"db.cloud.test MX":                   "NOERROR",
		"db. TXT":                            "NOERROR",
		"20.0.0.10.in-addr.arpa TXT":         "NOERROR",
		"cloud.test SOA":                     "NOERROR",
		"www.db.cloud.test":                  "NXDOMAIN",
		"new.cloud.test MX":                  "NXDOMAIN",
	} {
		n.expect(t, question, want)
		n.expect(t, "+tcp "+question, want) // from the cache
	}

	n.endpoint.Names = names("new 10.0.0.20")
	n.server.Update(n.endpoint)
	n.expect(t, "new.cloud.test MX", "NOERROR")
	n.expect(t, "db.cloud.test MX", "NXDOMAIN")
}

func TestServersForSomeDomainsOnly(t *testing.T) {
	n := newTenant(t, run(t, New(upstreams("/corp.example/10.0.0.53", "/cloud.test/"))), "web 10.0.0.10")
	newUpstream(t, n.guest, "10.0.0.53:53", always("60 A 192.0.2.1"))
	n.expect(t, "www.corp.example", "NOERROR 192.0.2.1")
	n.expect(t, "example.org", "REFUSED")
	n.expect(t, "web.cloud.test MX", "NOERROR")
	n.expect(t, "nobody.cloud.test", "NXDOMAIN")
}
