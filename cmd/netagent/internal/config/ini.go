package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"gopkg.in/ini.v1"
)

// Limits on one file. Debian's neutron.conf has 100 KiB, and 40 settings.
const (
	maxFileBytes    = 1 << 20
	maxFileSettings = 5000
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

// parse returns a file's assignments. Its errors never quote the file, since any line may hold a password.
func parse(path string, content io.Reader) ([]entry, error) {
	decoded := transform.NewReader(content, unicode.BOMOverride(transform.Nop))
	text, err := io.ReadAll(io.LimitReader(decoded, maxFileBytes+1))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("%s: larger than %d bytes", path, maxFileBytes)
	}
	tagged, err := tagLines(path, string(text))
	if err != nil {
		return nil, err
	}
	file, err := ini.LoadSources(ini.LoadOptions{
		IgnoreInlineComment:        true,
		IgnoreContinuation:         true,
		AllowPythonMultilineValues: true,
		AllowShadows:               true,
		AllowDuplicateShadowValues: true,
		AllowNonUniqueSections:     true,
		ReaderBufferSize:           len(tagged),
	}, []byte(tagged))
	if err != nil {
		return nil, fmt.Errorf("%s: not an INI file", path)
	}
	var entries []entry
	for _, section := range file.Sections() {
		for _, key := range section.Keys() {
			for _, value := range key.ValueWithShadows() {
				line, value, _ := strings.Cut(value, " ")
				entries = append(entries, entry{
					name{sectionName(section.Name()), key.Name()}, cleanValue(value), path + ":" + line,
				})
			}
		}
	}
	return entries, nil
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// tagLines refuses what oslo.config refuses and ini.v1 would guess at, and puts each value's line number in front
// of it. ini.v1 keeps no line numbers, and behind the number it leaves a leading backtick or quote alone.
func tagLines(path, text string) (string, error) {
	var tagged strings.Builder
	var inSection, inValue bool
	settings := 0
	for index, line := range strings.Split(lineEnds.Replace(text), "\n") {
		content := strings.TrimSpace(line)
		indented := content != "" && (line[0] == ' ' || line[0] == '\t')
		continues := indented && inValue
		inValue = continues
		var err error
		switch delimiter := strings.IndexAny(content, "=:"); {
		case strings.ContainsRune(line, 0):
			err = errors.New("a NUL byte: save the file as UTF-8")
		case continues:
			tagged.WriteString(" " + content + "\n")
		case content == "" || content[0] == '#' || content[0] == ';':
		case indented:
			err = errors.New("the line is indented, but there is no value above it to continue")
		case content[0] == '[' && (len(content) <= 2 || !strings.HasSuffix(content, "]")):
			err = errors.New("a section's line must be [name] and nothing else")
		case content[0] == '[':
			inSection = true
			tagged.WriteString(content + "\n")
		case delimiter <= 0 || strings.ContainsAny(content[:1], "\"`"):
			err = errors.New("expected key = value, a [section] or a # comment")
		case !inSection:
			err = errors.New("a key before the first [section]")
		case settings == maxFileSettings:
			err = fmt.Errorf("more than %d settings", maxFileSettings)
		default:
			settings++
			inValue = true
			tagged.WriteString(content[:delimiter] + "=" + strconv.Itoa(index+1) + " |" + content[delimiter+1:] + "\n")
		}
		if err != nil {
			return "", fmt.Errorf("%s:%d: %w", path, index+1, err)
		}
	}
	return tagged.String(), nil
}

// cleanValue trims each line, and takes one pair of quotes off the first.
func cleanValue(tagged string) string {
	lines := strings.Split(strings.TrimPrefix(tagged, "|"), "\n")
	for i, line := range lines {
		lines[i] = strings.TrimSpace(line)
	}
	if first := lines[0]; len(first) >= 2 && first[0] == first[len(first)-1] && strings.ContainsAny(first[:1], `"'`) {
		lines[0] = first[1 : len(first)-1]
	}
	return strings.Join(lines, "\n")
}
