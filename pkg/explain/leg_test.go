package explain

import (
	"testing"

	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/netutil/spec"
)

type noTunnels struct{ inspect.Role }

func (noTunnels) Routers() []ext.Router { return nil }

func (noTunnels) Tunnels(ext.Router) []ext.Tunnel { return nil }

func TestATunnelThatGoesDuringAnExplanationIsLeftUnchecked(t *testing.T) {
	r := &report{run: &run{Explainer: Explainer{Routers: noTunnels{}}}}
	through := leg{place: place{router: new(router)}}
	through.walk.Left.IPsec = spec.IPsecOut
	goesOn := topic{report: r}.tellTunnel(through)
	if findings := r.findings(); !goesOn || len(findings) != 1 || !findings[0].Unchecked {
		t.Errorf("got %t, %+v", goesOn, findings)
	}
}
