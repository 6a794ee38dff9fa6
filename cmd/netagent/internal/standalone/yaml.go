package standalone

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// The limits. docs/topology.md lists them.
const (
	maxFileBytes = 8 << 20
	// maxSeparators bounds the parser's memory: every value needs a separator, and takes some 200 bytes.
	maxSeparators = 600_000
	maxDepth      = 16
	// maxValues counts an alias as all that it stands for.
	maxValues = 1_000_000
)

// Error is a reason to refuse a file.
type Error struct {
	File string
	// Line is zero where the cause is the file as a whole.
	Line  int
	Cause string
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return e.File + ": " + e.Cause
	}
	return fmt.Sprintf("%s:%d: %s", e.File, e.Line, e.Cause)
}

// checker keeps the first fault that is found, since later ones mostly follow from it.
type checker struct{ fault *Error }

func (c *checker) fail(line int, format string, args ...any) {
	if c.fault == nil {
		c.fault = &Error{Line: line, Cause: fmt.Sprintf(format, args...)}
	}
}

// misplacedNoBreakSpace matches what text from a web page has as indentation, or after a dash or a key.
var misplacedNoBreakSpace = regexp.MustCompile(`^[ \t-]*([\w:]+:)?\x{a0}`)

// noBreakIndent is all that is refused of that in user data, whose values are the guest's.
var noBreakIndent = regexp.MustCompile(`^[ \t]*\x{a0}`)

var userDataHeader = regexp.MustCompile(`^([ -]*)["']?user_data["']?[ \t]*:[ \t]+([&!]\S*[ \t]+)*[|>][+-]?([1-9]?)`)

// userDataBlock follows the lines below `user_data: |`. Their spaces are the guest's: a patch or a Markdown file needs them.
type userDataBlock struct {
	// least is the indentation that keeps a line in the block, and zero outside one. first is that of its first text,
	// unless the header gives it.
	least, first int
}

// takes is given each line of the file in turn.
func (b *userDataBlock) takes(line []byte) bool {
	indent := len(line) - len(bytes.TrimLeft(line, " "))
	switch {
	case len(bytes.TrimSpace(line)) == 0:
		return b.first > 0 && indent >= b.first
	case b.least > 0 && indent >= max(b.least, b.first):
		b.first = cmp.Or(b.first, indent)
		return true
	}
	*b = userDataBlock{}
	if header := userDataHeader.FindSubmatch(line); header != nil {
		b.least = len(header[1]) + 1
		if stated := header[3]; len(stated) > 0 {
			b.first = len(header[1]) + int(stated[0]-'0')
		}
	}
	return false
}

// readText decodes the file, and refuses what the parser would give no line or cause for, or be too slow at.
func (c *checker) readText(file []byte) []byte {
	if len(file) > maxFileBytes {
		c.fail(0, "the file is larger than %d MiB", maxFileBytes>>20)
		return nil
	}
	decoded, err := decodeText(file)
	if err != nil {
		c.fail(0, "%v", err)
		return nil
	}
	text := make([]byte, 0, len(decoded)+1)
	number := 0
	var userData userDataBlock
	for line := range bytes.Lines(decoded) {
		number++
		line = bytes.TrimRight(line, "\r\n")
		verbatim := userData.takes(line)
		if !verbatim {
			// YAML takes a tab at a line's end for indentation.
			line = bytes.TrimRightFunc(line, unicode.IsSpace)
		}
		switch {
		case bytes.ContainsFunc(line, notText):
			c.fail(number, "this line is not text in UTF-8")
		case !verbatim && misplacedNoBreakSpace.Match(line), verbatim && noBreakIndent.Match(line):
			c.fail(number, "this line has a no-break space (U+00A0) where YAML needs a plain space; replace it")
		case bytes.HasPrefix(line, []byte("%TAG")):
			c.fail(number, "a topology takes no %%TAG directive")
		}
		text = append(append(text, line...), '\n')
	}
	separators := 0
	for _, separator := range []string{",", "[", "{", "?", ":", "- ", "-\n", "-\r", "-\t"} {
		separators += bytes.Count(text, []byte(separator))
	}
	if separators > maxSeparators {
		c.fail(0, "the file has more than %d commas, colons, brackets and list items", maxSeparators)
	}
	return text
}

// decodeText goes by the byte order mark, if there is one.
func decodeText(file []byte) ([]byte, error) {
	text, _, err := transform.Bytes(textunicode.BOMOverride(transform.Nop), file)
	return text, err
}

func notText(r rune) bool {
	return r == unicode.ReplacementChar || unicode.IsControl(r) && !strings.ContainsRune("\t\r\u0085", r)
}

// parseYAML returns the file's one document, within the limits.
func (c *checker) parseYAML(file []byte) *yaml.Node {
	text := c.readText(file)
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); c.fault == nil; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && root == nil:
			// An editor may have cut the file short, and obeying it would delete everything.
			c.fail(0, "the file is empty; to serve nothing, write `networks: []`")
		case errors.Is(err, io.EOF):
			remaining := maxValues
			c.measure(root, 1, &remaining)
			return root
		case err != nil:
			c.failSyntax(err, text)
		case isNull(document.Content[0]):
		case root != nil:
			c.fail(document.Line, "a second document starts here; the file holds one")
		default:
			root = document.Content[0]
		}
	}
	return nil
}

