package config

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// DefaultDirectory is where the files are if none is named.
const DefaultDirectory = "/etc/neutron"

const commonFile = "neutron.conf"

func (r Role) defaultFile() string { return string(r) + "_agent.ini" }

// searchPath is where oslo.config looks for its default files and directories. The first place that has one wins.
type searchPath []string

func (p searchPath) find(name string, kind Source) []Source {
	for _, directory := range p {
		kind.Path = filepath.Join(directory, name)
		if _, err := os.Stat(kind.Path); !errors.Is(err, fs.ErrNotExist) {
			return []Source{kind}
		}
	}
	return nil
}

// defaultDirectories are read unless a directory is named. oslo.config reads them before all that is named.
func (p searchPath) defaultDirectories(roles []Role) []Source {
	found := p.find(commonFile+".d", Source{Directory: true})
	for _, role := range roles {
		found = append(found, p.find(role.Program()+".conf.d", Source{Directory: true, Role: role})...)
	}
	return found
}

func (r Request) hasSource(directory bool, role Role) bool {
	return slices.ContainsFunc(r.Sources, func(s Source) bool { return s.Directory == directory && s.Role == role })
}

// sources adds to the command line what the stock agents read on a usual host, in their order: oslo.config's
// defaults, and what the units of Debian, Ubuntu and RDO name. Home directories are left out, since root must not be
// configured by files that the stock agents' user can write.
func (r Request) sources() []Source {
	if r.Standalone {
		return r.Sources
	}
	etc := searchPath{r.DefaultDirectory, filepath.Dir(r.DefaultDirectory)}
	var before []Source
	if !r.hasSource(true, "") {
		before = etc.defaultDirectories(r.Roles)
	}
	if !r.hasSource(false, "") {
		common := etc.find(commonFile, Source{})
		if common == nil && len(r.Sources) == 0 {
			common = []Source{{Path: filepath.Join(r.DefaultDirectory, commonFile)}} // for the error to name it
		}
		vendor := searchPath{filepath.Join(r.DefaultDirectory, "../../usr/share/neutron")}.find("neutron-dist.conf", Source{})
		for _, role := range r.Roles {
			common = append(common, etc.find(role.Program()+".conf", Source{Role: role})...)
		}
		return slices.Concat(before, vendor, common, r.afterCommonFile(r.DefaultDirectory), r.Sources)
	}
	if r.Program != "" {
		return slices.Concat(before, r.Sources)
	}
	at := slices.IndexFunc(r.Sources, func(s Source) bool { return s.Role == "" && filepath.Base(s.Path) == commonFile })
	if at < 0 {
		return slices.Concat(before, r.afterCommonFile(r.DefaultDirectory), r.Sources)
	}
	return slices.Concat(before, r.Sources[:at+1], r.afterCommonFile(filepath.Dir(r.Sources[at].Path)), r.Sources[at+1:])
}

// afterCommonFile returns what units name after neutron.conf, which is in the directory given.
func (r Request) afterCommonFile(directory string) (found []Source) {
	places := searchPath{directory, r.DefaultDirectory}
	withDirectories := !r.hasSource(true, "")
	for _, role := range r.Roles {
		if withDirectories && role == L3 {
			found = append(found, places.find("agent.conf.d", Source{Directory: true, Role: role})...)
		}
		named := slices.ContainsFunc(r.Sources, func(s Source) bool { return s.Role == role || filepath.Base(s.Path) == role.defaultFile() })
		if !named {
			found = append(found, places.find(role.defaultFile(), Source{Role: role})...)
		}
	}
	if withDirectories {
		found = append(found, places.find("conf.d/common", Source{Directory: true})...)
		for _, role := range r.Roles {
			found = append(found, places.find("conf.d/"+role.Program(), Source{Directory: true, Role: role})...)
		}
	}
	return found
}
