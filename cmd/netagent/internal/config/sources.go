package config

import (
	"errors"
	"fmt"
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

// Program is the name of the role's stock agent.
func (r Role) Program() string { return "neutron-" + string(r) + "-agent" }

// RoleOfProgram returns the role whose stock agent has this path or name, or nothing.
func RoleOfProgram(path string) Role {
	for _, role := range Roles {
		if filepath.Base(path) == role.Program() {
			return role
		}
	}
	return ""
}

// Roles lists every role, in the order in which a Config holds them.
var Roles = []Role{L3, DHCP, Metadata}

// Names spells roles.
func Names(roles []Role) (names []string) {
	for _, role := range roles {
		names = append(names, string(role))
	}
	return names
}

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

// isOneRoles is also true for a role's usual file that is named for all roles, as on a stock agent's command line.
func (s Source) isOneRoles() bool {
	return s.Role != "" || slices.ContainsFunc(Roles, func(role Role) bool { return filepath.Base(s.Path) == role.defaultFile() })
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

// read returns the files that it has read, and their assignments.
func (s Source) read() (files []string, all []entry, err error) {
	files, err = s.files()
	if err != nil {
		return nil, nil, err
	}
	for _, file := range files {
		entries, err := readFile(file)
		if err != nil {
			return nil, nil, err
		}
		all = append(all, entries...)
	}
	return files, all, nil
}
