package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Role is one of the stock agents that netagent replaces.
type Role string

// The roles.
const (
	L3       Role = "l3"
	DHCP     Role = "dhcp"
	Metadata Role = "metadata"
)

// Roles lists every role, in the order in which a Config holds them.
var Roles = []Role{L3, DHCP, Metadata}

// ParseRoles returns the named roles once each, in the order of Roles.
func ParseRoles(names []string) ([]Role, error) {
	var named []Role
	for _, written := range names {
		role := Role(strings.ToLower(strings.TrimSpace(written)))
		if !slices.Contains(Roles, role) {
			return nil, fmt.Errorf("unknown role %q: the roles are l3, dhcp and metadata", written)
		}
		named = append(named, role)
	}
	if len(named) == 0 {
		return nil, errors.New("no role: name any of l3, dhcp and metadata")
	}
	return slices.DeleteFunc(slices.Clone(Roles), func(role Role) bool { return !slices.Contains(named, role) }), nil
}

// Source is a file or a directory on the command line.
type Source struct {
	Path string
	// Directory stands for the *.conf files in Path, sorted by name.
	Directory bool
	// Role is the only role that reads the source. If it is empty, all do.
	Role Role
}

// UsualDirectory is where the files are if none is named.
const UsualDirectory = "/etc/neutron"

// usualSources returns the files that are read because the command line names none in their place.
func (r Request) usualSources() (sources []Source, remarks []Remark) {
	named := func(role Role) bool {
		return slices.ContainsFunc(r.Sources, func(s Source) bool { return !s.Directory && s.Role == role })
	}
	if r.Standalone || named("") {
		return nil, nil
	}
	usual := func(file string, role Role, needed bool) {
		path := filepath.Join(r.UsualDirectory, file)
		if _, err := os.Stat(path); needed || !errors.Is(err, fs.ErrNotExist) {
			sources = append(sources, Source{Path: path, Role: role})
		}
	}
	usual("neutron.conf", "", len(r.Sources) == 0)
	for _, role := range r.Roles {
		if !named(role) {
			usual(string(role)+"_agent.ini", role, false)
		}
	}
	for _, directory := range []string{"neutron.conf.d", "agent.conf.d"} {
		dropIns := Source{Path: filepath.Join(r.UsualDirectory, directory), Directory: true}
		if files, _ := dropIns.files(); len(files) > 0 && !slices.Contains(r.Sources, dropIns) {
			remarks = append(remarks, Remark{
				Severity: Warning, Origin: dropIns.Path, Text: "is not read unless --config-dir names it",
			})
		}
	}
	return sources, remarks
}

func (s Source) files() ([]string, error) {
	if !s.Directory {
		return []string{s.Path}, nil
	}
	entries, err := os.ReadDir(s.Path)
	var files []string
	for _, e := range entries {
		if filepath.Ext(e.Name()) == ".conf" && !strings.HasPrefix(e.Name(), ".") {
			files = append(files, filepath.Join(s.Path, e.Name()))
		}
	}
	return files, err
}

func (s Source) read() ([]entry, error) {
	files, err := s.files()
	if err != nil {
		return nil, err
	}
	var all []entry
	for _, file := range files {
		entries, err := readFile(file)
		if err != nil {
			return nil, err
		}
		all = append(all, entries...)
	}
	return all, nil
}
