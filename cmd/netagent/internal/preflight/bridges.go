package preflight

import (
	"netagent/cmd/netagent/internal/standalone"
	"netagent/pkg/netutil/bridges"
)

// checkBridges only warns of a held address, as the rest of its network works and its holder may leave.
func checkBridges(wiring []standalone.NetworkWiring, claims *bridges.Claims) (results []Result) {
	var networks []bridges.Network
	for _, network := range wiring {
		networks = append(networks, network.Host)
	}
	for _, finding := range bridges.Inspect(networks) {
		verdict := Failed
		if finding.Harmless {
			verdict = Warned
		}
		results = append(results, Result{verdict, "network", finding.Network, finding.Text})
	}
	for _, problem := range claims.Problems() {
		results = append(results, Result{Warned, "network", "", problem})
	}
	return results
}
