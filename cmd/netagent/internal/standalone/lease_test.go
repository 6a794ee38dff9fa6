package standalone

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"netagent/pkg/guest"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const pooled = `networks: [{name: net}]
subnets:
- {network: net, cidr: 10.0.0.0/24, dynamic_pool: {start: 10.0.0.100, end: 10.0.0.103, user_data: for all}}
ports:
- {name: web, network: net, mac_address: "fa:16:3e:00:00:10", fixed_ips: [{ip_address: 10.0.0.101}]}
`

var pooledID = deriveID("network", "net")

func stored(t *testing.T, text string) Options {
	directory := t.TempDir()
	return Options{
		Path: save(filepath.Join(directory, "cloud.yaml"), text), DNSDomain: "cloud.test", ServesDHCP: true, LeaseDuration: time.Hour,
		Store: must(state.Open(directory, "host", quiet)), Logger: quiet,
	}
}

func machine(number int) neutron.MAC { return neutron.MAC{2, 0, 0, 0, byte(number >> 8), byte(number)} }

// served returns the address and the DNS name that the agents are told for a MAC.
func served(s *Server, mac neutron.MAC) (address netip.Addr, name string) {
	for _, port := range s.PortsInUse(pooledID) {
		if port.MAC == mac {
			return port.Addresses[0], port.DNSName
		}
	}
	return address, ""
}

// join goes through a client's whole exchange.
func join(s *Server, at time.Time, mac neutron.MAC, name string) (netip.Addr, string) {
	s.claimAt(at, pooledID, []guest.Claim{{MAC: mac, Kind: guest.Seeks, Hostname: name}})
	address, _ := served(s, mac)
	s.claimAt(at, pooledID, []guest.Claim{{MAC: mac, Kind: guest.Holds, Address: address, Hostname: name}})
	return served(s, mac)
}

func TestAMachineGetsItsNameUnlessThatIsHostileOrAnothers(t *testing.T) {
	s, now := must(Open(stored(t, pooled))), time.Now()
	join(s, now, machine(1), "first")
	for claimed, want := range map[string]string{
		"Second": "second", "second.example.org": "second", "second\x00": "second",
		"web": "", "FIRST": "", "localhost": "", "wpad": "", "host-10-0-0-101": "", "10.0.0.1": "", "a,b": "", "a\nb": "", "\x1b[2J": "",
		"": "", strings.Repeat("a", 64): "", "\u212aelvin": "kelvin",
	} {
		delete(s.ledgers[pooledID].leases, machine(2))
		if address, got := join(s, now, machine(2), claimed); got != want || !address.IsValid() {
			t.Errorf("%q: got %q at %s, want %q", claimed, got, address, want)
		}
	}
	if _, name := join(s, now.Add(2*time.Hour), machine(2), "first"); name != "first" {
		t.Errorf("the name of an expired lease is not free: got %q", name)
	}
}

func TestAFullPoolEndsOnlyExpiredLeases(t *testing.T) {
	s, now := must(Open(stored(t, pooled))), time.Now()
	oldest, _ := join(s, now, machine(1), "")
	join(s, now.Add(time.Second), machine(2), "")
	s.claimAt(now, pooledID, []guest.Claim{{MAC: machine(3), Kind: guest.Seeks}})
	onlyOffered, _ := served(s, machine(3))
	if address, _ := join(s, now.Add(time.Second), machine(4), ""); address.IsValid() || len(s.FullPools()) != 1 {
		t.Errorf("a full pool gives %s, and says %q", address, s.FullPools())
	}
	for i, want := range []netip.Addr{onlyOffered, oldest} {
		if got, _ := join(s, now.Add(2*time.Hour), machine(5+i), ""); got != want {
			t.Errorf("a later machine gets %s, want %s", got, want)
		}
	}
}

