package vpnaas

import (
	"context"
	"strings"

	"netagent/pkg/l3/ext/vpnaas/strongswan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// HandBack readies the charon of a namespace, if it has one, for the stock agent. runPath is that of the Settings.
func HandBack(ctx context.Context, ns spec.Namespace, runPath string, store *state.Store) ([]spec.Change, error) {
	_, owner, _ := strings.Cut(string(ns), "-")
	if router, err := neutron.ParseID(owner); err == nil {
		return strongswan.HandBack(ctx, runPath, store, router, ns)
	}
	return nil, nil
}
