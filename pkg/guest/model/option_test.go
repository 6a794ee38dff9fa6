package model

import (
	"bytes"
	"encoding/hex"
	"net/netip"
	"reflect"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"netagent/pkg/neutron"
)

var self = Self{Address: netip.MustParseAddr("10.0.0.2"), LinkLocal: netip.MustParseAddr("fe80::2")}

func text(s string) string { return hex.EncodeToString([]byte(s)) }

var goodOptions = []struct {
	version          int
	name, value      string
	dnsmasq, wireHex string
}{
	{4, "bootfile-name", "pxelinux.0", `67,"pxelinux.0"`, text("pxelinux.0")},
	{4, " Bootfile-Name ", " a b \r", `67,"a b"`, text("a b")},
	{4, "66", "10.0.0.9", `66,"10.0.0.9"`, text("10.0.0.9")},
	{4, "tag:!ipxe,67", "a,b # comment", `tag:!ipxe,67,"a,b"`, text("a,b")},
	{4, "tag:ipxe, tag:known,67", `"say \"x\"\n#"`, `tag:ipxe,tag:known,67,"say \"x\"\n#"`, text("say \"x\"\n#")},
	{4, "67", `boot\x86`, `67,"boot\\x86"`, text(`boot\x86`)},
	{4, "router", "10.0.0.9\noption:ntp-server,10.0.0.66", "3,10.0.0.9", "0a000009"},
	{4, "router", "", "3", ""},
	{4, "dns-server", "0.0.0.0 , 10.0.0.9", "6,0.0.0.0,10.0.0.9", "0a0000020a000009"},
	{4, "mtu", "200", "26,200s", "00c8"},
	{4, "mtu", "05:78", "26,05:78", "0578"},
	{4, "time-offset", "-3600", "2,-3600i", "fffff1f0"},
	{4, "200", "7", "200,7b", "07"},
	{4, "200", "256", "200,256s", "0100"},
	{4, "200", "4294967295", "200,-1i", "ffffffff"},
	{4, "200", "7i", "200,7i", "00000007"},
	{4, "200", `"7"`, `200,"7"`, text("7")},
	{4, "43", "1:4:A:ff", "43,01:04:0a:ff", "01040aff"},
	{4, "210", "/tftpboot/", `210,"/tftpboot/"`, text("/tftpboot/")},
	{4, "T1", "2h", "58,7200", "00001c20"},
	{4, "121", "10.1.2.3/16,10.0.0.1,0.0.0.0/0,10.0.0.9", "121,10.1.0.0/16,10.0.0.1,0.0.0.0/0,10.0.0.9", "100a010a000001000a000009"},
	{4, "domain-search", "a.Example., b.example", `119,"a.example","b.example"`, text("\x01a\x07example\x00\x01b\xc0\x02")},
	{4, "sip-server", "10.0.0.9", "120,10.0.0.9", "010a000009"},
	{4, "sip-server", "sip.test", `120,"sip.test"`, text("\x00\x03sip\x04test\x00")},
	{6, "bootfile-url", "tftp://[2001:db8::9]/a", `option6:59,"tftp://[2001:db8::9]/a"`, text("tftp://[2001:db8::9]/a")},
	{6, "bootfile-param", `a, "b,c"`, `option6:60,"a","b,c"`, text("\x00\x01a\x00\x03b,c")},
	{6, "23", "fe80::", "option6:23,[fe80:0000:0000:0000:0000:0000:0000:0000]", "fe800000000000000000000000000002"},
	{6, "ntp-server", "[ff05::101]", "option6:56,[ff05:0000:0000:0000:0000:0000:0000:0101]", "00020010ff050000000000000000000000000101"},
	{6, "ntp-server", "a.b", `option6:56,"a.b"`, text("\x00\x03\x00\x05\x01a\x01b\x00")},
}

func TestParseOption(t *testing.T) {
	for _, c := range goodOptions {
		option, err := ParseOption(neutron.DHCPOption{Name: c.name, Value: c.value, IPVersion: c.version})
		if err != nil {
			t.Errorf("%q = %q: %v", c.name, c.value, err)
			continue
		}
		line, _ := option.Dnsmasq()
		if wire := hex.EncodeToString(option.AppendWire(nil, self)); line != c.dnsmasq || wire != c.wireHex {
			t.Errorf("%q = %q gives %s and %s, want %s and %s", c.name, c.value, line, wire, c.dnsmasq, c.wireHex)
		}
	}
}

