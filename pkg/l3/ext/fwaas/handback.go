package fwaas

import (
	"context"
	"errors"
	"time"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/spec"
)

// holdTime is for a stock agent to start, and to get through all its routers.
const holdTime = 10 * time.Minute

// HandBack keeps a namespace's groups in force while a stock agent starts. That agent first removes every rule under
// its prefix that is not the router's own, and writes the groups a call later.
func HandBack(ctx context.Context, ns spec.Namespace) ([]spec.Change, error) {
	held, holdErr := firewall.Hold(ctx, ns, plan.ChainPrefix, firewall.Held{
		Starts: []string{"iv4", "iv6", "ia-", "id-", "ir-", "ov4", "ov6", "oa-", "od-", "or-"},
		Sign:   "id", // every group of ours has such a chain, and none of the stock agent's
		Until:  time.Now().Add(holdTime),
	})
	reopened, err := netutil.Reopen(ns)
	return append(held, reopened...), errors.Join(holdErr, err)
}
