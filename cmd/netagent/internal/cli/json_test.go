package cli

import (
	"encoding"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"netagent/cmd/netagent/internal/preflight"
	"netagent/cmd/netagent/internal/top"
	"netagent/pkg/inspect"
)

// jsonKeys lists a type's keys. A star marks one that may be left out, and braces hold those of an inner object.
func jsonKeys(t reflect.Type) (keys []string) {
	for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct || t.Implements(reflect.TypeFor[encoding.TextMarshaler]()) {
		return nil
	}
	for field := range t.Fields() {
		key, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		inner := jsonKeys(field.Type)
		switch {
		case field.Anonymous:
			keys = append(keys, inner...)
			continue
		case key == "-" || !field.IsExported():
			continue
		case key == "":
			key = field.Name
		case strings.HasPrefix(options, "omit"):
			key += "*"
		}
		if inner != nil {
			key += "{" + strings.Join(inner, " ") + "}"
		}
		keys = append(keys, key)
	}
	return keys
}

// Scripts rely on these keys: add one here and in docs/json.md, but never rename or drop one.
// The control socket's routes answer with the same types, or with those that they embed.
func TestJSONKeepsItsDocumentedKeys(t *testing.T) {
	const (
		resource = "kind id name* project_id* state ha_state* last_error* last_error_at* applied_at*"
		target   = "{kind id* name* project_id* network_id* device_id* device_owner* mac_address* addresses* floating_ip* dns_name* lease_expires_at*}"
		outcome  = "{service result count}"
		service  = "{kind id name* router_id status summary fault*}"
		overload = "{service kind id guest* count last_at}"
		requests = "dhcp_per_second dns_per_second metadata_per_second"
		load     = "in_bits_per_second out_bits_per_second packets_per_second connections* drops_per_second " + requests
	)
	page, err := os.ReadFile("../../../../docs/json.md")
	if err != nil {
		t.Fatal(err)
	}
	commands, _, _ := strings.Cut(string(page), "## Saved state")
	for _, c := range []struct {
		command string
		result  any
		want    string
	}{
		{"status", statusResult{}, "version host pid started_at host_doubt* state_error* " +
			"broker*{connected address* since* error* server_error* missing_listeners* connections bad_messages} " +
			"topology*{file loaded_at error* from_copy* full_pools* host_problems* state_path*} roles{role sync{ready running done total finished* error*} " +
			"queue_depth lag_seconds repairs resources{" + resource + "} services*" + service + " outcomes*" + outcome + " overloads*" + overload + " stuck* drain*{staying{id reason}}} " +
			"guest_services{pid restarts error*} metadata_outcomes*" + outcome + " metadata_overloads*" + overload + " " +
			"health*{kind subject network_id* router_id* project_id* ok text at} problems"},
		{"top", top.Result{}, "at seconds routers{id name* project_id* " + load + " drops_by{firewall rate_limit conntrack device}} " +
			"networks{id name* project_id* " + requests + "} " +
			"guests{port_id* name* project_id* device_id* device_owner* address* mac_address* network_id router_id* " + load + "} notes"},
		{"capture", captureResult{}, "file devices{namespace device mac_address* addresses*} packets missed"},
		{"bugreport", bugreportResult{}, "file files missing"},
		{"show", inspect.Detail{}, resource + " interfaces{namespace name port_id* mac_address* mtu addresses} " +
			"gateway*{network_id addresses snat_address* next_hops host*} routes*{namespace destination next_hops device* table*} " +
			"subnets*{id network_id network_name* cidr gateway_ip* enable_dhcp* dns_nameservers* host_routes*{destination nexthop}} ports*" + target + " " +
			"floating_ips*{id address fixed_address* status} services*" + service + " recent_changes{at change repair*}"},
		{"diff", []inspect.Difference{}, "kind id name* project_id* namespace change"},
		{"explain", inspect.Explanation{}, "known findings{kind id* name* hop* ok unchecked* text cause* advice* host*} verdict cause* next_host* conclusion"},
		{"check", []preflight.Result{}, "verdict kind subject detail"},
		{"cleanup", cleanupResult{}, "dry_run removed"},
		{"drain", drainResult{}, "done staying{id reason}"},
		{"plan", planResult{}, "host resources{kind id fate reason* changes{namespace change}}"},
		{"config", configResult{}, "settings{section key value origin* roles} remarks{verdict setting* origin* text}"},
		{"resync, undrain and confirm-host", sendResult{}, "done"},
	} {
		got := strings.Join(jsonKeys(reflect.TypeOf(c.result)), " ")
		if got != c.want {
			t.Errorf("%s has the keys\n%s\nwant\n%s", c.command, got, c.want)
		}
		for _, key := range regexp.MustCompile(`(\w+)(\*?)`).FindAllStringSubmatch(got, -1) {
			next := "[^*]"
			if key[2] != "" {
				next = `\*`
			}
			if !regexp.MustCompile("`" + key[1] + "`" + next).MatchString(commands) {
				t.Errorf("docs/json.md does not list %s's key %s", c.command, key[0])
			}
		}
	}
}
