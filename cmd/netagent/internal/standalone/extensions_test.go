package standalone

import (
	"testing"

	"netagent/pkg/l3/ext/all"
)

func TestEveryExtensionMayBeNamedBesideATopologyFile(t *testing.T) {
	if _, err := all.Extensions.Enable(all.Extensions.Names(), &Server{}); err != nil {
		t.Error(err)
	}
}
