package standalone

import (
	"bytes"
	"cmp"
	"errors"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"netagent/pkg/guest/model"
	"netagent/pkg/metadata"
	"netagent/pkg/neutron"
)

const (
	maxUserData = 64 << 10
	// maxIncludedBytes is for all files that user_data_file names.
	maxIncludedBytes = 16 << 20
	maxPublicKeys    = 64

	loginKeys = "user_data user_data_file ssh_authorized_keys"
)

// No message here quotes a value: it would reach the log.

type loginEntry struct {
	userData, userDataFile located[string]
	keys                   []string
}

func readLogin(o object) (login loginEntry) {
	login.userDataFile = optional(o, "user_data_file", parseName)
	login.keys = list(o, "ssh_authorized_keys", func(item *yaml.Node) string {
		return scalar(o.checker, item, "ssh_authorized_keys", parsePublicKey).value
	})
	if len(login.keys) > maxPublicKeys {
		o.fail(o.values["ssh_authorized_keys"].Line, "there are more than %d ssh_authorized_keys", maxPublicKeys)
	}
	if !o.has("user_data") {
		return login
	}
	line, node := o.values["user_data"].Line, resolve(o.values["user_data"])
	switch {
	case node.Kind != yaml.ScalarNode:
		o.fail(line, "user_data takes text; write `user_data: |`, and indent the lines below it")
	case node.ShortTag() == "!!binary":
		o.fail(line, "user_data takes plain text; put anything else in a user_data_file")
	case len(node.Value) > maxUserData:
		o.fail(line, "user_data is longer than %d KiB", maxUserData>>10)
	case login.userDataFile.set():
		o.fail(line, "give user_data or user_data_file, not both")
	}
	login.userData = located[string]{node.Value, line}
	return login
}

// publicKey is a line of authorized_keys, which may begin with options. Each key's blob begins with a short length.
var publicKey = regexp.MustCompile(`^(\S[^\pC]* )?(ssh|ecdsa|sk)-[\w@.-]+[ \t]+AAAA[A-Za-z0-9+/]{16,}={0,2}([ \t][^\pC]*)?$`)

func parsePublicKey(text string) (string, error) {
	if strings.Contains(text, "PRIVATE KEY") {
		return "", errors.New("this is a private key; give the line in its .pub file")
	} else if !publicKey.MatchString(text) {
		return "", errors.New("this is not one line of a .pub file, such as `ssh-ed25519 AAAAC3... comment`")
	}
	return text, nil
}

// includer reads a file that the topology names.
type includer func(name string) ([]byte, error)

func (b *builder) login(e loginEntry) metadata.Login {
	if !e.userDataFile.set() {
		return metadata.Login{UserData: e.userData.value, PublicKeys: e.keys}
	}
	name := e.userDataFile.value
	if _, known := b.included[name]; !known {
		content, err := b.include(name)
		b.includedBytes += len(content)
		switch {
		case err != nil:
			b.fail(e.userDataFile.line, "user_data_file: %v", err)
		case len(content) > maxUserData:
			b.fail(e.userDataFile.line, "user_data_file: %s is larger than %d KiB", name, maxUserData>>10)
		case b.includedBytes > maxIncludedBytes:
			b.fail(e.userDataFile.line, "the files of user_data_file are larger than %d MiB in all", maxIncludedBytes>>20)
		}
		b.included[name] = asUnixText(content)
	}
	return metadata.Login{UserData: b.included[name], PublicKeys: e.keys}
}

// asUnixText mends a cloud-config or a script that was saved on Windows: cloud-init would pass over the first, and fail
// to run the second. Anything else, such as an archive, stays as it is.
func asUnixText(content []byte) string {
	text, err := decodeText(content)
	if err != nil || !bytes.HasPrefix(text, []byte("#")) {
		return string(content)
	}
	if firstLine, _, _ := bytes.Cut(text, []byte("\n")); bytes.HasSuffix(firstLine, []byte("\r")) {
		return strings.ReplaceAll(string(text), "\r\n", "\n")
	}
	return string(text)
}

// Instance implements metadata.Instances.
func (s *Server) Instance(port neutron.Port) metadata.Instance {
	instance := metadata.Instance{ID: port.DeviceID, ProjectID: port.ProjectID, Login: s.current().loginOf(port)}
	if at := slices.IndexFunc(port.FixedIPs, func(fixed neutron.FixedIP) bool { return fixed.Address.Is4() }); at >= 0 {
		instance.Address = port.FixedIPs[at].Address
	}
	if len(port.DNSAssignments) > 0 {
		instance.Hostname = port.DNSAssignments[0].FQDN
	} else if len(port.FixedIPs) > 0 {
		instance.Hostname = fullName(model.GeneratedLabel(cmp.Or(instance.Address, port.FixedIPs[0].Address)), s.options.DNSDomain)
	}
	instance.Hostname = strings.TrimSuffix(instance.Hostname, ".")
	instance.Name = cmp.Or(port.Name, instance.Hostname)
	return instance
}
