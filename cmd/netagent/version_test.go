package main

import "testing"

func TestPackageVersion(t *testing.T) {
	for module, want := range map[string]string{
		"v0.0.0-20260102030405-0123456789ab":       "0.0.20260102030405.0123456789ab",
		"v0.0.0-20260102030405-0123456789ab+dirty": "0.0.20260102030405.0123456789ab+dirty",
		"v1.2.3":                               "1.2.3",
		"v1.2.3-rc.1":                          "1.2.3~rc.1",
		"v1.2.4-0.20260102030405-0123456789ab": "1.2.4~0.20260102030405.0123456789ab",
	} {
		if got := packageVersion(module); got != want {
			t.Errorf("%s gives %s, want %s", module, got, want)
		}
	}
}