func TestADeclinedAddressIsLeftAloneButALateDeclineIsNotBelieved(t *testing.T) {
	s, now := must(Open(stored(t, pooled))), time.Now()
	first, _ := join(s, now, machine(1), "")
	s.claimAt(now, pooledID, []guest.Claim{{MAC: machine(1), Kind: guest.Declines, Address: first}})
	second, _ := join(s, now, machine(1), "")
	s.claimAt(now.Add(time.Hour), pooledID, []guest.Claim{{MAC: machine(1), Kind: guest.Declines, Address: second}})
	if third, _ := served(s, machine(1)); second == first || third != second || !second.IsValid() {
		t.Errorf("the machine had %s, %s and %s", first, second, third)
	}
}

func TestAFloodOfMACsIsTakenAtABoundedRate(t *testing.T) {
	s := must(Open(stored(t, strings.NewReplacer("/24", "/16", "10.0.0.103", "10.0.9.0").Replace(pooled))))
	var flood []guest.Claim
	for number := range 2000 {
		flood = append(flood, guest.Claim{MAC: machine(number), Kind: guest.Seeks})
	}
	if notices := s.claimAt(time.Now(), pooledID, flood); len(notices) != changeBurst {
		t.Errorf("%d ports were made at once", len(notices))
	}
}

func TestTheFileOutranksALease(t *testing.T) {
	for addition, want := range map[string]string{
		"- {name: new, network: net}":                                        "10.0.0.100 mine",
		"- {name: mine, network: net}":                                       "10.0.0.100 ",
		"- {name: new, network: net, fixed_ips: [{ip_address: 10.0.0.100}]}": "invalid IP ",
		"- {name: new, network: net, mac_address: '02:00:00:00:00:01', fixed_ips: [{ip_address: 10.0.0.7}]}": "10.0.0.7 new",
	} {
		options := stored(t, pooled)
		s := must(Open(options))
		s.Claim(pooledID, []guest.Claim{{MAC: machine(1), Address: netip.MustParseAddr("10.0.0.100"), Hostname: "mine"}})
		save(options.Path, pooled+addition)
		must(s.Reload())
		for _, server := range []*Server{s, must(Open(options))} {
			if address, name := served(server, machine(1)); fmt.Sprint(address, " ", name) != want {
				t.Errorf("%s: the machine has %s and %q, want %s", addition, address, name, want)
			}
		}
	}
}

func TestNoAddressIsChosenInThePool(t *testing.T) {
	text := strings.Replace(crowd([]int{1, 2}), "/28}", "/28, dynamic_pool: {start: 10.0.0.5, end: 10.0.0.14}}", 1)
	for _, address := range built(t, text, nil).chosen {
		if address.As4()[3] >= 5 {
			t.Errorf("%s was chosen", address)
		}
	}
}

func TestOnlyAMachineOfThePoolGetsThePoolsLogin(t *testing.T) {
	s := must(Open(stored(t, pooled)))
	join(s, time.Now(), machine(1), "mine")
	for _, port := range s.current().networks[pooledID].Ports {
		if instance := s.Instance(port); (instance.UserData == "for all") != (port.MAC == machine(1)) {
			t.Errorf("%s gets %+v", port.MAC, instance)
		}
	}
}

func TestALeaseThatMayHaveBeenRenewedInAnOutageIsKept(t *testing.T) {
	options := stored(t, pooled)
	save(recordPath(must(Open(options)).options.Store, leasesFile), fmt.Sprintf(`{"format": 1, "saved_at": "2020-01-02T00:00:00Z", "networks": {%q: [
		{"mac_address": "02:00:00:00:00:01", "ip_address": "10.0.0.100", "expires_at": "2020-01-02T00:30:00Z", "hostname": "one"},
		{"mac_address": "02:00:00:00:00:02", "ip_address": "10.0.0.102", "expires_at": "2020-01-01T00:00:00Z"},
		{"mac_address": "02:00:00:00:00:03", "ip_address": "10.0.0.103", "expires_at": "2020-01-02T00:01:00Z", "offered": true}]}}`, pooledID))
	s := must(Open(options))
	first, _ := join(s, time.Now(), machine(4), "")
	second, _ := join(s, time.Now(), machine(5), "")
	if _, name := served(s, machine(1)); first.String() != "10.0.0.102" || second.IsValid() || name != "one" {
		t.Errorf("new machines get %s and %s, and the old one is called %q", first, second, name)
	}
}

