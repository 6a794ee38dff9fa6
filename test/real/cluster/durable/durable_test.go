//go:build e2e

package durable

import (
	"testing"

	"netagent/test/real/cluster"
)

func TestMain(m *testing.M) { cluster.Main(m, "durable") }

func TestFailedNode(t *testing.T) { cluster.FailNode(t) }
