// Netagent replaces OpenStack Neutron's L3, DHCP and metadata agents on a host.
package main

import (
	"os"

	"netagent/internal/command"
)

// version is set by the Makefile.
var version = "devel"

func main() {
	os.Exit(command.Run(version, os.Args[1:], os.Stdout, os.Stderr))
}