var badOptions = []struct {
	version            int
	name, value, cause string
}{
	{4, "no-such-option", "1", "no option has"},
	{4, "", "1", "no option has"},
	{4, "256", "1", "no option has"},
	{4, "54", "10.0.0.9", "only the server"},
	{6, "3", "1", "only the server"},
	{5, "3", "10.0.0.9", "not an IP version"},
	{4, "tag:a,encap:175,1", "1", "only tag:"},
	{4, "tag:a b,67", "x", "only tag:"},
	{4, "tag:,67", "x", "only tag:"},
	{4, "67", "", "needs a value"},
	{4, "66", `""`, "needs a value"},
	{4, "255", " ", "needs a value"},
	{4, "T2", "", "needs a value"},
	{4, "67", "s", "without digits"},
	{4, "67", `"open`, "closing quote"},
	{4, "67", "a\x00b", "control character"},
	{4, "67", strings.Repeat("x", 256), "too long"},
	{6, "59", strings.Repeat(`\`, 600), "too long"},
	{4, "router", "2001:db8::1", "not an address"},
	{6, "dns-server", "fe80::1%eth0", "not an address"},
	{4, "mtu", "65536", "does not fit"},
	{4, "mtu", "abc", "not a number"},
	{4, "26", `"1400"`, "not a number"},
	{4, "default-ttl", "10.0.0.9", "not a number"},
	{4, "time-offset", "1 hour", "not a number"},
	{4, "T1", "9999999w", "not a time"},
	{4, "200", "aa::bb", "not a byte"},
	{4, "121", "10.0.0.0/33,10.0.0.1", "not a prefix"},
	{4, "121", "10.0.0.0/8", "pairs"},
	{4, "119", "a..b", "not a domain name"},
	{6, "60", "a,,b", "empty item"},
}

func TestParseOptionRefuses(t *testing.T) {
	for _, c := range badOptions {
		_, err := ParseOption(neutron.DHCPOption{Name: c.name, Value: c.value, IPVersion: c.version})
		if err == nil || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("%q = %.20q: got error %v, want %q", c.name, c.value, err, c.cause)
		}
	}
}

// FuzzParseOption checks that dnsmasq's text is one bounded line which means what the tenant's text meant.
func FuzzParseOption(f *testing.F) {
	for _, c := range goodOptions {
		f.Add(c.name, c.value, c.version == 6)
	}
	for _, c := range badOptions {
		f.Add(c.name, c.value, c.version == 6)
	}
	f.Fuzz(func(t *testing.T, name, value string, ipv6 bool) {
		given := neutron.DHCPOption{Name: name, Value: value, IPVersion: 4}
		if ipv6 {
			given.IPVersion = 6
		}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		option, err := ParseOption(given)
		runtime.ReadMemStats(&after)
		if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 1<<20 {
			t.Fatalf("allocated %d bytes", allocated)
		}
		if err != nil {
			return
		}
		line, err := option.Dnsmasq()
		if err != nil || len(line) > maxDnsmasqText || strings.ContainsFunc(line, func(r rune) bool { return r < ' ' }) {
			t.Fatalf("unsafe text %q, error %v", line, err)
		}
		fields := strings.SplitN(line+",", ",", len(option.Conditions)+2)
		last := len(fields) - 1
		fields[last-1] = strings.TrimPrefix(fields[last-1], "option6:")
		if fields[last-1] != strconv.Itoa(int(option.Code)) {
			t.Fatalf("%q is not option %d", line, option.Code)
		}
		given.Name, given.Value = strings.Join(fields[:last], ","), strings.TrimSuffix(fields[last], ",")
		again, err := ParseOption(given)
		if err != nil || !reflect.DeepEqual(again.Conditions, option.Conditions) ||
			!bytes.Equal(again.AppendWire(nil, self), option.AppendWire(nil, self)) {
			t.Fatalf("%q reads back as %+v (error %v), want %+v", line, again, err, option)
		}
	})
}
