package preflight

import (
	"fmt"
	"strings"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/standalone"
	"netagent/pkg/netutil/bridges"
	"netagent/pkg/state"
)

// checkTopology also lists the bridges, MACs and addresses, which a file may leave to netagent.
func checkTopology(file string, loaded *config.Config) []Result {
	shared := loaded.Shared()
	options := standalone.OptionsOf(loaded, file)
	options.Store, options.Logger = state.OpenReadOnly(shared.StatePath, shared.Host, quiet), quiet
	options.Claims = bridges.NewClaims(quiet)
	networks, withheld, err := standalone.Check(options)
	results := []Result{outcome("file", file, "--topology", err)}
	if withheld != nil {
		results = append(results, Result{Warned, "file", file, "run check as root to see the addresses that netagent chooses: " + withheld.Error()})
	}
	for _, network := range networks {
		results = append(results, Result{Passed, "network", network.Name, fmt.Sprintf("bridge %s, ID %s", network.Bridge, network.ID)})
		for _, port := range network.Ports {
			addresses := strings.ReplaceAll(fmt.Sprint(port.Addresses), "invalid IP", "?")
			detail := strings.TrimSpace(fmt.Sprintf("%s %s %s", port.MAC, addresses, port.Owner))
			results = append(results, Result{Passed, "port", network.Name + "/" + port.Name, detail})
		}
	}
	return append(results, checkBridges(networks, options.Claims)...)
}
