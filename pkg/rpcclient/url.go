package rpcclient

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// broker is one host of a transport_url.
type broker struct {
	host           string
	port           uint16
	user, password string
	vhost          string
}

// String leaves out the credentials.
func (b broker) String() string { return net.JoinHostPort(b.host, strconv.Itoa(int(b.port))) }

var hostName = regexp.MustCompile(`^[\pL\pN_.-]+$`)

const encodingAdvice = "; in a password, write , / ? # as %2C %2F %3F %23"

// CheckTransportURL returns the faults of a transport_url by itself. New also judges it beside the other options.
func CheckTransportURL(url string) error {
	_, _, err := (&Options{TransportURL: url}).parseTransportURL()
	return err
}

// parseTransportURL returns the brokers of o.TransportURL, and applies its query to o. Its errors quote no part of
// the URL that could be a piece of a badly escaped password.
func (o *Options) parseTransportURL() (brokers []broker, ignored []string, err error) {
	scheme, rest, found := strings.Cut(cmp.Or(strings.TrimSpace(o.TransportURL), "rabbit://"), "://")
	if !found || !slices.Contains([]string{"rabbit", "kombu"}, strings.ToLower(scheme)) {
		return nil, nil, errors.New("it must start with rabbit://")
	}
	if strings.Contains(rest, "#") {
		return nil, nil, errors.New("it holds a #" + encodingAdvice)
	}
	rest, query, _ := strings.Cut(rest, "?")
	authority, path, _ := strings.Cut(rest, "/")
	if strings.Contains(path, "@") || strings.Contains(query, "@") {
		return nil, nil, errors.New("it holds an @ after the hosts" + encodingAdvice)
	}
	vhost := cmp.Or(unescape(path), "/")
	if len(vhost) > maxNameLength {
		return nil, nil, fmt.Errorf("the virtual host is longer than %d bytes", maxNameLength)
	}

	withCredentials := 0
	for part := range strings.SplitSeq(authority, ",") {
		part = strings.TrimSpace(part)
		if part == "" {
			continue
		}
		parsed, err := parseBroker(part)
		if err != nil {
			return nil, nil, fmt.Errorf("host %d: %w%s", len(brokers)+1, err, encodingAdvice)
		}
		if strings.Contains(part, "@") {
			withCredentials++
		}
		parsed.vhost = vhost
		brokers = append(brokers, parsed)
	}
	if withCredentials != 0 && withCredentials != len(brokers) {
		// A raw comma in a password looks just like this, and its first half would be dialled and logged as a host.
		return nil, nil, errors.New("some hosts have no user and password, and each needs its own" + encodingAdvice)
	}
	if len(brokers) == 0 {
		brokers = []broker{{host: "localhost", port: defaultPort, user: "guest", password: "guest", vhost: vhost}}
	}
	ignored, err = o.applyQuery(query)
	return brokers, ignored, err
}

const defaultPort = 5672

func parseBroker(text string) (broker, error) {
	parsed := broker{port: defaultPort, user: "guest", password: "guest"}
	if at := strings.LastIndex(text, "@"); at >= 0 {
		user, password, _ := strings.Cut(text[:at], ":")
		parsed.user, parsed.password, text = unescape(user), unescape(password), text[at+1:]
	}
	var port string
	if inner, bracketed := strings.CutPrefix(text, "["); bracketed {
		host, rest, closed := strings.Cut(inner, "]")
		if _, err := netip.ParseAddr(host); err != nil || !closed || rest != "" && rest[0] != ':' {
			return broker{}, errors.New("the IPv6 address in brackets is malformed")
		}
		parsed.host, port = host, strings.TrimPrefix(rest, ":")
	} else {
		parsed.host, port, _ = strings.Cut(text, ":")
		if !hostName.MatchString(parsed.host) {
			return broker{}, errors.New("the host name is empty or malformed (an IPv6 address needs brackets)")
		}
	}
	if port != "" {
		number, err := strconv.ParseUint(port, 10, 16)
		if err != nil || number == 0 {
			return broker{}, errors.New("the port is no number from 1 to 65535 (an IPv6 address needs brackets)")
		}
		parsed.port = uint16(number)
	}
	return parsed, nil
}

var percentEscape = regexp.MustCompile(`%[0-9A-Fa-f]{2}`)

// unescape keeps a % that starts no escape, as Python does: passwords in the field rely on that.
func unescape(text string) string {
	return percentEscape.ReplaceAllStringFunc(text, func(escape string) string {
		plain, _ := url.PathUnescape(escape)
		return plain
	})
}

func (o *Options) applyQuery(query string) (ignored []string, err error) {
	for pair := range strings.SplitSeq(query, "&") {
		key, value, _ := strings.Cut(strings.ReplaceAll(pair, "+", " "), "=")
		key, value = strings.TrimSpace(unescape(key)), strings.TrimSpace(unescape(value))
		switch {
		case key == "" && value == "":
		case slices.Contains(pythonOnlyOptions, key):
			ignored = append(ignored, key)
		case value == "" && o.field(key) != nil:
		default:
			if known, err := o.override(key, value); !known {
				return nil, fmt.Errorf("its query has the unknown option %.64q", key)
			} else if err != nil {
				return nil, fmt.Errorf("%s in its query is %w", key, err)
			}
		}
	}
	return ignored, nil
}
