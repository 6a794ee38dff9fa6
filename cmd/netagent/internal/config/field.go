package config

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"netagent/internal/oslobool"
	"netagent/pkg/rpcclient"
)

// field ties an option to the place that holds its value. Errors of set do not repeat the value.
type field struct {
	set func(text string) error
	// show is the same for two texts that mean the same.
	show           func() string
	emptyIsDefault bool
}

func (f field) orDefault() field {
	f.emptyIsDefault = true
	return f
}

func bind[T any](place *T, parse func(string) (T, error)) field {
	return field{
		set:  func(text string) (err error) { *place, err = oneLine(text, parse); return err },
		show: func() string { return fmt.Sprint(*place) },
	}
}

func oneLine[T any](text string, parse func(string) (T, error)) (value T, err error) {
	text = strings.TrimPrefix(text, "\n")
	if strings.Contains(text, "\n") {
		return value, errors.New("the value goes on in the next line, because that is indented")
	}
	return parse(text)
}

func text(place *string) field { return bind(place, parseText) }

func word(place *string) field {
	return bind(place, func(text string) (string, error) {
		if text == "" || strings.ContainsAny(text, " \t") {
			return "", errors.New("must be one word")
		}
		return text, nil
	})
}

// path is made absolute, so that two spellings of one place compare as equal.
func path(place *string) field {
	return bind(place, func(text string) (string, error) {
		if text == "" {
			return "", errors.New("must be a path")
		}
		return filepath.Abs(text)
	})
}

func boolean(place *bool) field { return bind(place, oslobool.Parse) }

// booleanOrInstalled takes "auto" to mean that the program is installed.
func booleanOrInstalled(place *bool, program string) field {
	return bind(place, func(text string) (bool, error) {
		if strings.EqualFold(text, "auto") {
			_, err := exec.LookPath(program)
			return err == nil, nil
		}
		value, err := oslobool.Parse(text)
		if err != nil {
			return false, errors.New("must be true, false or auto")
		}
		return value, nil
	})
}

// number takes an empty value for the default, as oslo.config does.
func number[T any](place *T, parse func(string) (T, error)) field {
	return bind(place, parse).orDefault()
}

func integer[T int | uint16 | uint32](place *T, least, most T) field {
	return number(place, func(text string) (T, error) {
		value, err := strconv.ParseInt(text, 10, 64)
		if err != nil || value < int64(least) || value > int64(most) {
			return 0, fmt.Errorf("must be a whole number from %d to %d", least, most)
		}
		return T(value), nil
	})
}

const maxSeconds = math.MaxInt32

func seconds(place *time.Duration, least, most float64) field {
	return number(place, func(text string) (time.Duration, error) {
		value, err := strconv.ParseFloat(text, 64)
		if err != nil || math.IsNaN(value) || value < least || value > most {
			if most == maxSeconds {
				return 0, fmt.Errorf("must be a number of seconds, at least %v", least)
			}
			return 0, fmt.Errorf("must be a number of seconds from %v to %v", least, most)
		}
		return time.Duration(value * float64(time.Second)), nil
	})
}

// mark is a packet mark. The upper 16 bits belong to address scopes.
func mark(place *uint32) field {
	return bind(place, func(text string) (uint32, error) {
		value, err := strconv.ParseUint(text, 0, 16)
		if err != nil || value == 0 {
			return 0, errors.New("must be a mark from 0x1 to 0xffff")
		}
		return uint32(value), nil
	})
}

// choice accepts its names in any letter case, and the other spellings that synonyms gives for them.
func choice[T ~string](place *T, synonyms map[string]T, names ...T) field {
	return bind(place, func(text string) (T, error) {
		if meant, ok := synonyms[text]; ok {
			return meant, nil
		}
		for _, name := range names {
			if strings.EqualFold(text, string(name)) {
				return name, nil
			}
		}
		return "", fmt.Errorf("must be one of %q", names)
	})
}

// list splits at commas. Unlike other values, it may go on in indented lines.
func list[T any](place *[]T, parse func(string) (T, error)) field {
	return field{
		set: func(text string) error {
			*place = nil
			for item := range strings.SplitSeq(text, ",") {
				item = strings.TrimSpace(item)
				if item == "" {
					continue
				}
				value, err := oneLine(item, parse)
				if err != nil {
					return err
				}
				*place = append(*place, value)
			}
			return nil
		},
		show: func() string { return fmt.Sprint(*place) },
	}
}

func parseText(text string) (string, error) { return text, nil }

func parseIPVersion(text string) (int, error) {
	if text != "4" && text != "6" {
		return 0, errors.New("must be 4 or 6")
	}
	return strconv.Atoi(text)
}

func leaseDuration(place *time.Duration) field {
	return number(place, func(text string) (time.Duration, error) {
		value, err := strconv.ParseInt(text, 10, 64)
		if err != nil || value < -1 || value == 0 || value >= math.MaxUint32 {
			return 0, errors.New("must be a positive number of seconds, or -1 for ever")
		}
		return time.Duration(value) * time.Second, nil
	})
}

func matching(place *string, pattern *regexp.Regexp, form string) field {
	return bind(place, func(text string) (string, error) {
		if !pattern.MatchString(text) {
			return "", errors.New("must be " + form)
		}
		return text, nil
	})
}

var (
	domainPattern = regexp.MustCompile(`^([\w-]+(\.[\w-]+)*\.?)?$`)
	ovsdbPattern  = regexp.MustCompile(`^(unix:.+|(tcp|ssl):\S+)$`)
)

func domain(place *string) field { return matching(place, domainPattern, "a domain name") }

func ovsdbAddress(place *string) field {
	return matching(place, ovsdbPattern, "unix:PATH, tcp:HOST:PORT or ssl:HOST:PORT")
}

func multicastAddress(place *netip.Addr) field {
	return bind(place, func(text string) (netip.Addr, error) {
		address, err := netip.ParseAddr(text)
		if err != nil || !address.Is4() || !address.IsMulticast() {
			return address, errors.New("must be an IPv4 multicast address")
		}
		return address, nil
	})
}

func linkLocalAddress(place *netip.Addr) field {
	return bind(place, func(text string) (netip.Addr, error) {
		if text == "" {
			return netip.Addr{}, nil
		}
		address, err := netip.ParseAddr(text)
		if err != nil || !address.Is6() || !address.IsLinkLocalUnicast() || address.Zone() != "" {
			return address, errors.New("must be an IPv6 link-local address")
		}
		return address, nil
	})
}

// listenAddress takes no host name but localhost, since a look-up could hold up the start.
func listenAddress(place *string) field {
	return bind(place, func(text string) (string, error) {
		host, port, _ := net.SplitHostPort(text)
		if host == "" || host == "localhost" {
			host = "::"
		}
		if _, err := netip.ParseAddrPort(net.JoinHostPort(host, port)); err != nil && text != "" {
			return "", errors.New("must be address:port, such as 127.0.0.1:9698")
		}
		return text, nil
	})
}

func transportURL(place *string) field {
	return bind(place, func(text string) (string, error) {
		if err := rpcclient.CheckTransportURL(text); err != nil {
			return "", err
		}
		return text, nil
	})
}
