package config

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"
)

// values returns what counts for each key of a file.
func values(text string) (map[string]string, error) {
	entries, err := parse("test.conf", strings.NewReader(text))
	result := map[string]string{}
	for _, e := range entries {
		result[e.section+"."+e.key] = e.value
	}
	return result, err
}

func TestGrammar(t *testing.T) {
	for text, want := range map[string]string{
		"k = v":                                 "v",
		"k: v = w":                              "v = w",
		"k = v: w":                              "v: w",
		"k =":                                   "",
		"k = a\nk =":                            "",
		"k = a\nk = b\nk = a":                   "a",
		"k = a\n[other]\nk = b\n[S]\nk = c":     "c",
		"k = a\n[S]\nk = b\n[s]\nk = c":         "c",
		"k = a\u00a0b":                          "a\u00a0b",
		"k = v # no comment ; nor this":         "v # no comment ; nor this",
		"#k = a\nk = b\n;k = c":                 "b",
		`k = " v "`:                             " v ",
		`k = 'it's'`:                            "it's",
		`k = "v'`:                               `"v'`,
		"k = `v`w":                              "`v`w",
		"k = `v\nother = w":                     "`v",
		`k = """v"""`:                           `""v""`,
		"k = v\\\nother = w":                    `v\`,
		"k = %(other)s\nother = w":              "%(other)s",
		"k = a,\n  b,\n\t# c\nother = w":        "a,\nb,\n# c",
		"k = 'a'\n b":                           "a\nb",
		"k = a\n   \n  # comment":               "a",
		"k = a,\n " + strings.Repeat("b", 9000): "a,\n" + strings.Repeat("b", 9000),
	} {
		got, err := values("[s]\n" + text)
		if value, set := got["s.k"]; err != nil || !set || value != want {
			t.Errorf("%.60q gives %.60q, %v; want %.60q", text, value, err, want)
		}
	}
}

func TestBadFilesAreRefusedByLineWithoutBeingQuoted(t *testing.T) {
	for text, want := range map[string]string{
		"k = hunter2":                 "test.conf:1: a key before the first [section]",
		"[s]\n\nhunter2":              "test.conf:3: expected key = value",
		"[s]\n= hunter2":              "test.conf:2: expected key = value",
		"[s]\n`k = hunter2":           "test.conf:2: expected key = value",
		"[s] hunter2":                 "test.conf:1: a section's line",
		"[]":                          "test.conf:1: a section's line",
		"[s]\n  k = hunter2":          "test.conf:2: the line is indented",
		"[s]\nk = a\n#\n hunter2":     "test.conf:4: the line is indented",
		"[\x00s\x00]\x00":             "test.conf:1: a NUL byte",
		strings.Repeat("#\n", 600000): "larger than",

		"[s]\nk = a\n hunter2\x00":                           "test.conf:3: a NUL byte",
		"[" + strings.Repeat("s", maxSectionBytes+1) + "]":   "test.conf:1: a section's name is longer than 255 bytes",
		"[s]\n" + strings.Repeat("k=v\n", maxFileSettings+1): "more than 5000 settings",
	} {
		if _, err := values(text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.40q gives %v, want %q", text, err, want)
		}
	}
}

func TestAFileReadsTheSameHoweverItIsSaved(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := map[string]string{}
		var lines []string
		for range rapid.IntRange(1, 4).Draw(t, "sections") {
			section := rapid.SampledFrom([]string{"DEFAULT", "agent", "AGENT", "Ovs"}).Draw(t, "section")
			lines = append(lines, "["+section+"]")
			for _, key := range rapid.SliceOf(rapid.StringMatching(`[a-c_]{1,2}`)).Draw(t, "keys") {
				value := rapid.StringMatching("([a-zé`#;=:%$\\[\\\\]([ -~]*[!-~])?)?").Draw(t, "value")
				want[sectionName(section)+"."+key] = value
				lines = append(lines, key+rapid.SampledFrom([]string{"=", " = ", ":\t"}).Draw(t, "delimiter")+value)
				lines = append(lines, rapid.SliceOfN(rapid.SampledFrom([]string{"", "# k = v", "; x"}), 0, 2).Draw(t, "filler")...)
			}
		}
		ending := rapid.SampledFrom([]string{"", " ", "\t "}).Draw(t, "trailing") + rapid.SampledFrom([]string{"\n", "\r\n", "\r"}).Draw(t, "end")
		text := strings.Join(lines, ending) + rapid.SampledFrom([]string{"", ending}).Draw(t, "last")
		switch rapid.IntRange(0, 2).Draw(t, "encoding") {
		case 1:
			text = "\ufeff" + text
		case 2:
			text, _ = unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		}
		got, err := values(text)
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Fatalf("%q: %v\n%s", text, err, diff)
		}
	})
}

// FuzzFile takes any text through the grammar, substitution and the types.
func FuzzFile(f *testing.F) {
	f.Add("[DEFAULT]\nhost = a$state_path\nstate_path = ${agent.extensions}\n[agent]\nextensions = a,\n b\n")
	f.Add("\ufeff[DEFAULT]\r\ntransport_url = 'rabbit://u:p@[::1]:1,h/v?ssl=1'\r\n- = `\r\n- = \"\"\"\n")
	f.Fuzz(func(t *testing.T, text string) {
		entries, err := parse("f", strings.NewReader(text))
		if err != nil {
			return
		}
		for _, e := range entries {
			var line int
			if _, err := fmt.Sscanf(e.origin, "f:%d", &line); err != nil || line < 2 || line > len(text) {
				t.Fatalf("%s has the origin %q", e.name, e.origin)
			}
		}
		config := &Config{reported: map[Diagnostic]bool{}}
		config.report(misspellings(entries, true)...)
		for _, role := range Roles {
			v := defaultView("here", false)
			v.assign(entries...)
			config.decode(role, v)
			unhonouredIn(v, role)
		}
	})
}
