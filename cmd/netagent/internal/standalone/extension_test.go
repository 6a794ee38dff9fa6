package standalone

import (
	"maps"
	"testing"

	"netagent/pkg/l3/ext"
)

func TestAFilesFirewallFailsClosed(t *testing.T) {
	if closers := maps.Collect(ext.Each[ext.Closer](must(Extensions()))); len(closers) != 1 {
		t.Errorf("%d extensions hear of a router that cannot be planned", len(closers))
	}
}
