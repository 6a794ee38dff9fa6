//go:build e2e

// Package linuxbridge tests the linuxbridge interface driver beside Neutron 21's neutron-linuxbridge-agent, with a flat
// external network and VXLAN for tenants.
package linuxbridge

import (
	"testing"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, kit.Lab{Suite: "bookworm", L2: "linuxbridge"}) }

func TestFirstPacket(t *testing.T) { kit.EachBackEnd(t, kit.FirstPacket) }