func (c *checker) failSyntax(err error, text []byte) {
	line, cause := 1, strings.TrimPrefix(err.Error(), "yaml: ")
	var anchor string
	if _, err := fmt.Sscanf(cause, "line %d:", &line); err == nil {
		_, cause, _ = strings.Cut(cause, ": ")
	} else if _, err := fmt.Sscanf(cause, "unknown anchor %s", &anchor); err == nil {
		before, _, _ := bytes.Cut(text, []byte("*"+strings.Trim(anchor, "'")))
		line += bytes.Count(before, []byte("\n"))
	}
	if lines := bytes.SplitN(text, []byte("\n"), line+1); line >= 1 && line <= len(lines) {
		switch start := bytes.TrimLeft(lines[line-1], " "); {
		case bytes.HasPrefix(start, []byte("\t")):
			cause = "the line is indented with a tab; use spaces"
		case bytes.HasPrefix(start, []byte("```")):
			cause = "the line is a Markdown code fence; remove it"
		}
	}
	c.fail(line, "not valid YAML: %.200s", cause)
}

func (c *checker) measure(node *yaml.Node, depth int, remaining *int) {
	*remaining--
	if *remaining < 0 {
		c.fail(node.Line, "with its aliases expanded, the file has more than %d values", maxValues)
	} else if depth > maxDepth {
		c.fail(node.Line, "nested more than %d deep", maxDepth)
	}
	for _, child := range resolve(node).Content {
		if c.fault == nil {
			c.measure(child, depth+1, remaining)
		}
	}
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return resolve(node).ShortTag() == "!!null" }

// object is a mapping whose keys are known, and each given once.
type object struct {
	*checker
	line   int
	kind   string
	values map[string]*yaml.Node
}

// references may also be written with Neutron's "_id" after them.
var references = []string{
	"network", "subnet", "port", "router", "floating_network", "qos_policy", "ingress_firewall_policy", "egress_firewall_policy",
}

func (c *checker) object(node *yaml.Node, kind string, keys []string) object {
	o := object{checker: c, line: node.Line, kind: kind, values: map[string]*yaml.Node{}}
	node = resolve(node)
	if node.Kind != yaml.MappingNode {
		c.fail(o.line, "expected %s, with the keys %s", kind, strings.Join(keys, ", "))
		return o
	}
	var merged []*yaml.Node
	for pair := range slices.Chunk(node.Content, 2) {
		key, value := resolve(pair[0]).Value, pair[1]
		if short := strings.TrimSuffix(key, "_id"); slices.Contains(references, short) {
			key = short
		}
		switch {
		case key == "<<" && resolve(value).Kind == yaml.SequenceNode:
			merged = append(merged, resolve(value).Content...)
		case key == "<<":
			merged = append(merged, value)
		case !slices.Contains(keys, key):
			c.fail(pair[0].Line, "unknown key %.64q in %s; it takes %s", resolve(pair[0]).Value, kind, strings.Join(keys, ", "))
		case o.values[key] != nil:
			c.fail(pair[0].Line, "%s is given twice; the first is on line %d", key, o.values[key].Line)
		default:
			o.values[key] = value
		}
	}
	for _, base := range merged {
		for key, value := range c.object(base, kind, keys).values {
			if o.values[key] == nil {
				o.values[key] = value
			}
		}
	}
	return o
}

// located is a value with its place in the file. It is unset if the key is missing or null.
type located[T any] struct {
	value T
	line  int
}

func (g located[T]) set() bool { return g.line != 0 }

func (g located[T]) or(fallback T) T {
	if g.set() {
		return g.value
	}
	return fallback
}

func (o object) has(key string) bool { return o.values[key] != nil && !isNull(o.values[key]) }

func scalar[T any](c *checker, node *yaml.Node, key string, parse func(string) (T, error)) located[T] {
	if resolve(node).Kind != yaml.ScalarNode {
		c.fail(node.Line, "%s takes a single value", key)
		return located[T]{}
	}
	const maxValueBytes = 4096
	text := resolve(node).Value
	if len(text) > maxValueBytes {
		c.fail(node.Line, "%s is longer than %d bytes", key, maxValueBytes)
		return located[T]{}
	}
	value, err := parse(strings.TrimSpace(text))
	if err != nil {
		c.fail(node.Line, "%s: %v", key, err)
	}
	return located[T]{value, node.Line}
}

func optional[T any](o object, key string, parse func(string) (T, error)) located[T] {
	if !o.has(key) {
		return located[T]{}
	}
	return scalar(o.checker, o.values[key], key, parse)
}

func required[T any](o object, key string, parse func(string) (T, error)) located[T] {
	if !o.has(key) {
		o.fail(o.line, "%s needs %s", o.kind, key)
	}
	return optional(o, key, parse)
}

func list[T any](o object, key string, read func(*yaml.Node) T) (items []T) {
	if !o.has(key) {
		return nil
	}
	sequence := resolve(o.values[key])
	if sequence.Kind != yaml.SequenceNode {
		o.fail(o.values[key].Line, "%s takes a list", key)
	}
	for _, item := range sequence.Content {
		if o.fault == nil {
			items = append(items, read(item))
		}
	}
	return items
}

func objects[T any](o object, key, kind, keys string, read func(object) T) []T {
	known := strings.Fields(keys)
	return list(o, key, func(item *yaml.Node) T { return read(o.object(item, kind, known)) })
}
