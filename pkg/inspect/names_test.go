package inspect

import (
	"net/netip"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"netagent/pkg/neutron"
)

func TestParseSubject(t *testing.T) {
	mac := Subject{MAC: neutron.MAC{0xfa, 0x16, 0x3e, 0, 0, 1}}
	for text, want := range map[string]Subject{
		" 10.0.0.5 ":        {Address: netip.MustParseAddr("10.0.0.5")},
		"::ffff:10.0.0.5":   {Address: netip.MustParseAddr("10.0.0.5")},
		"FE80::1%eth0":      {Address: netip.MustParseAddr("fe80::1")},
		"FA:16:3E:00:00:01": mac,
		"fa-16-3e-00-00-01": mac,
		"fa16.3e00.0001":    mac,
		"FA163E00-00":       {Port: "fa163e00-00"},
		"web":               {},
		"1.2.3":             {},
	} {
		if got, err := ParseSubject(text); got != want || err != nil {
			t.Errorf("%q gives %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"10.0.0.256", "10.0.0.0/24", "fa:16:3e", " ", strings.Repeat("x", MaxNameLength+1)} {
		if _, err := ParseSubject(text); err == nil {
			t.Errorf("%q is taken for a name", text)
		}
	}
}

func TestTextKeepsOrdinaryNames(t *testing.T) {
	for _, name := range []string{"web", `my "old" router`, "réseau privé", "私有网络"} {
		if got := Text(name); got != name {
			t.Errorf("%q has become %q", name, got)
		}
	}
}

func FuzzText(f *testing.F) {
	for _, name := range []string{"a\nb", "\x1b[2J", "\u009b2J", "\u202egpj", "\xff\xfe", "a\tb\x00", strings.Repeat("é", 300)} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		got := Text(name)
		unsafe := strings.ContainsFunc(got, func(r rune) bool { return unicode.In(r, unicode.C, unicode.Zl, unicode.Zp) })
		if unsafe || !utf8.ValidString(got) || utf8.RuneCountInString(got) > MaxNameLength || Text(got) != got {
			t.Errorf("%q has become %q", name, got)
		}
	})
}
