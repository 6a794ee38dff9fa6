package strongswan

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"netagent/pkg/neutron"
)

var integrities = map[string]string{
	"sha1": "sha1", "sha256": "sha256", "sha384": "sha384", "sha512": "sha512", "aes-xcbc": "aesxcbc", "aes-cmac": "aescmac",
}

var groups = map[string]string{
	"group2": "modp1024", "group5": "modp1536", "group14": "modp2048", "group15": "modp3072", "group16": "modp4096",
	"group17": "modp6144", "group18": "modp8192", "group19": "ecp256", "group20": "ecp384", "group21": "ecp521",
	"group22": "modp1024s160", "group23": "modp2048s224", "group24": "modp2048s256", "group25": "ecp192", "group26": "ecp224",
	"group27": "ecp224bp", "group28": "ecp256bp", "group29": "ecp384bp", "group30": "ecp512bp", "group31": "curve25519",
}

var (
	aesKeys  = []string{"aes-128", "aes-192", "aes-256"}
	aesModes = []string{"", "-ctr", "-ccm-8", "-ccm-12", "-ccm-16", "-gcm-8", "-gcm-12", "-gcm-16"}
)

// cipher is empty for a name that it does not know.
func cipher(name string) string {
	known := name == "3des" || slices.ContainsFunc(aesKeys, func(key string) bool {
		mode, found := strings.CutPrefix(name, key)
		return found && slices.Contains(aesModes, mode)
	})
	if !known {
		return ""
	}
	return strings.ReplaceAll(name, "-", "")
}

// Check says why strongSwan cannot be given a connection, or is nil.
func Check(connection neutron.SiteConnection) error {
	return cmp.Or(checkAlgorithms("IKE", connection.IKE.Algorithms), checkAlgorithms("IPsec", connection.IPsec.Algorithms))
}

func checkAlgorithms(policy string, a neutron.Algorithms) error {
	switch {
	case cipher(a.Encryption) == "":
		return fmt.Errorf("the %s policy's encryption_algorithm %.32q is unknown", policy, a.Encryption)
	case integrities[a.Auth] == "":
		return fmt.Errorf("the %s policy's auth_algorithm %.32q is unknown", policy, a.Auth)
	case groups[a.PFS] == "":
		return fmt.Errorf("the %s policy's pfs %.32q is unknown", policy, a.PFS)
	}
	return nil
}

// ikeProposal names the integrity algorithm beside a combined cipher too: charon takes its PRF from it.
func ikeProposal(p neutron.IKEPolicy) string {
	return cipher(p.Encryption) + "-" + integrities[p.Auth] + "-" + groups[p.PFS]
}

func childProposal(p neutron.IPsecPolicy) string {
	switch {
	case p.AH:
		return integrities[p.Auth] + "-" + groups[p.PFS]
	case strings.Contains(p.Encryption, "cm-"):
		return cipher(p.Encryption) + "-" + groups[p.PFS]
	}
	return cipher(p.Encryption) + "-" + integrities[p.Auth] + "-" + groups[p.PFS]
}

// proposals accepts what the host's stock driver does, so that a peer which got on with that is not refused at its next
// rekeying: with Libreswan the policy alone, and with strongSwan also its defaults, in second place.
func (s Settings) proposals(ofPolicy string) []string {
	if s.Libreswan {
		return []string{ofPolicy}
	}
	return []string{ofPolicy, "default"}
}

// identity spells text in hexadecimal, so that neither charon nor a file's parser finds any syntax in it. As under the
// stock agent, "#" and hexadecimal digits are a key id, and a leading "@" marks an e-mail address.
func identity(id neutron.IKEIdentity) string {
	if id.Address.IsValid() {
		return id.Address.String()
	}
	if digits, marked := strings.CutPrefix(id.Text, "#"); marked {
		if key, err := hex.DecodeString(digits); err == nil && len(key) > 0 {
			return fmt.Sprintf("keyid:#%x", key)
		}
	}
	if address, marked := strings.CutPrefix(id.Text, "@"); marked && address != "" {
		return fmt.Sprintf("email:#%x", address)
	}
	return fmt.Sprintf("fqdn:#%x", id.Text)
}