func TestLeasesThatCannotBeReadAreSetAside(t *testing.T) {
	for _, text := range []string{`{"format": 2, "networks": 7}`, `{"format": 1, "netw`, ""} {
		options := stored(t, pooled)
		path := save(recordPath(must(Open(options)).options.Store, leasesFile), text)
		address, _ := join(must(Open(options)), time.Now(), machine(1), "")
		if kept, err := os.ReadFile(path + ".bad"); err != nil || string(kept) != text || !address.IsValid() {
			t.Errorf("%q: kept %q, %v, and gave %s", text, kept, err, address)
		}
	}
}

// checkLedger fails if two leases, or a lease and the file, share an address or a name.
func checkLedger(t rapid.TB, d *ledger) {
	seen := map[string]bool{"10.0.0.101": true, "web": true, "fa:16:3e:00:00:10": true}
	for _, l := range d.leases {
		if seen[l.Address.String()] || seen[l.MAC.String()] || l.Hostname != "" && (seen[l.Hostname] || !hostLabel.MatchString(l.Hostname)) ||
			!d.pool.contains(l.Address) || !isUnicast(l.MAC) {
			t.Fatalf("%+v is among %s", l, must(json.Marshal(d.sorted())))
		}
		seen[l.Address.String()], seen[l.Hostname] = true, true
	}
}

func TestNoClaimsHarmALeaseThatRuns(t *testing.T) {
	p := built(t, pooled, nil).pools[pooledID]
	claims := rapid.Custom(func(t *rapid.T) guest.Claim {
		return guest.Claim{
			MAC:      rapid.SampledFrom([]neutron.MAC{machine(1), machine(2), machine(3), machine(4), {}, {1}, {0xfa, 0x16, 0x3e, 0, 0, 0x10}}).Draw(t, "mac"),
			Kind:     guest.ClaimKind(rapid.IntRange(0, 3).Draw(t, "kind")),
			Address:  netip.AddrFrom4([4]byte{10, 0, 0, rapid.ByteRange(99, 104).Draw(t, "address")}),
			Hostname: rapid.SampledFrom([]string{"", "a", "b", "web", "a b"}).Draw(t, "name"),
		}
	})
	rapid.Check(t, func(t *rapid.T) {
		d, now := newLedger(), time.Unix(1e9, 0)
		d.fit(p)
		for _, claim := range rapid.SliceOfN(claims, 20, 80).Draw(t, "claims") {
			now = now.Add(rapid.SampledFrom([]time.Duration{0, 0, time.Second, time.Minute, time.Hour}).Draw(t, "pause"))
			var running []lease
			for _, l := range d.leases {
				if l.MAC != claim.MAC && !l.expired(now) {
					running = append(running, *l)
				}
			}
			d.take(claim, time.Hour, now)
			checkLedger(t, d)
			for _, before := range running {
				if after := d.leases[before.MAC]; after == nil || *after != before {
					t.Fatalf("%+v has made %+v of %+v", claim, after, before)
				}
			}
		}
	})
}

func FuzzLeaseRecord(f *testing.F) {
	f.Add([]byte(`{"format":1,"networks":{"n":[{"mac_address":"02:00:00:00:00:01","ip_address":"10.0.0.100","hostname":"a"},
		{"mac_address":"02:00:00:00:00:02","ip_address":"10.0.0.100","hostname":"a"},null]}}`))
	p := built(f, pooled, nil).pools[pooledID]
	f.Fuzz(func(t *testing.T, text []byte) {
		var saved savedLeases
		_ = decodeRecord("", text, &saved)
		for _, d := range saved.ledgers(time.Hour) {
			d.fit(p)
			checkLedger(t, d)
		}
	})
}
