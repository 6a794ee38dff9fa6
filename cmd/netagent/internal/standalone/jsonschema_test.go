package standalone

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"netagent/internal/nettest"
)

const schemaPath = "../../../../etc/topology.schema.json"

var everyKey = string(must(os.ReadFile("testdata/every-key.yaml")))

// jsonSchema is the part of a schema that the loader can be asked about.
type jsonSchema struct {
	Ref                     string `json:"$ref"`
	Description             string
	Definitions, Properties map[string]*jsonSchema
	AdditionalProperties    *bool
	Items                   *jsonSchema
	AllOf, AnyOf            []*jsonSchema
	Required                []string
	Enum                    []any
}

// alternatives returns the schema with all that it refers to or is made of.
func (s *jsonSchema) alternatives(root *jsonSchema) []*jsonSchema {
	if s.Ref != "" {
		return root.Definitions[filepath.Base(s.Ref)].alternatives(root)
	}
	all := []*jsonSchema{s}
	for _, part := range slices.Concat(s.AllOf, s.AnyOf) {
		all = append(all, part.alternatives(root)...)
	}
	return all
}

func fromYAML(text string) (document map[string]any) {
	return must(document, yaml.Unmarshal([]byte(text), &document))
}

func refusalOf(document any) string {
	if _, fault := build(must(yaml.Marshal(document)), surroundings{include: func(string) ([]byte, error) { return nil, nil }}); fault != nil {
		return fault.Cause
	}
	return ""
}

// The loader is asked, in each mapping, which keys it takes and needs, and whether it takes each of the schema's choices.
func TestTheSchemaHasTheLoadersKeys(t *testing.T) {
	var root jsonSchema
	if err := json.Unmarshal(must(os.ReadFile(schemaPath)), &root); err != nil {
		t.Fatal(err)
	}
	document := fromYAML(everyKey)
	if refusal := refusalOf(document); refusal != "" {
		t.Fatal(refusal)
	}
	with := func(mapping map[string]any, key string, value any) string {
		before := maps.Clone(mapping)
		defer func() { clear(mapping); maps.Copy(mapping, before) }()
		if mapping[key] = value; value == nil {
			delete(mapping, key)
		}
		return refusalOf(document)
	}
	unvisited := map[*jsonSchema]string{}
	visited := map[*jsonSchema]bool{}
	var walk func(path string, value any, s *jsonSchema)
	walk = func(path string, value any, s *jsonSchema) {
		parts := s.alternatives(&root)
		s = parts[0]
		visited[s] = true
		items, _ := value.([]any)
		for _, item := range items {
			walk(path, item, s.Items)
		}
		mapping, isMapping := value.(map[string]any)
		if !isMapping {
			return
		}
		_, listed, _ := strings.Cut(with(mapping, "unknown", 1), "it takes ")
		keys := strings.Split(listed, ", ")
		for _, key := range keys {
			if slices.Contains(references, key) {
				keys = append(keys, key+"_id")
			}
		}
		if got, want := slices.Sorted(maps.Keys(s.Properties)), slices.Sorted(slices.Values(keys)); !slices.Equal(got, want) {
			t.Fatalf("%s: the schema has %s, and the loader %s", path, got, want)
		}
		if s.AdditionalProperties == nil || *s.AdditionalProperties {
			t.Errorf("%s: the schema lets an unknown key pass", path)
		}
		for key, property := range s.Properties {
			if property.Description == "" {
				t.Errorf("%s.%s has no description", path, key)
			}
			if property.Properties != nil || property.Items != nil && property.Items.alternatives(&root)[0].Properties != nil {
				unvisited[property] = path + "." + key
			}
		}
		for _, key := range slices.Sorted(maps.Keys(mapping)) {
			refusal := with(mapping, key, nil)
			mentioned := slices.ContainsFunc(parts, func(part *jsonSchema) bool { return slices.Contains(part.Required, key) })
			needed := strings.HasSuffix(refusal, " needs "+key) && !strings.Contains(refusal, " with ") && !strings.Contains(refusal, "interface")
			if needed && !mentioned || !needed && slices.Contains(s.Required, key) {
				t.Errorf("%s.%s: the schema is wrong about its need; without it the loader says %q", path, key, refusal)
			}
			for _, part := range s.Properties[key].alternatives(&root) {
				for _, choice := range part.Enum {
					if refusal := with(mapping, key, choice); strings.HasPrefix(refusal, key+": ") {
						t.Errorf("%s: %s", path, refusal)
					}
				}
			}
			walk(path+"."+key, mapping[key], s.Properties[key])
		}
	}
	walk("", document, &root)
	for property, path := range unvisited {
		if !visited[property] {
			t.Errorf("testdata/every-key.yaml lacks %s", path)
		}
	}
}

// examples are the whole files in the manual.
func examples(t *testing.T) (texts []string) {
	guide := string(must(os.ReadFile("../../../../docs/standalone.md")))
	for _, block := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(guide, -1) {
		if strings.Contains(block[1], "\nsubnets:") {
			texts = append(texts, block[1])
		}
	}
	return texts
}

func TestAValidatorTakesGoodFilesAndFindsMistakes(t *testing.T) {
	nettest.NeedRoot(t) // for the lab's programs
	good := append(examples(t), sample, small, everyKey, string(must(os.ReadFile("testdata/released.yaml"))))
	var bad []string
	for _, edit := range [][2]string{
		{"mtu: 1500", "mtu: 15"}, {"mtu:", "mut:"}, {"cidr: 10.0.0.0/24", "cidr: 10.0.0.0"}, {"action: allow", "action: accept"},
		{"external_port: 53", "external_port: 65536"}, {"internal_port_id: web, internal_ip", "internal_ip"}, {"dns_name: www", "dns_name: w.w"},
		{"user_data: a", "user_data: {a: b}"}, {"    network: private\n    mac", "    mac"}, {"enabled: true", "enabled: maybe"},
	} {
		bad = append(bad, strings.Replace(everyKey, edit[0], edit[1], 1))
	}
	arguments, folder := []string{"--output", "pretty"}, t.TempDir()
	for i, text := range slices.Concat(good, bad) {
		arguments = append(arguments, "--instance", save(filepath.Join(folder, fmt.Sprint(i)), string(must(json.Marshal(fromYAML(text))))))
	}
	output, _ := exec.Command("jsonschema", append(arguments, schemaPath)...).CombinedOutput()
	for i, text := range slices.Concat(good, bad) {
		valid := strings.Contains(string(output), fmt.Sprintf("[SUCCESS]===(%s/%d)", folder, i))
		if refusal := refusalOf(fromYAML(text)); valid != (i < len(good)) || valid != (refusal == "") {
			t.Fatalf("file %d: the loader says %q, and the validator:\n%s", i, refusal, output)
		}
	}
}
