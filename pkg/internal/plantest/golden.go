package plantest

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the golden files")

// Golden fails the test unless the file holds the text. With the flag -update it writes the file instead.
func Golden(t testing.TB, path, text string) {
	t.Helper()
	if *update {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	golden, err := os.ReadFile(path)
	if err != nil {
		t.Fatalf("%v; run the test with -update to write it", err)
	}
	if string(golden) != text {
		difference := missing("-", string(golden), text) + missing("+", text, string(golden))
		if difference == "" {
			difference = "the same lines, in another order or number\n"
		}
		t.Errorf("%s differs; if that is meant, run the test with -update:\n%s", path, difference)
	}
}

// missing lists the lines of one text that the other lacks.
func missing(sign, text, other string) string {
	others := slices.Collect(strings.Lines(other))
	var list strings.Builder
	for line := range strings.Lines(text) {
		if !slices.Contains(others, line) {
			list.WriteString(sign + line)
		}
	}
	return list.String()
}
