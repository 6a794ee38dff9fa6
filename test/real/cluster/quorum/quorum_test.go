//go:build e2e

package quorum

import (
	"testing"

	"netagent/test/real/cluster"
)

func TestMain(m *testing.M) { cluster.Main(m, "quorum") }

func TestFailedNode(t *testing.T) { cluster.FailNode(t) }
