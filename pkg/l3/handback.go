package l3

import (
	"context"

	"netagent/pkg/l3/ha"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/shaping"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/state"
)

// HandBack leaves one of the role's namespaces with nothing in it that a stock agent would not clear up, apart from
// the firewall. Traffic goes on, within its limits. No Agent may be running. haRunPath is ha.Options.RunPath.
func HandBack(ctx context.Context, ns spec.Namespace, haRunPath string, store *state.Store) ([]spec.Change, error) {
	var done result
	firewall.DropKeptFilters(ns)
	done.add(shaping.HandBack(ns))
	for _, router := range routersOf([]spec.Namespace{ns}) {
		done.add(ha.HandBack(ctx, haRunPath, store, router))
	}
	return done.changes, done.err
}
