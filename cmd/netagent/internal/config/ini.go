package config

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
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
	numbered, err := numberValues(path, string(text))
	if err != nil {
		return nil, err
	}
	file, err := ini.LoadSources(ini.LoadOptions{
		IgnoreInlineComment:        true,
		IgnoreContinuation:         true,
		AllowShadows:               true,
		AllowDuplicateShadowValues: true,
		AllowNonUniqueSections:     true,
	}, numbered)
	if err != nil {
		return nil, fmt.Errorf("%s: not an INI file", path)
	}
	byLine := map[int]entry{}
	for _, section := range file.Sections() {
		for _, key := range section.Keys() {
			for _, value := range key.ValueWithShadows() {
				number, value, _ := strings.Cut(value, "|")
				line, _ := strconv.Atoi(number)
				lines := strings.Split(value, joint)
				lines[0] = unquote(strings.TrimSpace(lines[0]))
				byLine[line] = entry{name{sectionName(section.Name()), key.Name()}, strings.Join(lines, "\n"), path + ":" + number}
			}
		}
	}
	var entries []entry
	for _, line := range slices.Sorted(maps.Keys(byLine)) {
		entries = append(entries, byLine[line])
	}
	return entries, nil
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// joint stands for the line break before a continuation line, since ini.v1 takes quadratic time over those.
const joint = "\x00"

// numberValues refuses what oslo.config refuses and ini.v1 would guess at, and puts each value's line number in front
// of it. ini.v1 keeps no line numbers, and behind the number it leaves a leading backtick or quote alone.
func numberValues(path, text string) ([]byte, error) {
	var numbered bytes.Buffer
	var header string
	var inSection, inValue bool
	settings := 0
	for index, written := range strings.Split(lineEnds.Replace(text), "\n") {
		line := strings.TrimSpace(written)
		indented := line != "" && (written[0] == ' ' || written[0] == '\t')
		inValue = inValue && indented
		var fault string
		switch delimiter := strings.IndexAny(line, "=:"); {
		case strings.Contains(line, joint):
			fault = "a NUL byte: save the file as UTF-8"
		case inValue:
			numbered.WriteString(joint + line)
		case line == "" || line[0] == '#' || line[0] == ';':
		case indented:
			fault = "the line is indented, but there is no value above it to continue"
		case line[0] == '[' && (len(line) <= 2 || !strings.HasSuffix(line, "]")):
			fault = "a section's line must be [name] and nothing else"
		case line[0] == '[' && len(line)-2 > maxSectionBytes:
			fault = fmt.Sprintf("a section's name is longer than %d bytes", maxSectionBytes)
		case line[0] == '[':
			// It is written with its first key, so that empty sections cost nothing.
			header = "\n" + line
			inSection = true
		case delimiter <= 0 || line[0] == '"' || line[0] == '`':
			fault = "expected key = value, a [section] or a # comment"
		case !inSection:
			fault = "a key before the first [section]"
		case settings == maxFileSettings:
			fault = fmt.Sprintf("more than %d settings", maxFileSettings)
		default:
			fmt.Fprintf(&numbered, "%s\n%s=%d|%s", header, line[:delimiter], index+1, line[delimiter+1:])
			header = ""
			inValue = true
			settings++
		}
		if fault != "" {
			return nil, fmt.Errorf("%s:%d: %s", path, index+1, fault)
		}
	}
	return numbered.Bytes(), nil
}

func unquote(value string) string {
	if last := len(value) - 1; last > 0 && value[0] == value[last] && (value[0] == '"' || value[0] == '\'') {
		return value[1:last]
	}
	return value
}
