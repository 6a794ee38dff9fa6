package config

import (
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits on one file. Debian's neutron.conf has 100 KiB, and 40 settings.
const (
	maxFileBytes    = 1 << 20
	maxFileSettings = 5000
	// maxSectionBytes is small because each of a section's settings repeats its name.
	maxSectionBytes = 255
)

// name is an option's section and key. Sections are in lower case, except for DEFAULT.
type name struct{ section, key string }

func (n name) String() string { return "[" + n.section + "] " + n.key }

// entry is one assignment, before substitution.
type entry struct {
	name
	value string
	// origin is "file:line", or the name of an environment variable or a flag.
	origin string
}

func sectionName(written string) string {
	if written == defaultSection {
		return defaultSection
	}
	return strings.ToLower(written)
}

func readFile(path string) ([]entry, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return parse(path, file)
}

// parse returns a file's assignments, in order. Its errors never quote the file, since any line may hold a password.
func parse(path string, content io.Reader) ([]entry, error) {
	decoded := transform.NewReader(content, unicode.BOMOverride(transform.Nop))
	text, err := io.ReadAll(io.LimitReader(decoded, maxFileBytes+1))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("%s: larger than %d bytes", path, maxFileBytes)
	}
	var entries []entry
	var section string
	lines := strings.Split(lineEnds.Replace(string(text)), "\n")
	for i := 0; i < len(lines); i++ {
		line := strings.TrimSpace(lines[i])
		var fault string
		switch delimiter := strings.IndexAny(line, "=:"); {
		case strings.ContainsRune(line, 0):
			fault = "a NUL byte: save the file as UTF-8"
		case line == "" || line[0] == '#' || line[0] == ';':
		case indented(lines[i]):
			fault = "the line is indented, but there is no value above it to continue"
		case line[0] == '[' && (len(line) <= 2 || !strings.HasSuffix(line, "]")):
			fault = "a section's line must be [name] and nothing else"
		case line[0] == '[' && len(line)-2 > maxSectionBytes:
			fault = fmt.Sprintf("a section's name is longer than %d bytes", maxSectionBytes)
		case line[0] == '[':
			section = sectionName(line[1 : len(line)-1])
		case delimiter <= 0 || line[0] == '"' || line[0] == '`':
			fault = "expected key = value, a [section] or a # comment"
		case section == "":
			fault = "a key before the first [section]"
		case len(entries) == maxFileSettings:
			fault = fmt.Sprintf("more than %d settings", maxFileSettings)
		default:
			key := strings.TrimSpace(line[:delimiter])
			value := append([]string{unquote(strings.TrimSpace(line[delimiter+1:]))}, continuation(lines[i+1:])...)
			entries = append(entries, entry{name{section, key}, strings.Join(value, "\n"), fmt.Sprintf("%s:%d", path, i+1)})
			i += len(value) - 1
		}
		if fault != "" {
			return nil, fmt.Errorf("%s:%d: %s", path, i+1, fault)
		}
	}
	return entries, nil
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

func indented(line string) bool {
	return strings.TrimSpace(line) != "" && (line[0] == ' ' || line[0] == '\t')
}

// continuation returns the indented lines at the start, trimmed. It leaves a line with a NUL for parse to refuse.
func continuation(lines []string) (values []string) {
	for _, line := range lines {
		if !indented(line) || strings.ContainsRune(line, 0) {
			break
		}
		values = append(values, strings.TrimSpace(line))
	}
	return values
}

func unquote(value string) string {
	if last := len(value) - 1; last > 0 && value[0] == value[last] && (value[0] == '"' || value[0] == '\'') {
		return value[1:last]
	}
	return value
}
