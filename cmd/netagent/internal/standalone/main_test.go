package standalone

import (
	"testing"

	"netagent/internal/nettest"
)

func TestMain(m *testing.M) { nettest.Main(m) }
