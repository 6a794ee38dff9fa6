package metadata

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// Instance is what a machine is told about itself.
type Instance struct {
	ID, Name, ProjectID string
	// Hostname has the domain, as Nova's does.
	Hostname string
	// Address is the first of IPv4, if there is one.
	Address netip.Addr
	Login
}

// Login is the part of an Instance that no other machine may read.
type Login struct {
	UserData   string
	PublicKeys []string
}

// Empty reports whether there is nothing to keep from others.
func (l Login) Empty() bool { return len(l.UserData)+len(l.PublicKeys) == 0 }

// version fits the API versions of both OpenStack and EC2. All are answered alike.
var version = regexp.MustCompile(`^(latest|1\.0|\d{4}-\d\d-\d\d)$`)

const plainText = "text/plain; charset=utf-8"

// document answers a path of OpenStack's metadata API or of EC2's. cloud-init reads both, and CirrOS the second.
func (i Instance) document(path string) (contentType string, body []byte, found bool) {
	rest, openStack := strings.CutPrefix(strings.Trim(path, "/")+"/", "openstack/")
	asked, name, _ := strings.Cut(strings.TrimSuffix(rest, "/"), "/")
	switch {
	case asked == "" && openStack:
		return plainText, []byte("2018-08-27\nlatest"), true
	case asked == "":
		return plainText, []byte("2009-04-04\nlatest"), true
	case !version.MatchString(asked):
		return "", nil, false
	}
	files := i.ec2Files()
	if openStack {
		files = i.openStackFiles()
	}
	body, found = files[name]
	switch {
	case !found:
		body = listing(files, name)
		return plainText, body, len(body) > 0
	case strings.HasSuffix(name, ".json"):
		return "application/json", body, true
	case strings.HasPrefix(name, "user"):
		return "application/octet-stream", body, true
	}
	return plainText, body, true
}

// openStackFiles has no network_data.json, so a machine configures its first interface by DHCP.
func (i Instance) openStackFiles() map[string][]byte {
	keys := map[string]string{}
	for index, key := range i.PublicKeys {
		keys[keyName(index)] = key
	}
	described, _ := json.Marshal(struct {
		ID          string            `json:"uuid"`
		Name        string            `json:"name"`
		Hostname    string            `json:"hostname"`
		ProjectID   string            `json:"project_id"`
		LaunchIndex int               `json:"launch_index"`
		PublicKeys  map[string]string `json:"public_keys,omitempty"`
	}{ID: i.ID, Name: i.Name, Hostname: i.Hostname, ProjectID: i.ProjectID, PublicKeys: keys})
	files := map[string][]byte{"meta_data.json": described, "vendor_data.json": []byte("{}")}
	if len(i.UserData) > 0 {
		files["user_data"] = []byte(i.UserData)
	}
	return files
}

func (i Instance) ec2Files() map[string][]byte {
	files := map[string][]byte{
		"meta-data/instance-id": []byte(i.ID), "meta-data/ami-launch-index": []byte("0"),
		"meta-data/hostname": []byte(i.Hostname), "meta-data/local-hostname": []byte(i.Hostname),
	}
	if i.Address.IsValid() {
		files["meta-data/local-ipv4"] = []byte(i.Address.String())
	}
	if len(i.UserData) > 0 {
		files["user-data"] = []byte(i.UserData)
	}
	var names []string
	for index, key := range i.PublicKeys {
		names = append(names, fmt.Sprintf("%d=%s", index, keyName(index)))
		files[fmt.Sprintf("meta-data/public-keys/%d/openssh-key", index)] = []byte(key + "\n")
	}
	if len(names) > 0 {
		// This one folder is listed as INDEX=NAME.
		files["meta-data/public-keys"] = []byte(strings.Join(names, "\n"))
	}
	return files
}

func keyName(index int) string { return fmt.Sprintf("key-%d", index) }

// listing names what a folder holds, with a slash after each folder.
func listing(files map[string][]byte, folder string) []byte {
	if folder != "" {
		folder += "/"
	}
	entries := map[string]string{}
	for path := range files {
		if rest, inside := strings.CutPrefix(path, folder); inside {
			name, _, deeper := strings.Cut(rest, "/")
			if deeper {
				entries[name] = name + "/"
			} else if entries[name] == "" {
				entries[name] = name
			}
		}
	}
	return []byte(strings.Join(slices.Sorted(maps.Values(entries)), "\n"))
}
