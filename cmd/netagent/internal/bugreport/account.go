package bugreport

import (
	"bytes"
	"context"
	"io"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/process"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/child/environ"
)

const (
	// So much of a log file's end is read, and so many lines of the journal.
	logBytes, journalLines = 1 << 20, 2000
	hidden                 = "***"
)

// Account returns the settings and the logs, without secrets. The daemon calls it, as only it knows what it was started with,
// and what SIGHUP has reloaded, if anything.
func Account(ctx context.Context, loaded, reloaded *config.Config) []inspect.Document {
	documents := []inspect.Document{asJSON("settings.json", loaded.Listing(), nil)}
	secrets := secretsOf(loaded)
	if reloaded != nil {
		documents = append(documents, asJSON("settings-reloaded.json", reloaded.Listing(), nil))
		secrets = append(secrets, secretsOf(reloaded)...)
	}
	hide := hiderOf(secrets)
	var paths []string
	for _, role := range loaded.Roles {
		for i, path := range process.LogFiles(loaded.Of(role).Log) {
			if slices.Contains(paths, path) {
				continue
			}
			paths = append(paths, path)
			name := string(role)
			if i > 0 {
				name += "-" + strconv.Itoa(i+1)
			}
			text, err := readEnd(path)
			documents = append(documents, document("logs/"+name+".log", hide(ownLines(text)), err))
		}
	}
	journal := exec.CommandContext(ctx, "journalctl", "--identifier=netagent", "--lines="+strconv.Itoa(journalLines), "--output=short-iso", "--quiet")
	journal.Env = environ.Minimal()
	text, err := journal.Output()
	return append(documents, document("logs/journal.log", hide(string(text)), err))
}

// readEnd follows no link and waits for no pipe, since another user may own the directory.
func readEnd(path string) (string, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return "", err
	}
	text, err := io.ReadAll(io.NewSectionReader(file, max(0, size-logBytes), logBytes))
	if size > logBytes {
		_, text, _ = bytes.Cut(text, []byte("\n"))
	}
	return string(text), err
}

// ownLine fits each of netagent's formats: its own two, and oslo.log's with its logger's name.
var ownLine = regexp.MustCompile(`^(time=\S+ level=|\{"time":|\S+ \S+ \d+ [A-Z]+ netagent[. ]|\{.*[^\\]"name": ?"netagent[."])`)

// ownLines leaves out what a stock agent wrote to the same file. Its debug lines hold tokens and VPN keys.
func ownLines(log string) string {
	var own strings.Builder
	for line := range strings.Lines(log) {
		if ownLine.MatchString(line) {
			own.WriteString(line)
		}
	}
	return own.String()
}

var (
	brokerPassword = regexp.MustCompile(`(?://|,)[^:,]*:([^,]*)@`)
	// wordLike fits a secret such as "guest" or "neutron", which hiding it in every sentence would give away.
	wordLike = regexp.MustCompile(`^(.{0,7}|\pL+)$`)
	// login is a password in a URL.
	login = regexp.MustCompile(`(://[^\s:/]*:)\S*@`)
	// secretValue is all that follows the name of a secret, where a value is given for it.
	secretValue = regexp.MustCompile(`(?i)((?:password|secret|psk|token|user_data)\\?["']? ?[=:]).*`)
)

func secretsOf(loaded *config.Config) (secrets []string) {
	for _, role := range loaded.Roles {
		settings := loaded.Of(role)
		secrets = append(secrets, settings.Nova.SharedSecret, settings.L3.HA.AuthPassword)
		for _, found := range brokerPassword.FindAllStringSubmatch(settings.Broker.TransportURL, -1) {
			plain, _ := url.PathUnescape(found[1])
			secrets = append(secrets, found[1], plain)
		}
	}
	return secrets
}

// hiderOf is a second line of defence: netagent logs no secret in the first place.
func hiderOf(secrets []string) func(string) string {
	// One secret may begin with another.
	slices.SortFunc(secrets, func(a, b string) int { return len(b) - len(a) })
	var pairs []string
	for _, secret := range secrets {
		if !wordLike.MatchString(secret) {
			pairs = append(pairs, secret, hidden)
		}
	}
	replacer := strings.NewReplacer(pairs...)
	return func(text string) string {
		text = secretValue.ReplaceAllString(text, "${1}"+hidden)
		return replacer.Replace(login.ReplaceAllString(text, "${1}"+hidden+"@"))
	}
}
