package preflight

import (
	"context"
	"time"

	"netagent/cmd/netagent/internal/config"
)

const novaTimeout = 5 * time.Second

// checkNova only warns, since routers and DHCP must start also while Nova is down.
func checkNova(ctx context.Context, loaded *config.Config) (results []Result) {
	settings := loaded.Of(config.Metadata)
	if settings == nil || settings.Nova.Absent || settings.Nova.Check() != nil {
		return nil
	}
	if settings.Nova.SharedSecret == "" {
		results = append(results, Result{Warned, "setting", "[DEFAULT] metadata_proxy_shared_secret",
			"is empty: Nova refuses every guest if it has a secret, and otherwise believes anyone who reaches it. Set the same here and in Nova"})
	}
	ctx, cancel := context.WithTimeout(ctx, novaTimeout)
	defer cancel()
	return append(results, outcome("socket", settings.Nova.String(), "guests' metadata", settings.Nova.Try(ctx)).optional())
}
