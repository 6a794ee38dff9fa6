// Netagent replaces OpenStack Neutron's L3, DHCP and metadata agents on a host.
package main

import (
	"os"

	"netagent/cmd/netagent/internal/cli"
)

// version is set by the Makefile.
var version = "devel"

func main() {
	os.Exit(cli.Run(version, os.Args[1:], os.Stdout, os.Stderr))
}
