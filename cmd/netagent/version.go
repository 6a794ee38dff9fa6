package main

import (
	"runtime/debug"
	"strings"
)

// Without the Makefile, the version is the one that Go takes from the clone.
func init() {
	build, known := debug.ReadBuildInfo()
	if version == "devel" && known && strings.HasPrefix(build.Main.Version, "v") {
		version = packageVersion(build.Main.Version)
	}
}

// packageVersion writes a module's version so that dpkg and rpm put it in the same order as Go does.
// packaging/version.sh gives the same from git alone.
func packageVersion(module string) string {
	if commit, untagged := strings.CutPrefix(module, "v0.0.0-"); untagged {
		return "0.0." + strings.ReplaceAll(commit, "-", ".")
	}
	withTilde := strings.Replace(strings.TrimPrefix(module, "v"), "-", "~", 1)
	return strings.ReplaceAll(withTilde, "-", ".")
}
