// Package unit is netagent under systemd: how the unit would start it, and how it trades places with the stock
// agents' units.
package unit

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	systemd "github.com/coreos/go-systemd/v22/unit"
	"github.com/google/shlex"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	name = "netagent.service"
	// defaultsFile counts also with no unit installed, since it is where the flags are written down.
	defaultsFile = "/etc/default/netagent"
)

// directories are in systemd's order: of two files with one name, the first counts.
var directories = []string{"/etc/systemd/system", "/run/systemd/system", "/usr/local/lib/systemd/system", "/usr/lib/systemd/system"}

// Start is what the daemon would be given.
type Start struct {
	Program   string
	Arguments []string
	// Environment has the form of os.Environ.
	Environment []string
	// Files are those that were read.
	Files []string
}

// service holds the keys of [Service] that matter here.
type service struct {
	execStart                     string
	environment, environmentFiles []string
}

// Read looks below root, which is "/" outside tests.
func Read(root string) (start Start, err error) {
	s := service{execStart: "netagent $NETAGENT_FLAGS"}
	start.Files = unitFiles(root)
	if start.Files == nil {
		s.environmentFiles = []string{"-" + defaultsFile}
	}
	for _, path := range start.Files {
		if err := s.read(path); err != nil {
			return Start{}, fmt.Errorf("%s: %w", path, err)
		}
	}
	variables := map[string]string{}
	for _, assignment := range s.environment {
		variable, value, _ := strings.Cut(assignment, "=")
		variables[variable] = value
	}
	for _, path := range s.environmentFiles {
		path, optional := strings.CutPrefix(path, "-")
		path = filepath.Join(root, path)
		assigned, err := readEnvironmentFile(path)
		if optional && errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return Start{}, err
		}
		maps.Copy(variables, assigned)
		start.Files = append(start.Files, path)
	}
	for _, variable := range slices.Sorted(maps.Keys(variables)) {
		start.Environment = append(start.Environment, variable+"="+variables[variable])
	}
	words, err := shlex.Split(os.Expand(s.execStart, func(variable string) string { return variables[variable] }))
	if err != nil || len(words) == 0 {
		return Start{}, fmt.Errorf("the command line of %s is empty, or has a quote that is not closed", name)
	}
	start.Program = words[0]
	start.Arguments = words[1:]
	return start, nil
}

// unitFiles lists the unit and then its drop-ins.
func unitFiles(root string) (files []string) {
	dropIns := map[string]string{}
	for _, directory := range slices.Backward(directories) {
		path := filepath.Join(root, directory, name)
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			files = []string{path}
		}
		found, _ := filepath.Glob(path + ".d/*.conf")
		for _, dropIn := range found {
			dropIns[filepath.Base(dropIn)] = dropIn
		}
	}
	if files == nil {
		return nil
	}
	for _, dropIn := range slices.Sorted(maps.Keys(dropIns)) {
		files = append(files, dropIns[dropIn])
	}
	return files
}

// read takes an empty value as systemd does, to mean: forget the earlier ones.
func (s *service) read(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	options, err := systemd.DeserializeOptions(file)
	if err != nil {
		return err
	}
	for _, option := range options {
		value := strings.ReplaceAll(option.Value, "\\\n", " ")
		switch key := option.Section + "." + option.Name; {
		case key == "Service.ExecStart":
			s.execStart = value
		case key == "Service.Environment" && value == "":
			s.environment = nil
		case key == "Service.Environment":
			assignments, err := shlex.Split(value)
			if err != nil {
				return errors.New("an Environment line has a quote that is not closed")
			}
			s.environment = append(s.environment, assignments...)
		case key == "Service.EnvironmentFile" && value == "":
			s.environmentFiles = nil
		case key == "Service.EnvironmentFile":
			s.environmentFiles = append(s.environmentFiles, value)
		}
	}
	return nil
}

var (
	// To systemd a lone CR ends a line.
	lineEnds = strings.NewReplacer("\\\r\n", "", "\\\n", "", "\r", "\n")
	// assignmentLine has a group for the name, and one for each way to write the value. A quoted one may span lines.
	assignmentLine  = regexp.MustCompile(`(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(?:"([^"]*)"|'([^']*)'|(.*?))[ \t]*$`)
	trailingComment = regexp.MustCompile(`\s#`)
)

// readEnvironmentFile skips comments and other lines that assign nothing, as systemd does.
func readEnvironmentFile(path string) (map[string]string, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	variables := map[string]string{}
	for _, match := range assignmentLine.FindAllStringSubmatch(lineEnds.Replace(string(text)), -1) {
		variable, unquoted := match[1], match[4]
		// A setting may be a password with a # in it, and package config warns of those.
		if trailingComment.MatchString(unquoted) && !strings.HasPrefix(variable, "OS_") {
			return nil, fmt.Errorf("%s: systemd takes the # after %s for a part of its value; a comment needs a line of its own", path, variable)
		}
		variables[variable] = cmp.Or(match[2:]...)
	}
	return variables, nil
}
