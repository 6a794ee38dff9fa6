package inspect

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"unicode/utf8"

	"netagent/pkg/neutron"
)

var (
	idPrefix = regexp.MustCompile(`^[0-9a-f][0-9a-f-]{0,35}$`)
	// mistyped is what can only have been meant as an IPv4 address or a MAC.
	mistyped = regexp.MustCompile(`^([0-9]+(\.[0-9]+){3,}(/[0-9]+)?|[0-9a-f]{2}(:[0-9a-f]{2}){2,})$`)
)

// ParseSubject tells an address, a MAC and the start of an ID apart. For any other name it returns the zero Subject.
func ParseSubject(text string) (Subject, error) {
	text = strings.ToLower(strings.TrimSpace(text))
	if address, err := netip.ParseAddr(text); err == nil {
		return Subject{Address: address.Unmap().WithZone("")}, nil
	}
	// Twelve digits with no separator could be a MAC, but not the start of an ID, which has a hyphen after eight.
	if mac, err := neutron.ParseMAC(text); err == nil {
		return Subject{MAC: mac}, nil
	}
	switch {
	case text == "":
		return Subject{}, errors.New("the name is empty")
	case mistyped.MatchString(text) || utf8.RuneCountInString(text) > MaxNameLength:
		return Subject{}, fmt.Errorf("%.64q is no IP address, MAC address or name", text)
	case idPrefix.MatchString(text):
		return Subject{Port: text}, nil
	}
	return Subject{}, nil
}
