// Package oslobool reads booleans in oslo.config's words.
package oslobool

import (
	"errors"
	"strings"
)

// Parse does not quote the text in its error, since a stray indent can make a secret a part of a value.
func Parse(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "1", "on", "yes":
		return true, nil
	case "false", "0", "off", "no":
		return false, nil
	}
	return false, errors.New("must be true or false")
}
