package l3

import (
	"os"
	"testing"

	"netagent/internal/nettest"
)

func TestLeavingKeepsARouterWithNoPeerAndSavesNoDrain(t *testing.T) {
	options := haOptions(t, newCloud(haPeer(1)))
	agent, stop := start(t, options)
	nettest.Eventually(t, "it is active", shownAs(agent, 1, "active"))
	check := neverResigns(t, 1)
	agent.Leave(t.Context())
	stop()
	check()
	if _, err := os.Stat(options.Store.Path("netagent", "drained")); err == nil {
		t.Error("the next agent would be drained")
	}
}
