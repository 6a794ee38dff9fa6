package unit

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestTheUnitItsDropInsAndItsEnvironmentFile(t *testing.T) {
	root := t.TempDir()
	write := func(path, text string) {
		path = filepath.Join(root, path)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	expect := func(arguments, environment []string) {
		t.Helper()
		start, err := Read(root)
		if diff := cmp.Diff([][]string{arguments, environment}, [][]string{start.Arguments, start.Environment}); diff != "" || err != nil {
			t.Error(err, diff)
		}
	}
	expect([]string{}, nil)

	shipped, err := os.ReadFile("../../../../etc/netagent.service")
	if err != nil {
		t.Fatal(err)
	}
	write("usr/lib/systemd/system/netagent.service", string(shipped))
	expect([]string{"--role=l3,dhcp,metadata"}, []string{"NETAGENT_FLAGS=--role=l3,dhcp,metadata", TakeoverVariable + "=yes"})

	write("etc/default/netagent", "\r\n# a comment\rNETAGENT_FLAGS=\"--role=l3 \\\n--config-dir /a\"\r\n  OS_DEFAULT__HOST = a#b$c\r\n")
	write("etc/systemd/system/netagent.service.d/a.conf", "[Service]\nEnvironment=\"A=1 2\" OS_DEFAULT__HOST=loses\n")
	write("usr/lib/systemd/system/netagent.service.d/a.conf", "[Service]\nEnvironment=HIDDEN=1\n")
	environment := []string{"A=1 2", "NETAGENT_FLAGS=--role=l3 --config-dir /a", TakeoverVariable + "=yes", "OS_DEFAULT__HOST=a#b$c"}
	expect([]string{"--role=l3", "--config-dir", "/a"}, environment)

	write("etc/systemd/system/netagent.service.d/b.conf", "[Service]\nExecStart=\nExecStart=/opt/netagent \\\n  --state-path '/a b'\n")
	expect([]string{"--state-path", "/a b"}, environment)

	write("etc/systemd/system/netagent.service.d/c.conf", "[Service]\nEnvironmentFile=/missing\n")
	if _, err := Read(root); err == nil {
		t.Error("a file that the unit needs is missing, and that is no error")
	}
}

func environmentFile(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "netagent")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestEnvironmentFileGrammar(t *testing.T) {
	for text, want := range map[string]string{
		"A=b c":                   "b c",
		"\ufeffA='b c' \r\n":      "b c",
		"\xff\xfeA\x00=\x00b\x00": "b",
		"A=\"b\n  c\"\n":          "b\n  c",
		"A='b\u00a0c # d'":        "b\u00a0c # d",
		"A=b\n#A=c\n; A=d\nA\n":   "b",
		"A=b\nA=":                 "",
	} {
		got, err := readEnvironmentFile(environmentFile(t, text))
		if diff := cmp.Diff(map[string]string{"A": want}, got); diff != "" || err != nil {
			t.Errorf("%q: %v %s", text, err, diff)
		}
	}
}

func TestACommentAfterTheFlagsIsRefused(t *testing.T) {
	for _, text := range []string{"NETAGENT_FLAGS=--role=l3 # ours", `NETAGENT_FLAGS="--role=l3"  # ours`} {
		if _, err := readEnvironmentFile(environmentFile(t, text)); err == nil || !strings.Contains(err.Error(), "a line of its own") {
			t.Errorf("%q gives %v", text, err)
		}
	}
	got, err := readEnvironmentFile(environmentFile(t, "OS_DEFAULT__HOST=a #b"))
	if got["OS_DEFAULT__HOST"] != "a #b" {
		t.Errorf("a setting gives %q, %v", got, err)
	}
}

func BenchmarkEnvironmentFile(b *testing.B) {
	for _, lines := range []int{10_000, 100_000} {
		var text strings.Builder
		for i := range lines {
			fmt.Fprintf(&text, "A%d=\"b\n", i)
		}
		path := environmentFile(b, text.String())
		b.Run(fmt.Sprint("lines=", lines), func(b *testing.B) {
			for b.Loop() {
				if _, err := readEnvironmentFile(path); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
